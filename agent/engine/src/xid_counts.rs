//! Counts one device's Xids, each fault once however many channels report it.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_sampler::{ClassifiedXid, XidClass, XidDescription, XidEffect, XidOrigin};

/// Reports of one code belong together until there has been none for this long. It is long
/// because a failing driver can hold an event back for most of a minute.
const EPISODE_GAP: Duration = Duration::from_mins(1);

/// The most codes of one device besides the reserved ones. Only a garbled log has more.
const MAX_CODES: usize = 16;

const MAX_GRAVE_CODES: usize = 8;

/// Which codes a device always has room for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReservedCodes {
    /// All those of the vendor's catalog, for a GPU that is known to exist.
    Catalogued,
    /// A few that are grave, for an address that may be made up.
    Grave,
}

/// The faults with one code on one device.
#[derive(Clone, Debug, PartialEq)]
pub struct XidCount {
    pub code: u32,
    pub class: XidClass,
    pub count: u64,
    /// The time since the last report.
    pub age: Duration,
    /// Whether the log called any report of the latest episode fatal.
    pub fatal: Option<bool>,
    /// The last process that the log named in the latest episode.
    pub pid: Option<u32>,
}

/// The latest episode of each code.
#[derive(Default)]
pub(crate) struct XidCounts(BTreeMap<u32, Episode>);

struct Episode {
    description: XidDescription,
    /// The faults of earlier episodes.
    faults_before: u64,
    events: u64,
    lines: u64,
    last_at: Duration,
    fatal: Option<bool>,
    pid: Option<u32>,
}

impl Episode {
    fn new(at: Duration, description: XidDescription, faults_before: u64) -> Self {
        Self {
            description,
            faults_before,
            events: 0,
            lines: 0,
            last_at: at,
            fatal: None,
            pid: None,
        }
    }

    /// Either channel can miss a fault, and neither invents one. A GPU leaves the bus only once.
    fn total(&self) -> u64 {
        let mut faults = self.events.max(self.lines);
        if self.description.effect == Some(XidEffect::GpuGone) {
            faults = faults.min(1);
        }
        self.faults_before + faults
    }
}

impl XidCounts {
    fn has_room(&self, xid: &ClassifiedXid, reserved: ReservedCodes) -> bool {
        if self.0.contains_key(&xid.report.code) {
            return true;
        }
        match reserved {
            ReservedCodes::Catalogued => {
                let is_unknown =
                    |episode: &&Episode| episode.description.class == XidClass::Unknown;
                xid.is_catalogued() || self.0.values().filter(is_unknown).count() < MAX_CODES
            }
            ReservedCodes::Grave if xid.is_grave() => self.0.len() < MAX_CODES + MAX_GRAVE_CODES,
            ReservedCodes::Grave => self.0.len() < MAX_CODES,
        }
    }

    /// Returns whether it may tell of anything that the other channel has not. A report for which
    /// there is no room is not counted, but is news, so that it is judged all the same.
    pub(crate) fn observe(
        &mut self,
        at: Duration,
        xid: &ClassifiedXid,
        reserved: ReservedCodes,
    ) -> bool {
        let report = &xid.report;
        if !self.has_room(xid, reserved) {
            return report.count > 0;
        }
        let episode = self.0.entry(report.code).or_insert(Episode::new(at, xid.description, 0));
        if at.saturating_sub(episode.last_at) > EPISODE_GAP {
            *episode = Episode::new(at, xid.description, episode.total());
        }

        let total_before = episode.total();
        let turns_fatal = report.fatal == Some(true) && episode.fatal != Some(true);
        match report.origin {
            XidOrigin::Event { .. } => episode.events += report.count,
            XidOrigin::GpuLog(_) | XidOrigin::SwitchLog(_) => episode.lines += report.count,
        }
        episode.last_at = at;
        episode.fatal = episode.fatal.max(report.fatal);
        episode.pid = report.pid.or(episode.pid);
        episode.total() != total_before || turns_fatal
    }

    /// Whether the log has a line for each event of the latest episode, and calls none fatal.
    pub(crate) fn were_all_harmless(&self, code: u32) -> bool {
        let Some(episode) = self.0.get(&code) else { return false };
        episode.lines >= episode.events && episode.fatal == Some(false)
    }

    pub(crate) fn counts(&self, now: Duration) -> Vec<XidCount> {
        let count = |(&code, episode): (&u32, &Episode)| XidCount {
            code,
            class: episode.description.class,
            count: episode.total(),
            age: now.saturating_sub(episode.last_at),
            fatal: episode.fatal,
            pid: episode.pid,
        };
        self.0.iter().map(count).collect()
    }
}
