//! Finds Xids, and GPUs that could not be started, in the kernel's own records.
//!
//! Users choose process and file names, and the kernel prints them unescaped. So a record counts
//! only if its facility is the kernel's, and the driver's words begin its message.

use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::xid::{self, FALLEN_OFF_THE_BUS, Impact, NVLINK_ERROR, XidOrigin, XidReport};
use regex_lite::Regex;

/// Of Xid 74's first register. NVIDIA's catalog says that bits 0, 23 and 30 can be safely ignored.
const HARMLESS_NVLINK_BITS: u32 = 1 | 1 << 23 | 1 << 30;

const PCI: &str = "([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\\.[0-7])?";

/// What `/dev/kmsg`, dmesg, syslog and journalctl put before a message of the kernel's facility.
const PREFIX: &str = r"(?x)^(?:
    [0-7],\d+,\d+[^;]*;
  | (?: <[0-7]> | kern\ *:\w+\ *:\ )?
    (?: (?: \d{4}-\d\d-\d\dT\S+ | [A-Z][a-z]{2}\ +\d+\ [\d:.]+ )\ (?:\S+\ kernel:\ )? )?
    (?: \[[^\]]*\d[^\]]*\] (?:\ ?\[\ *[TC]\d+\])? \ (?:\S+\ kernel:\ )? )?
)";

pub(super) struct Parser {
    prefix: Regex,
    xid: Regex,
    sxid: Regex,
    fallen: Regex,
    failed_start: Regex,
    /// The first line of the three that tell of one GPU gone from the bus.
    about: Regex,
    /// With the lines that may still follow.
    last_about: Option<(PciAddress, u8)>,
    /// In a log that has prefixes, a line without one is the middle of some message.
    has_prefixes: bool,
}

impl Parser {
    pub(super) fn new() -> Self {
        let pattern =
            |text: &str| Regex::new(&text.replace("ADDRESS", PCI)).expect("a valid pattern");
        Self {
            prefix: pattern(PREFIX),
            xid: pattern(
                r"^NVRM: Xid \((?:PCI:)?ADDRESS(?: GPU-C?I:\w+)*\): (\d{1,5}),(?: pid=(\d+))?",
            ),
            sxid: pattern(r"^nvidia-nvswitch\d+: SXid \(PCI:ADDRESS\): (\d{1,5}), ([\w-]*)"),
            fallen: pattern(r"^NVRM: GPU (?:at )?ADDRESS(?:: GPU)? has fallen off the bus"),
            failed_start: pattern(r"^NVRM: GPU ADDRESS: RmInitAdapter failed!"),
            about: pattern(r"^NVRM: The NVIDIA GPU ADDRESS"),
            last_about: None,
            has_prefixes: false,
        }
    }

    /// The GPU that the line says the driver could not start.
    pub(super) fn failed_start(&self, line: &str) -> Option<PciAddress> {
        if !line.contains("RmInitAdapter") {
            return None;
        }
        PciAddress::parse(&self.failed_start.captures(self.message(line)?)?[1])
    }

    pub(super) fn begins_a_boot(&self, line: &str) -> bool {
        const BANNER: &str = "Linux version ";
        line.contains(BANNER) && self.message(line).is_some_and(|text| text.starts_with(BANNER))
    }

    fn message<'a>(&self, line: &'a str) -> Option<&'a str> {
        let (prefix, message) = line.split_at(self.prefix.find(line)?.end());
        (!self.has_prefixes || !prefix.is_empty()).then_some(message)
    }

    pub(super) fn line(&mut self, line: &str) -> Option<XidReport> {
        let about = self.last_about.take();
        if self.has_prefixes && !line.contains("NVRM: ") && !line.contains("SXid") {
            return None;
        }
        let (prefix, message) = line.split_at(self.prefix.find(line)?.end());
        self.has_prefixes |= !prefix.is_empty();
        let ends_the_three = |text: &str| text.trim_start().starts_with("NVRM: fallen off the bus");
        if let Some((pci, lines_left)) = about {
            if ends_the_three(message) {
                return Some(report(XidOrigin::GpuLog(pci), FALLEN_OFF_THE_BUS));
            }
            self.last_about = lines_left.checked_sub(1).map(|left| (pci, left));
        }
        if self.has_prefixes && prefix.is_empty() {
            return None;
        }

        if let Some(found) = self.xid.captures(message) {
            let xid =
                report(XidOrigin::GpuLog(PciAddress::parse(&found[1])?), found[2].parse().ok()?);
            Some(XidReport {
                fatal: is_fatal(xid.code, message),
                pid: found.get(3).and_then(|pid| pid.as_str().parse().ok()),
                ..xid
            })
        } else if let Some(found) = self.sxid.captures(message) {
            let sxid =
                report(XidOrigin::SwitchLog(PciAddress::parse(&found[1])?), found[2].parse().ok()?);
            Some(match &found[3] {
                // Further lines about the same fault.
                "Severity" | "Data" => XidReport { count: 0, ..sxid },
                word @ ("Fatal" | "Non-fatal") => {
                    XidReport { fatal: Some(word == "Fatal"), ..sxid }
                }
                _ => sxid,
            })
        } else if let Some(found) = self.fallen.captures(message) {
            Some(report(XidOrigin::GpuLog(PciAddress::parse(&found[1])?), FALLEN_OFF_THE_BUS))
        } else {
            let pci = PciAddress::parse(&self.about.captures(message)?[1])?;
            self.last_about = Some((pci, 1));
            // `/dev/kmsg` has all three in one record.
            let whole = message.split("\\x0a").any(ends_the_three);
            whole.then(|| report(XidOrigin::GpuLog(pci), FALLEN_OFF_THE_BUS))
        }
    }
}

fn is_fatal(code: u32, message: &str) -> Option<bool> {
    if code == NVLINK_ERROR {
        return Some(!has_only_harmless_bits(message));
    }
    if xid::describe(code).impact != Impact::CriticalIfFatal {
        return None;
    }
    // The driver's word comes after the process's name, so the last one is the driver's.
    let word = message.rsplit([' ', ',']).find(|word| ["Fatal", "Nonfatal"].contains(word))?;
    Some(word == "Fatal")
}

/// The message ends as in `fatal error detected on link 14(0x1, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)`.
fn has_only_harmless_bits(message: &str) -> bool {
    let Some((_, list)) = message.strip_suffix(')').and_then(|rest| rest.rsplit_once('(')) else {
        return false;
    };
    let register = |text: &str| u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok();
    let registers: Option<Vec<u32>> = list.split(',').map(register).collect();
    let Some([first, others @ ..]) = registers.as_deref() else { return false };
    *first != 0 && first & !HARMLESS_NVLINK_BITS == 0 && others.iter().all(|&bits| bits == 0)
}

fn report(origin: XidOrigin, code: u32) -> XidReport {
    XidReport { origin, code, count: 1, fatal: None, pid: None, line: None }
}

#[cfg(test)]
mod tests {
    use gpuwarden_harness::damaged_text;
    use serde_json::Value;

    use super::*;

    const CASES: &str = include_str!("../../../tests/fixtures/kernel-log.jsonl");
    const XID: &str = "NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.";

    fn parse(text: &str) -> Vec<XidReport> {
        let mut parser = Parser::new();
        text.lines().filter_map(|line| parser.line(line)).collect()
    }

    #[test]
    fn every_recorded_shape_is_read_as_labelled() {
        for case in CASES.lines() {
            let case: Value = serde_json::from_str(case).unwrap();
            let expect = &case["expect"];
            let pci = || PciAddress::parse(expect["pci"].as_str().unwrap()).unwrap();
            let code = expect["code"].as_u64().unwrap_or(79) as u32;
            let pid = expect["pid"].as_u64().map(|pid| pid as u32);
            let expected = match expect["kind"].as_str().unwrap() {
                "none" => vec![],
                "sxid" => vec![(XidOrigin::SwitchLog(pci()), code, pid)],
                _ => vec![(XidOrigin::GpuLog(pci()), code, pid)],
            };
            let found = parse(case["line"].as_str().unwrap()).into_iter();
            let found: Vec<_> = found.map(|own| (own.origin, own.code, own.pid)).collect();
            assert_eq!(found, expected, "{}", case["name"]);
        }
    }

    #[test]
    fn the_logs_own_severity_is_read_and_an_sxids_three_lines_are_one_fault() {
        let said = |code: u32| {
            let reports = recorded().into_iter().flat_map(|line| parse(&line));
            Vec::from_iter(reports.filter(|own| own.code == code).map(|own| (own.count, own.fatal)))
        };
        assert_eq!([said(145), said(149)], [[(1, Some(false))], [(1, Some(true))]]);
        assert_eq!(said(20034), [(1, Some(true)), (0, None), (0, None)]);
    }

    #[test]
    fn an_nvlink_error_is_harmless_only_if_all_its_bits_are() {
        for (registers, is_fatal) in [
            ("(0x1, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", false),
            ("(0x40800001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", false),
            ("(0x3, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", true),
            ("(0x1, 0x0, 0x1, 0x0, 0x0, 0x0, 0x0)", true),
            ("(0x0, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", true),
            ("", true),
        ] {
            let line = format!(
                "NVRM: Xid (PCI:0000:1a:00): 74, pid=7, name=(0x1), NVLink: fatal error detected on link 14{registers}"
            );
            assert_eq!(parse(&line)[0].fatal, Some(is_fatal), "{registers}");
        }
    }

    #[test]
    fn a_failed_start_counts_only_from_the_kernel() {
        let message = "NVRM: GPU 0000:04:00.0: RmInitAdapter failed! (0x26:0x65:1200)";
        let address = |prefix: &str| Parser::new().failed_start(&format!("{prefix}{message}"));
        assert_eq!(address("4,1,1,-;"), PciAddress::parse("0000:04:00"));
        assert_eq!(address("12,1,1,-;"), None);
        assert_eq!(address("6,1,1,-;train[7]: segfault in "), None);
    }

    #[test]
    fn the_usual_tools_prefixes_are_understood() {
        for prefix in [
            "4,18822,5512034411,-,caller=T77;",
            "[   12.000001][ T1234] ",
            "[   12.000001] node17 kernel: ",
            "2026-02-11T06:02:10.118204+00:00 node17 kernel: [   12.000001] ",
            "Mar 03 08:10:44.000123 node17 kernel: ",
        ] {
            assert_eq!(parse(&format!("{prefix}{XID}")).len(), 1, "{prefix}");
        }
        let three = "[ 1.0] NVRM: The NVIDIA GPU 0000:3a:00.0\n       NVRM: (PCI ID: 10de:2901) \
                     installed in this system has\n       NVRM: fallen off the bus and is not";
        assert_eq!(parse(three).len(), 1);
    }

    #[test]
    fn a_user_cannot_forge_a_record() {
        for forged in [
            format!("12,1,1,-;{XID}"),
            format!("<12>[ 1.0] {XID}"),
            format!("user  :warn  : [ 1.0] {XID}"),
            format!("Mar  3 08:10:44 node17 train[7]: {XID}"),
            format!("Mar  3 08:10:44 node17 train[7]: kernel: {XID}"),
            format!("6,1,1,-;train[7]: segfault at 0 in {XID}"),
            format!("6,1,1,-;train[7]: segfault at 0 in x\\x0a{XID}"),
            format!("6,1,1,-;4,2,2,-;{XID}"),
            format!("[ 1.0] train[7]: segfault at 0 in x\n{XID}"),
            format!("[ 1.0] train[7]: segfault at 0 in x\n       [ 1.0] {XID}"),
            // The kernel begins some messages with a process's name, of up to 15 bytes.
            "[ 1.0] NVRM: Xid (PCI:[7]: segfault at 0000:1a:00): 79,".into(),
            format!("[ 1.0] x kernel: [7]: segfault in {XID}"),
        ] {
            assert_eq!(parse(&forged), [], "{forged}");
        }
        let named = "NVRM: Xid (PCI:0008:01:00): 145, pid=7, name=x Fatal 79, RLW Nonfatal XC0";
        assert_eq!(
            parse(named).iter().map(|own| (own.code, own.fatal)).collect::<Vec<_>>(),
            [(145, Some(false))]
        );
    }

    fn recorded() -> Vec<String> {
        let line =
            |case| serde_json::from_str::<Value>(case).unwrap()["line"].as_str().unwrap().into();
        CASES.lines().map(line).collect()
    }

    proptest::proptest! {
        #[test]
        fn fuzz_a_code_is_one_that_the_log_has_and_no_users_record_has_any(text in damaged_text(recorded())) {
            for XidReport { code, .. } in parse(&text) {
                assert!(code == FALLEN_OFF_THE_BUS || text.contains(&code.to_string()));
            }
            let escaped = text.replace('\n', "\\x0a");
            assert_eq!(parse(&format!("12,1,1,-;{escaped}\n6,2,2,-;train[7]: {escaped}")), []);
        }
    }
}
