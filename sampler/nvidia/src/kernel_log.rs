//! Finds Xids, and GPUs that could not be started, in the kernel's own records.
//!
//! Users choose process and file names, and the kernel prints them unescaped. So a record counts
//! only if its facility is the kernel's, and the driver's words begin its message.

use gpuwarden_sampler::{PciAddress, XidImpact, XidOrigin, XidReport};
use regex_lite::Regex;

use crate::xid::catalog::{self, FALLEN_OFF_THE_BUS, NVLINK_ERROR};

/// NVIDIA's catalog says that bits 0, 23 and 30 of Xid 74's first register can be safely ignored.
const HARMLESS_NVLINK_BITS: u32 = 1 | 1 << 23 | 1 << 30;

const PCI: &str = "([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\\.[0-7])?";

/// What `/dev/kmsg`, dmesg, syslog and journalctl put before a message of the kernel's facility.
const PREFIX: &str = r"(?x)^(?:
    [0-7],\d+,\d+[^;]*;
  | (?: <[0-7]> | kern\ *:\w+\ *:\ )?
    (?: (?: \d{4}-\d\d-\d\dT\S+ | [A-Z][a-z]{2}\ +\d+\ [\d:.]+ )\ (?:\S+\ kernel:\ )? )?
    (?: \[[^\]]*\d[^\]]*\] (?:\ ?\[\ *[TC]\d+\])? \ (?:\S+\ kernel:\ )? )?
)";

/// Reads the lines of one kernel log, in order.
pub struct KernelLogParser {
    prefix: Regex,
    xid: Regex,
    sxid: Regex,
    fallen: Regex,
    failed_start: Regex,
    /// The first line of a three-line message that says that a GPU has fallen off the bus.
    long_message_start: Regex,
    long_message: Option<LongMessage>,
    /// In a log that has prefixes, a line without one is the middle of some message.
    has_prefixes: bool,
}

/// A three-line message whose last line has not come yet.
struct LongMessage {
    address: PciAddress,
    has_middle_line: bool,
}

impl Default for KernelLogParser {
    fn default() -> Self {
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
            long_message_start: pattern(r"^NVRM: The NVIDIA GPU ADDRESS"),
            long_message: None,
            has_prefixes: false,
        }
    }
}

impl KernelLogParser {
    /// The GPU that the line says the driver could not start.
    pub fn failed_start(&self, line: &str) -> Option<PciAddress> {
        if !line.contains("RmInitAdapter") {
            return None;
        }
        let captures = self.failed_start.captures(self.message(line)?)?;
        PciAddress::parse(&captures[1])
    }

    /// Whether the line is the first that the kernel logs in a boot.
    pub fn begins_a_boot(&self, line: &str) -> bool {
        const BANNER: &str = "Linux version ";
        line.contains(BANNER) && self.message(line).is_some_and(|text| text.starts_with(BANNER))
    }

    /// The line without its prefix, if it begins a message of the kernel's.
    fn message<'a>(&self, line: &'a str) -> Option<&'a str> {
        let (prefix, message) = line.split_at(self.prefix.find(line)?.end());
        (!self.has_prefixes || !prefix.is_empty()).then_some(message)
    }

    /// Takes in the next line, and returns the Xid that it reports.
    pub fn parse_line(&mut self, line: &str) -> Option<XidReport> {
        let long_message = self.long_message.take();
        if self.has_prefixes && !line.contains("NVRM: ") && !line.contains("SXid") {
            return None;
        }
        let (prefix, message) = line.split_at(self.prefix.find(line)?.end());
        self.has_prefixes |= !prefix.is_empty();

        if let Some(LongMessage { address, has_middle_line }) = long_message {
            if ends_long_message(message) {
                return Some(fallen_off_the_bus(address));
            }
            if !has_middle_line {
                self.long_message = Some(LongMessage { address, has_middle_line: true });
            }
        }
        if self.has_prefixes && prefix.is_empty() {
            return None;
        }

        self.parse_xid(message)
            .or_else(|| self.parse_sxid(message))
            .or_else(|| self.parse_fall(message))
    }

    fn parse_xid(&self, message: &str) -> Option<XidReport> {
        let captures = self.xid.captures(message)?;
        let address = PciAddress::parse(&captures[1])?;
        let code = captures[2].parse().ok()?;

        let mut report = XidReport::new(XidOrigin::GpuLog(address), code);
        report.fatal = is_fatal(code, message);
        report.pid = captures.get(3).and_then(|pid| pid.as_str().parse().ok());
        Some(report)
    }

    fn parse_sxid(&self, message: &str) -> Option<XidReport> {
        let captures = self.sxid.captures(message)?;
        let address = PciAddress::parse(&captures[1])?;
        let code = captures[2].parse().ok()?;

        let mut report = XidReport::new(XidOrigin::SwitchLog(address), code);
        match &captures[3] {
            // These begin further lines about the same fault.
            "Severity" | "Data" => report.count = 0,
            "Fatal" => report.fatal = Some(true),
            "Non-fatal" => report.fatal = Some(false),
            _ => {}
        }
        Some(report)
    }

    /// The driver has two messages without an Xid for a GPU that has fallen off the bus.
    fn parse_fall(&mut self, message: &str) -> Option<XidReport> {
        if let Some(captures) = self.fallen.captures(message) {
            return PciAddress::parse(&captures[1]).map(fallen_off_the_bus);
        }

        let address = PciAddress::parse(&self.long_message_start.captures(message)?[1])?;
        self.long_message = Some(LongMessage { address, has_middle_line: false });
        // `/dev/kmsg` has all three lines in one record.
        let is_complete = message.split("\\x0a").any(ends_long_message);
        is_complete.then(|| fallen_off_the_bus(address))
    }
}

fn ends_long_message(text: &str) -> bool {
    text.trim_start().starts_with("NVRM: fallen off the bus")
}

fn fallen_off_the_bus(address: PciAddress) -> XidReport {
    XidReport::new(XidOrigin::GpuLog(address), FALLEN_OFF_THE_BUS)
}

fn is_fatal(code: u32, message: &str) -> Option<bool> {
    if code == NVLINK_ERROR {
        return Some(!has_only_harmless_bits(message));
    }
    if catalog::describe(code).impact != XidImpact::CriticalIfFatal {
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

#[cfg(test)]
mod tests {
    use gpuwarden_harness::damaged_text;
    use serde_json::Value;

    use super::*;

    const CASES: &str = include_str!("../../../tests/fixtures/kernel-log.jsonl");
    const XID: &str = "NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.";

    fn parse(text: &str) -> Vec<XidReport> {
        let mut parser = KernelLogParser::default();
        text.lines().filter_map(|line| parser.parse_line(line)).collect()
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
            let found: Vec<_> =
                found.map(|report| (report.origin, report.code, report.pid)).collect();
            assert_eq!(found, expected, "{}", case["name"]);
        }
    }

    /// The count of each recorded report of that code, and whether it is fatal.
    fn recorded_reports_of(code: u32) -> Vec<(u64, Option<bool>)> {
        let reports = recorded().into_iter().flat_map(|line| parse(&line));
        let of_code = reports.filter(|report| report.code == code);
        of_code.map(|report| (report.count, report.fatal)).collect()
    }

    #[test]
    fn the_log_says_whether_an_nvlink_5_error_is_fatal() {
        assert_eq!(recorded_reports_of(145), [(1, Some(false))]);
        assert_eq!(recorded_reports_of(149), [(1, Some(true))]);
    }

    #[test]
    fn an_sxids_three_lines_are_one_fault() {
        assert_eq!(recorded_reports_of(20034), [(1, Some(true)), (0, None), (0, None)]);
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
        let address =
            |prefix: &str| KernelLogParser::default().failed_start(&format!("{prefix}{message}"));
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
    }

    #[test]
    fn a_fall_off_the_bus_is_found_in_a_message_of_three_lines() {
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
    }

    #[test]
    fn a_process_name_cannot_make_an_xid_fatal() {
        let named = "NVRM: Xid (PCI:0008:01:00): 145, pid=7, name=x Fatal 79, RLW Nonfatal XC0";
        assert_eq!(
            parse(named).iter().map(|report| (report.code, report.fatal)).collect::<Vec<_>>(),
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
