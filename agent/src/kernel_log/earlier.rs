//! The faults that the log already holds of this boot, for a first start and for `doctor`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::xid::{XidOrigin, XidReport};

use super::KernelLogPosition;
use super::parse::Parser;
use super::position::sequence;

/// Far more pairs of device and code than a node has. Each `group` has this many.
const MAX_KINDS: usize = 512;

#[derive(Debug, Default)]
pub(crate) struct EarlierFaults {
    /// One for each device and code.
    pub(crate) xids: Vec<XidReport>,
    /// The GPUs that the driver could not start.
    pub(crate) failed_starts: BTreeSet<PciAddress>,
}

impl EarlierFaults {
    pub(crate) fn read(path: &Path) -> io::Result<Self> {
        let mut reader = EarlierReader::new();
        KernelLogPosition::at_end(&mut super::open(path)?, "", |line| reader.line(line))?;
        Ok(reader.faults)
    }
}

/// Reports of one group cannot take the room of another's, so made-up codes hide no grave one.
type Group = [bool; 3];

fn group(report: &XidReport) -> Group {
    [matches!(report.origin, XidOrigin::SwitchLog(_)), report.is_grave(), report.is_catalogued()]
}

pub(super) struct EarlierReader {
    pub(super) faults: EarlierFaults,
    /// Of each device and code in `faults.xids`.
    places: BTreeMap<(XidOrigin, u32), usize>,
    counts: BTreeMap<Group, usize>,
    parser: Parser,
    last_sequence: Option<u64>,
}

impl EarlierReader {
    pub(super) fn new() -> Self {
        Self {
            faults: EarlierFaults::default(),
            places: BTreeMap::new(),
            counts: BTreeMap::new(),
            parser: Parser::new(),
            last_sequence: None,
        }
    }

    fn add(&mut self, report: XidReport) {
        let key = (report.origin.clone(), report.code);
        if let Some(&place) = self.places.get(&key) {
            let known = &mut self.faults.xids[place];
            if report.fatal >= known.fatal {
                *known = report;
            }
            return;
        }
        let count = self.counts.entry(group(&report)).or_default();
        if *count < MAX_KINDS {
            *count += 1;
            self.places.insert(key, self.faults.xids.len());
            self.faults.xids.push(report);
        }
    }

    pub(super) fn line(&mut self, line: &str) {
        // A file can hold several boots. The kernel numbers its records anew in each.
        let number = sequence(line);
        let is_renumbered = number.is_some() && number < self.last_sequence;
        self.last_sequence = number.or(self.last_sequence);
        if is_renumbered || self.parser.begins_a_boot(line) {
            self.faults = EarlierFaults::default();
            self.places.clear();
            self.counts.clear();
        }

        if let Some(report) = self.parser.line(line) {
            self.add(super::with_line(report, line));
        } else if let Some(address) = self.parser.failed_start(line)
            && self.faults.failed_starts.len() < MAX_KINDS
        {
            self.faults.failed_starts.insert(address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn codes(log: &str) -> Vec<u32> {
        let mut reader = EarlierReader::new();
        for line in log.lines() {
            reader.line(line);
        }
        reader.faults.xids.iter().map(|report| report.code).collect()
    }

    #[test]
    fn made_up_codes_leave_room_for_a_grave_one() {
        let xid = |code: u32| format!("NVRM: Xid (PCI:0000:1a:00): {code}, a fault\n");
        let found = codes(&(1_000..4_000).chain([79]).map(xid).collect::<String>());
        assert_eq!((found.len(), found.last()), (MAX_KINDS + 1, Some(&79)));
    }

    #[test]
    fn only_the_last_boot_of_a_file_counts() {
        let xid = |code: u32| format!("NVRM: Xid (PCI:0000:1a:00): {code}, a fault");
        let records = format!("4,900,1,-;{}\n4,7,1,-;{}\n4,8,1,-;{}", xid(79), xid(48), xid(48));
        assert_eq!(codes(&records), [48]);

        let syslog = |messages: [&str; 3]| {
            messages.map(|message| format!("Mar  3 08:10:44 node17 {message}")).join("\n")
        };
        let before = format!("kernel: {}", xid(79));
        let after = format!("kernel: {}", xid(48));
        assert_eq!(codes(&syslog([&before, "kernel: Linux version 6.8.0", &after])), [48]);
        assert_eq!(codes(&syslog([&before, "train[7]: Linux version 6.8.0", &after])), [79, 48]);
    }
}
