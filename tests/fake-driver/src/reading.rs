//! A sensor or a counter whose behaviour over time a test can set.

use std::time::Duration;

use crate::cell::SharedU64;
use crate::clock::{MILLISECOND, now};
use crate::code::NvmlCode;

/// The mean of a pulsing reading is taken from this many points in time.
const POINTS_IN_A_MEAN: u64 = 50;

/// One value in NVML's unit. It can rise steadily, pulse, or fail.
///
/// Pulses and rises are computed from the clock, so they do not depend on the test's scheduling.
#[repr(C)]
pub struct FakeReading {
    base: SharedU64,
    error: SharedU64,
    /// When the rise or the pulses began. This and the other times are in nanoseconds.
    since: SharedU64,
    per_second: SharedU64,
    pulse: SharedU64,
    pulse_length: SharedU64,
    pulse_period: SharedU64,
}

impl FakeReading {
    /// Makes the reading a constant, which ends any rise, pulse or failure.
    pub fn set(&self, value: u64) {
        self.per_second.set(0);
        self.pulse_length.set(0);
        self.base.set(value);
        self.error.set(0);
    }

    /// Makes every read fail with `code`.
    pub fn fail(&self, code: NvmlCode) {
        self.error.set(code.into());
    }

    /// Makes the value rise steadily from the one last set, starting now.
    pub fn rise(&self, per_second: u64) {
        self.since.set(now());
        self.per_second.set(per_second);
    }

    /// Makes the reading `value` for `length`, starting now and again every `period`.
    pub fn pulse(&self, value: u64, length: Duration, period: Duration) {
        self.pulse.set(value);
        self.pulse_period.set(period.as_nanos() as u64);
        self.since.set(now());
        self.pulse_length.set(length.as_nanos() as u64);
    }

    /// The value at this moment, or the code with which the reading fails.
    pub fn read(&self) -> Result<u64, NvmlCode> {
        self.value_at(now)
    }

    /// `time` is a function so that a constant reading does not cost a read of the clock.
    fn value_at(&self, time: impl Fn() -> u64) -> Result<u64, NvmlCode> {
        let pulse_length = self.pulse_length.get();
        let per_second = self.per_second.get();
        let elapsed = || time().saturating_sub(self.since.get());
        self.error.injected_error()?;

        if pulse_length > 0 && elapsed() % self.pulse_period.get() < pulse_length {
            return Ok(self.pulse.get());
        }
        if per_second > 0 {
            let elapsed_milliseconds = elapsed() / MILLISECOND;
            return Ok(self.base.get() + elapsed_milliseconds * per_second / 1_000);
        }
        Ok(self.base.get())
    }

    /// The mean between two times. A reading that does not pulse gives its value at `to`.
    pub(crate) fn mean(&self, from: u64, to: u64) -> Result<f64, NvmlCode> {
        let points = if self.pulse_length.get() > 0 { POINTS_IN_A_MEAN } else { 1 };
        let mut sum = 0.0;
        for point in 0..points {
            sum += self.value_at(|| to - (to - from) / points * point)? as f64;
        }
        Ok(sum / points as f64)
    }

    /// How much the value rises in a second.
    pub(crate) fn rate(&self) -> Result<f64, NvmlCode> {
        self.error.injected_error()?;
        Ok(self.per_second.get() as f64)
    }
}
