//! For how long a condition has been seen to hold.

use std::time::Duration;

use gpuwarden_model::rule::AnomalyKind;

use super::Component;

/// The engine steps twice a second. In a longer gap the agent was stopped, and saw nothing.
const MAX_STEP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub struct Timer {
    seen_at: Option<Duration>,
    total: Duration,
}

impl Timer {
    /// Call it at each step at which the condition holds. Returns for how long it has.
    pub fn advance(&mut self, now: Duration) -> Duration {
        let elapsed = now.saturating_sub(self.seen_at.unwrap_or(now));
        self.seen_at = Some(now);
        self.total = self.total.saturating_add(elapsed.min(MAX_STEP));
        self.total
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

/// Those of the rules that turn critical with time. One that is neither advanced nor reset waits.
#[derive(Default)]
pub struct Timers(Vec<(Component, AnomalyKind, Timer)>);

impl Timers {
    pub fn advance(&mut self, now: Duration, part: &Component, kind: AnomalyKind) -> Duration {
        for (known_part, known_kind, timer) in &mut self.0 {
            if *known_kind == kind && known_part == part {
                return timer.advance(now);
            }
        }
        self.0.push((part.clone(), kind, Timer { seen_at: Some(now), total: Duration::ZERO }));
        Duration::ZERO
    }

    pub fn reset(&mut self, part: &Component, kind: AnomalyKind) {
        self.0.retain(|(known_part, known_kind, _)| *known_kind != kind || known_part != part);
    }

    pub fn forget(&mut self, part: &Component) {
        self.0.retain(|(known_part, ..)| known_part != part);
    }

    /// For a fault that had lasted long enough before a restart.
    pub fn restore_expired(&mut self, part: Component, kind: AnomalyKind) {
        self.0.push((part, kind, Timer { seen_at: None, total: Duration::MAX }));
    }
}
