//! Xids on their way to the engine. A flood becomes one number, and so crowds out no other code.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::xid::{XidOrigin, XidReport};

/// Only a garbled log could name this many pairs of device and code between two steps. Its reader
/// then waits for the engine, so nothing is dropped.
const MAX_KINDS: usize = 1_024;

#[derive(Default)]
struct Pending {
    /// A kind stays for one round after it was taken, with a count of zero.
    kinds: BTreeMap<(XidOrigin, u32), XidReport>,
    failed_starts: BTreeSet<PciAddress>,
}

#[derive(Default)]
pub(super) struct Inbox {
    pending: Mutex<Pending>,
    taken: Condvar,
}

impl Inbox {
    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For the kernel log's thread. The driver's events are few in kind, and never wait.
    pub(super) fn wait_for_room(&self) {
        let is_full = |pending: &mut Pending| {
            pending.kinds.len() >= MAX_KINDS || pending.failed_starts.len() >= MAX_KINDS
        };
        drop(self.taken.wait_while(self.pending(), is_full));
    }

    /// Whether the engine is to be woken.
    pub(super) fn put_failed_start(&self, address: PciAddress) -> bool {
        self.pending().failed_starts.insert(address)
    }

    pub(super) fn take_failed_starts(&self) -> BTreeSet<PciAddress> {
        let addresses = std::mem::take(&mut self.pending().failed_starts);
        self.taken.notify_all();
        addresses
    }

    /// Whether the engine is to be woken. More of the same can wait for its next step.
    pub(super) fn put(&self, report: XidReport) -> bool {
        match self.pending().kinds.entry((report.origin.clone(), report.code)) {
            Entry::Vacant(place) if report.count > 0 => {
                place.insert(report);
                true
            }
            Entry::Vacant(_) => false,
            Entry::Occupied(place) => {
                let known = place.into_mut();
                let turns_fatal = report.fatal == Some(true) && known.fatal != Some(true);
                known.count += report.count;
                if turns_fatal || known.fatal != Some(true) {
                    known.line = report.line;
                }
                (known.fatal, known.pid) =
                    (known.fatal.max(report.fatal), report.pid.or(known.pid));
                turns_fatal
            }
        }
    }

    pub(super) fn take(&self) -> Vec<XidReport> {
        let kinds = &mut self.pending().kinds;
        let take = |known: &mut XidReport| XidReport {
            count: std::mem::take(&mut known.count),
            ..known.clone()
        };
        let reports = kinds.values_mut().filter(|known| known.count > 0).map(take).collect();
        if kinds.len() >= MAX_KINDS {
            kinds.clear();
        }
        self.taken.notify_all();
        reports
    }

    /// Called once a step, before `take`, so that a kind that has gone quiet is news again.
    pub(super) fn forget_quiet(&self) {
        self.pending().kinds.retain(|_, known| known.count > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_wakes_the_engine_once_and_another_code_wakes_it_at_once() {
        let origin = XidOrigin::Event { uuid: "0".into() };
        let xid = |code| XidReport {
            origin: origin.clone(),
            code,
            count: 1,
            fatal: None,
            pid: None,
            line: None,
        };
        let inbox = Inbox::default();
        let counts = || inbox.take().iter().map(|own| (own.code, own.count)).collect::<Vec<_>>();
        assert_eq!((0..10_000).filter(|_| inbox.put(xid(45))).count(), 1);
        assert_eq!(counts(), [(45, 10_000)]);
        assert_eq!([inbox.put(xid(45)), inbox.put(xid(48))], [false, true]);
        assert_eq!(counts(), [(45, 1), (48, 1)]);
        inbox.forget_quiet();
        assert!(inbox.put(xid(45)));
    }
}
