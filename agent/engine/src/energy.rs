//! Keeps a rise that the board cannot have drawn out of its energy counter.

use std::time::Duration;

use gpuwarden_sampler::Unknown;
use serde::{Deserialize, Serialize};

/// A board may pass its power limit for a moment.
const OVERSHOOT: f64 = 1.1;

/// For a board whose limit cannot be read. No GPU draws this much.
const UNKNOWN_LIMIT_WATTS: f64 = 5_000.0;

/// What the driver's counter has gained in jumps. It is stored, so that a restart does not export them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct EnergyCorrection {
    last_raw_joules: f64,
    excess_joules: f64,
}

#[derive(Default)]
pub(super) struct EnergyCounter {
    correction: EnergyCorrection,
    /// When the counter last moved. One that was read from a frozen cache catches up at once.
    moved_at: Option<Duration>,
    /// The limit may have been lowered since the last reading, so the highest counts.
    highest_limit_watts: Option<f64>,
}

impl EnergyCounter {
    pub(super) fn correction(&self) -> Option<EnergyCorrection> {
        (self.correction.excess_joules > 0.0).then_some(self.correction)
    }

    pub(super) fn restore(&mut self, correction: EnergyCorrection) {
        self.correction = correction;
    }

    pub(super) fn observe_limit(&mut self, watts: f64) {
        if watts > self.highest_limit_watts.unwrap_or(0.0) {
            self.highest_limit_watts = Some(watts);
        }
    }

    /// The counter without its jumps, or an error for the reading that jumped. It is read every `period`.
    pub(super) fn observe(
        &mut self,
        at: Duration,
        raw_joules: f64,
        period: Duration,
    ) -> Result<f64, Unknown> {
        let before = self.correction;
        let joules_before = before.last_raw_joules - before.excess_joules;
        let elapsed = self.moved_at.map(|then| at.saturating_sub(then));
        if elapsed.is_none() || raw_joules != before.last_raw_joules {
            self.moved_at = Some(at);
        }
        self.correction.last_raw_joules = raw_joules;
        // Either the driver was loaded anew, or the jump was one wild reading.
        if raw_joules < before.last_raw_joules {
            self.correction.excess_joules = 0.0;
        }

        let joules = raw_joules - self.correction.excess_joules;
        let Some(elapsed) = elapsed else { return Ok(joules) };
        // The reading before may have been a period old when it was taken.
        let seconds = (elapsed + period).as_secs_f64();
        let watts = self.highest_limit_watts.unwrap_or(UNKNOWN_LIMIT_WATTS) * OVERSHOOT;
        if joules - joules_before > watts * seconds {
            self.correction.excess_joules = raw_joules - joules_before;
            return Err(Unknown::OutOfRange);
        }
        Ok(joules)
    }
}
