//! Xids on their way to the engine. A flood becomes one number, and so crowds out no other code.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::xid::{Origin, Report};

/// Only a garbled log could name this many pairs of device and code between two steps.
const MAX_KINDS: usize = 4096;

/// A kind stays for one round after it was taken, with a count of zero.
#[derive(Default)]
pub(super) struct Inbox(Mutex<BTreeMap<(Origin, u32), Report>>);

impl Inbox {
    fn kinds(&self) -> MutexGuard<'_, BTreeMap<(Origin, u32), Report>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the engine is to be woken. More of the same can wait for its next step.
    pub(super) fn put(&self, report: Report) -> bool {
        let mut kinds = self.kinds();
        let has_room = kinds.len() < MAX_KINDS;
        match kinds.entry((report.origin.clone(), report.code)) {
            Entry::Vacant(place) if has_room && report.count > 0 => {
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

    pub(super) fn take(&self) -> Vec<Report> {
        let mut kinds = self.kinds();
        let take = |known: &mut Report| Report {
            count: std::mem::take(&mut known.count),
            ..known.clone()
        };
        kinds.values_mut().filter(|known| known.count > 0).map(take).collect()
    }

    /// Called once a step, before `take`, so that a kind that has gone quiet is news again.
    pub(super) fn forget_quiet(&self) {
        self.kinds().retain(|_, known| known.count > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_wakes_the_engine_once_and_another_code_wakes_it_at_once() {
        let origin = Origin::Event { uuid: "0".into() };
        let xid = |code| Report {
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
