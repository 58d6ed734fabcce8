//! Holds the calls that lock the whole driver to one for each GPU and second.

use std::time::Duration;

/// What it takes to learn all about one GPU's processes.
const CALLS_OF_A_FULL_READING: f64 = 4.0;

/// The part of the driver's budget that these calls may take. A slower call counts as several.
const SHARE_OF_BUDGET: f64 = 0.2;

/// However slow the driver, the lists must not stop for minutes.
const MAX_CHARGE: f64 = 10.0;

pub(super) struct CallAllowance {
    calls_per_second: f64,
    /// The most that can be saved up, and the most that urgent calls can borrow.
    limit: f64,
    seconds_per_call: f64,
    calls: f64,
    counted_at: Option<Duration>,
    last_took: Duration,
}

impl CallAllowance {
    /// It begins with enough for a full reading of every GPU.
    pub(super) fn new(gpus: u32, driver_budget: f64) -> Self {
        let gpus = f64::from(gpus);
        Self {
            calls_per_second: gpus,
            limit: gpus.max(CALLS_OF_A_FULL_READING),
            seconds_per_call: SHARE_OF_BUDGET * driver_budget,
            calls: gpus * CALLS_OF_A_FULL_READING,
            counted_at: None,
            last_took: Duration::ZERO,
        }
    }

    pub(super) fn advance(&mut self, now: Duration) {
        let elapsed = now - self.counted_at.unwrap_or(now);
        self.counted_at = Some(now);
        let earned = self.calls + elapsed.as_secs_f64() * self.calls_per_second;
        self.calls = earned.min(self.limit).max(self.calls);
    }

    pub(super) fn covers(&self, is_urgent: bool) -> bool {
        if is_urgent { self.calls > -self.limit } else { self.calls >= 1.0 }
    }

    /// The lesser of the last two times counts, so one hang or one preemption costs nothing.
    pub(super) fn charge(&mut self, calls: u32, took: Duration) {
        let usual = self.last_took.min(took);
        self.last_took = took;
        let by_time = (usual.as_secs_f64() / self.seconds_per_call).min(MAX_CHARGE);
        self.calls -= by_time.max(calls.into());
    }
}
