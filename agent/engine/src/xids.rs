//! Counts one device's Xids, each fault once however many channels report it.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::xid::{Class, FALLEN_OFF_THE_BUS, XidOrigin, XidReport, describe};

/// Reports of one code belong together until there has been none for this long. It is long
/// because a failing driver can hold an event back for most of a minute.
const EPISODE_GAP: Duration = Duration::from_mins(1);

/// Of one device, beyond those for which it always has room. Only a garbled log has more.
const MAX_CODES: usize = 16;

/// Which codes a device always has room for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Room {
    /// All those of our table, for a GPU that is known to exist.
    Catalogue,
    /// A few that are grave, for an address that may be made up.
    Grave,
}

const MAX_GRAVE_CODES: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct XidCount {
    pub code: u32,
    pub count: u64,
    /// Since the last report.
    pub age: Duration,
    /// These two are of the latest episode.
    pub fatal: Option<bool>,
    pub pid: Option<u32>,
}

#[derive(Default)]
pub(super) struct Xids(BTreeMap<u32, Episode>);

#[derive(Default)]
struct Episode {
    /// The faults of earlier episodes.
    before: u64,
    events: u64,
    lines: u64,
    last_at: Duration,
    fatal: Option<bool>,
    pid: Option<u32>,
}

impl Episode {
    /// Either channel can miss a fault, and neither invents one. A GPU leaves the bus only once.
    fn total(&self, code: u32) -> u64 {
        let most = if code == FALLEN_OFF_THE_BUS { 1 } else { u64::MAX };
        self.before + self.events.max(self.lines).min(most)
    }
}

impl Xids {
    fn has_room(&self, report: &XidReport, room: Room) -> bool {
        if self.0.contains_key(&report.code) {
            return true;
        }
        match room {
            Room::Catalogue => {
                let others = self.0.keys().filter(|&&code| describe(code).class == Class::Unknown);
                report.is_catalogued() || others.count() < MAX_CODES
            }
            Room::Grave if report.is_grave() => self.0.len() < MAX_CODES + MAX_GRAVE_CODES,
            Room::Grave => self.0.len() < MAX_CODES,
        }
    }

    /// Returns whether it may tell of anything that the other channel has not. A report for which
    /// there is no room is not counted, but is news, so that it is judged all the same.
    pub(super) fn observe(&mut self, at: Duration, report: &XidReport, room: Room) -> bool {
        if !self.has_room(report, room) {
            return report.count > 0;
        }
        let episode = self.0.entry(report.code).or_default();
        if at.saturating_sub(episode.last_at) > EPISODE_GAP {
            *episode = Episode { before: episode.total(report.code), ..Episode::default() };
        }
        let before = (episode.total(report.code), episode.fatal == Some(true));
        match report.origin {
            XidOrigin::Event { .. } => episode.events += report.count,
            XidOrigin::GpuLog(_) | XidOrigin::SwitchLog(_) => episode.lines += report.count,
        }
        (episode.last_at, episode.fatal) = (at, episode.fatal.max(report.fatal));
        episode.pid = report.pid.or(episode.pid);
        before != (episode.total(report.code), episode.fatal == Some(true))
    }

    /// Whether the log has a line for each event of the latest episode, and calls none fatal.
    pub(super) fn were_all_harmless(&self, code: u32) -> bool {
        let Some(episode) = self.0.get(&code) else { return false };
        episode.lines >= episode.events && episode.fatal == Some(false)
    }

    pub(super) fn counts(&self, now: Duration) -> Vec<XidCount> {
        let count = |(&code, episode): (&u32, &Episode)| XidCount {
            code,
            count: episode.total(code),
            age: now.saturating_sub(episode.last_at),
            fatal: episode.fatal,
            pid: episode.pid,
        };
        self.0.iter().map(count).collect()
    }
}
