//! One GPU's newest reading of each signal, and whether it is still fresh.

use std::time::Duration;

use gpuwarden_sampler::{Readings, Sample, Signal, Unknown};

use crate::config::Sampling;

type Timed = (Duration, Result<f64, Unknown>);

pub(super) struct Latest {
    readings: [Option<Timed>; Signal::ALL.len()],
    /// When the GPU last gave a value, and of which signal: the most frequent that it had.
    last_answer: Option<(Duration, Signal)>,
}

pub(super) fn is_fresh(signal: Signal, at: Duration, now: Duration, sampling: &Sampling) -> bool {
    now.saturating_sub(at) <= signal.period(sampling.interval) + sampling.stale_after
}

impl Latest {
    pub(super) fn new() -> Self {
        Self { readings: [None; Signal::ALL.len()], last_answer: None }
    }

    pub(super) fn observe(&mut self, sample: &Sample) {
        for (signal, reading) in sample.readings.iter() {
            self.readings[signal as usize] = Some((sample.at, reading));
        }
        let answered =
            sample.readings.iter().filter_map(|(signal, reading)| reading.ok().map(|_| signal));
        if let Some(signal) = answered.min_by_key(|signal| signal.period(Duration::ZERO)) {
            self.last_answer = Some((sample.at, signal));
        }
    }

    pub(super) fn forget(&mut self) {
        self.readings.fill(None);
    }

    pub(super) fn age(&self, now: Duration) -> Option<Duration> {
        self.last_answer.map(|(at, _)| now.saturating_sub(at))
    }

    pub(super) fn is_up(&self, now: Duration, sampling: &Sampling) -> bool {
        self.last_answer.is_some_and(|(at, signal)| {
            self.readings[signal as usize].is_some() && is_fresh(signal, at, now, sampling)
        })
    }

    /// A failure stands until the signal is read again, since an unsupported one seldom is.
    fn get(
        &self,
        signal: Signal,
        now: Duration,
        sampling: &Sampling,
    ) -> Option<Result<f64, Unknown>> {
        let (at, reading) = self.readings[signal as usize]?;
        (reading.is_err() || is_fresh(signal, at, now, sampling)).then_some(reading)
    }

    pub(super) fn value(&self, signal: Signal, now: Duration, sampling: &Sampling) -> Option<f64> {
        self.get(signal, now, sampling)?.ok().filter(|_| self.is_up(now, sampling))
    }

    pub(super) fn all(&self, now: Duration, sampling: &Sampling) -> Readings {
        let mut readings = Readings::default();
        if self.is_up(now, sampling) {
            for &signal in Signal::ALL {
                if let Some(reading) = self.get(signal, now, sampling) {
                    readings.set(signal, reading);
                }
            }
        }
        readings
    }
}
