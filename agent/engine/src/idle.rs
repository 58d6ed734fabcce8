//! The idle clock: how long a GPU has been seen to do nothing.

use std::time::Duration;

use super::activity::Activity;
use super::{FlagChange, FlagSubject};

/// Unknown time stops the clock. This much of it in one piece restarts the clock.
pub(super) const MAX_UNKNOWN: Duration = Duration::from_mins(2);

/// A clock's running totals. They never fall, so two marks tell what happened in between.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub(super) active: Duration,
    pub(super) inactive: Duration,
    /// The last reading that showed activity.
    pub(super) active_at: Option<Duration>,
    /// How often unknown time has restarted the clock.
    pub(super) blackouts: u32,
}

#[derive(Default)]
pub(super) struct IdleClock {
    /// The last reading that was not unknown.
    last: Option<(Duration, Activity)>,
    /// Whether `last` tells what the GPU is doing now.
    trusted: bool,
    /// For how long it does.
    reach: Duration,
    /// Inactive time since the last activity.
    pub(super) stretch: Duration,
    pub(super) mark: Mark,
    /// `None` until two readings have come close enough together.
    pub(super) longest: Option<Duration>,
}

impl IdleClock {
    /// `reach` is the longest gap since the last reading that is not unknown time.
    pub(super) fn observe(&mut self, at: Duration, activity: Activity, reach: Duration) {
        // Two sources' samples are not in order with each other, and no time may count twice.
        let at = self.last.map_or(at, |(then, _)| at.max(then));
        self.reach = reach;
        let gap = self.last.map(|(then, _)| at.saturating_sub(then));
        if activity == Activity::Active || gap > Some(MAX_UNKNOWN) {
            self.stretch = Duration::ZERO;
        }
        self.mark.blackouts += u32::from(gap > Some(MAX_UNKNOWN));
        if activity == Activity::Active {
            self.mark.active_at = Some(at);
        }
        self.trusted = match activity {
            Activity::Active => true,
            Activity::Inactive => gap <= Some(reach),
            Activity::Unknown => false,
        };
        if activity == Activity::Unknown {
            return;
        }
        let before = self.last.replace((at, activity)).map(|(_, before)| before);
        if let Some(gap) = gap.filter(|&gap| gap <= reach) {
            if before == Some(Activity::Inactive) && activity == Activity::Inactive {
                self.stretch += gap;
                self.mark.inactive += gap;
            } else {
                self.mark.active += gap;
            }
            self.longest = self.longest.max(Some(self.stretch));
        }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.last.is_some()
    }

    pub(super) fn activity(&self, now: Duration) -> Activity {
        match self.last {
            Some((_, Activity::Active)) if self.trusted => Activity::Active,
            Some((at, _)) if self.trusted && now.saturating_sub(at) <= self.reach => {
                Activity::Inactive
            }
            _ => Activity::Unknown,
        }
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
        (std::mem::replace(&mut self.raised, raised) != raised).then(|| FlagChange {
            at,
            subject: subject(),
            kind: "idle",
            severity: None,
            raised,
            evidence: match raised {
                true => format!("no activity for {}", humantime::format_duration(after)),
                false => "the stretch of inactivity has ended".into(),
            },
        })
    }
}
