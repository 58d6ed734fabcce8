//! The idle clock: how long a GPU has been seen to do nothing.

use std::time::Duration;

use super::activity::Activity;
use super::{FlagChange, FlagSubject};

/// Unknown time stops the clock. This much of it in one piece restarts the clock.
pub(super) const MAX_UNKNOWN: Duration = Duration::from_mins(2);

/// A clock's running totals. They never fall, so two of them tell what happened in between.
#[derive(Clone, Copy, Default)]
pub(super) struct ActivityTotals {
    pub(super) active: Duration,
    pub(super) inactive: Duration,
    /// The time of the last reading that showed activity.
    pub(super) active_at: Option<Duration>,
    /// How often more than `MAX_UNKNOWN` of unknown time has restarted the clock.
    pub(super) long_gaps: u32,
}

impl ActivityTotals {
    /// All time that is not unknown.
    pub(super) fn observed(&self) -> Duration {
        self.active + self.inactive
    }
}

#[derive(Default)]
pub(super) struct IdleClock {
    /// The last reading that was not unknown.
    last: Option<(Duration, Activity)>,
    /// Whether `last` tells what the GPU is doing now.
    is_current: bool,
    /// For how long after a reading that stays so.
    max_gap: Duration,
    /// The inactive time since the last activity.
    pub(super) inactive_for: Duration,
    pub(super) totals: ActivityTotals,
    /// The longest inactivity. It is `None` until two readings have come close enough together.
    pub(super) longest: Option<Duration>,
}

impl IdleClock {
    /// If more than `max_gap` has passed since the last reading, that time is unknown.
    pub(super) fn observe(&mut self, at: Duration, activity: Activity, max_gap: Duration) {
        // Two sources' samples are not in order with each other, and no time may count twice.
        let at = self.last.map_or(at, |(then, _)| at.max(then));
        let gap = self.last.map(|(then, _)| at.saturating_sub(then));
        self.max_gap = max_gap;
        if gap > Some(MAX_UNKNOWN) {
            self.inactive_for = Duration::ZERO;
            self.totals.long_gaps += 1;
        }

        match activity {
            Activity::Active => {
                self.is_current = true;
                self.inactive_for = Duration::ZERO;
                self.totals.active_at = Some(at);
            }
            Activity::Inactive => self.is_current = gap.is_none_or(|gap| gap <= max_gap),
            Activity::Unknown => {
                self.is_current = false;
                return;
            }
        }

        let was_inactive = matches!(self.last, Some((_, Activity::Inactive)));
        self.last = Some((at, activity));
        let Some(gap) = gap.filter(|&gap| gap <= max_gap) else { return };
        if was_inactive && activity == Activity::Inactive {
            self.inactive_for += gap;
            self.totals.inactive += gap;
        } else {
            self.totals.active += gap;
        }
        self.longest = self.longest.max(Some(self.inactive_for));
    }

    pub(super) fn has_begun(&self) -> bool {
        self.last.is_some()
    }

    pub(super) fn activity(&self, now: Duration) -> Activity {
        let Some((at, activity)) = self.last else { return Activity::Unknown };
        let is_outdated = activity == Activity::Inactive && now.saturating_sub(at) > self.max_gap;
        if self.is_current && !is_outdated { activity } else { Activity::Unknown }
    }
}

/// Remembers whether a GPU or a job has been reported idle, so that each change is reported once.
#[derive(Default)]
pub(super) struct IdleFlag {
    raised: bool,
}

impl IdleFlag {
    pub(super) fn update(
        &mut self,
        at: Duration,
        inactive_for: Duration,
        after: Duration,
        subject: impl FnOnce() -> FlagSubject,
    ) -> Option<FlagChange> {
        let raised = inactive_for >= after;
        if raised == self.raised {
            return None;
        }
        self.raised = raised;

        let evidence = if raised {
            format!("no activity for {}", humantime::format_duration(after))
        } else {
            "the period of inactivity has ended".into()
        };
        Some(FlagChange { at, subject: subject(), kind: "idle", severity: None, raised, evidence })
    }
}
