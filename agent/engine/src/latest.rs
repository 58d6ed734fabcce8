//! One GPU's newest reading of each signal, and whether it is still fresh.

use std::time::Duration;

use gpuwarden_config::SamplingSettings;
use gpuwarden_sampler::{Pace, Readings, Sample, Signal, Unknown};

use crate::sources::DriverRole;

/// When something was read, and how often it is read.
#[derive(Clone, Copy)]
struct Timing {
    at: Duration,
    period: Duration,
}

impl Timing {
    fn is_fresh(self, now: Duration, sampling: &SamplingSettings) -> bool {
        now.saturating_sub(self.at) <= self.period + sampling.stale_after
    }
}

type LatestReading = (Timing, Result<f64, Unknown>);

pub(crate) struct LatestReadings {
    /// Indexed by `DriverRole`, and then by `Signal`.
    readings: [[Option<LatestReading>; Signal::ALL.len()]; 2],
    /// When the main source last gave a value.
    last_answer: Option<Timing>,
    /// Whether the GPU has failed since.
    has_failed: bool,
    pub(crate) pace: Pace,
}

impl LatestReadings {
    pub(crate) fn new() -> Self {
        Self {
            readings: [[None; _]; _],
            last_answer: None,
            has_failed: false,
            pace: Pace::default(),
        }
    }

    pub(crate) fn observe(&mut self, sample: &Sample, role: DriverRole) {
        let mut shortest_period = None;
        for (signal, reading) in sample.readings.iter() {
            let timing = Timing { at: sample.at, period: sample.pace.period(signal) };
            self.readings[role as usize][signal as usize] = Some((timing, reading));
            if reading.is_ok() && shortest_period.is_none_or(|shortest| timing.period < shortest) {
                shortest_period = Some(timing.period);
            }
        }
        // The sampler gives a value only while the kernel answers for the GPU, and it asks the
        // kernel whenever it reads memory use. So a slow signal cannot keep a GPU up for longer.
        if let (DriverRole::Main, Some(shortest_period)) = (role, shortest_period) {
            let period = shortest_period.min(sample.pace.period(Signal::MemoryUsed));
            self.last_answer = Some(Timing { at: sample.at, period });
            self.has_failed = false;
            self.pace = sample.pace;
        }
    }

    pub(crate) fn forget(&mut self, role: DriverRole) {
        self.readings[role as usize].fill(None);
        self.has_failed |= role == DriverRole::Main;
    }

    /// Why the main source gave no value when it was last asked.
    pub(crate) fn failure(&self, signal: Signal) -> Option<Unknown> {
        self.readings[DriverRole::Main as usize][signal as usize]?.1.err()
    }

    /// Whether the main source does not support the signal.
    pub(crate) fn lacks(&self, signal: Signal) -> bool {
        self.failure(signal) == Some(Unknown::Unsupported)
    }

    pub(crate) fn age(&self, now: Duration) -> Option<Duration> {
        self.last_answer.map(|answer| now.saturating_sub(answer.at))
    }

    pub(crate) fn is_up(&self, now: Duration, sampling: &SamplingSettings) -> bool {
        !self.has_failed && self.last_answer.is_some_and(|answer| answer.is_fresh(now, sampling))
    }

    /// A failure stands until the signal is read again, since an unsupported one seldom is.
    fn get(
        &self,
        signal: Signal,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<LatestReading> {
        let read_by = |role: DriverRole| {
            self.readings[role as usize][signal as usize]
                .filter(|(timing, reading)| reading.is_err() || timing.is_fresh(now, sampling))
        };
        match read_by(DriverRole::Main) {
            lacking @ (None | Some((_, Err(Unknown::Unsupported)))) => {
                read_by(DriverRole::Supplement).or(lacking)
            }
            reading => reading,
        }
    }

    pub(crate) fn value(
        &self,
        signal: Signal,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<f64> {
        self.with_period(signal, now, sampling).map(|(value, _)| value)
    }

    /// The value, and how often it is being read.
    pub(crate) fn with_period(
        &self,
        signal: Signal,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<(f64, Duration)> {
        let (timing, reading) = self.get(signal, now, sampling)?;
        Some((reading.ok()?, timing.period)).filter(|_| self.is_up(now, sampling))
    }

    pub(crate) fn all(&self, now: Duration, sampling: &SamplingSettings) -> Readings {
        let mut readings = Readings::default();
        if self.is_up(now, sampling) {
            for &signal in Signal::ALL {
                if let Some((_, reading)) = self.get(signal, now, sampling) {
                    readings.set(signal, reading);
                }
            }
        }
        readings
    }
}
