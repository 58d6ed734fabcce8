//! How often each signal is being read.

use std::time::Duration;

use crate::Signal;
use crate::signal::SignalSet;

/// A GPU's processes are published again within this many seconds, unless something is wrong.
pub(crate) const MAX_SECONDS_BETWEEN_LISTS: u8 = 10;

/// The rates at which a GPU is being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    interval: Duration,
    /// For each signal, its period as a multiple of its tier's. These are whole numbers, so that
    /// every deadline still falls on a tick.
    multiples: [u8; Signal::ALL.len()],
    is_stretched: bool,
}

impl Default for Pace {
    fn default() -> Self {
        Self::every(Duration::ZERO)
    }
}

impl Pace {
    /// The full rate of a sampler that ticks every `interval`.
    pub fn every(interval: Duration) -> Self {
        Self { interval, multiples: [1; _], is_stretched: false }
    }

    /// The longest time between two readings of the signal.
    pub fn period(self, signal: Signal) -> Duration {
        signal.tier().period(self.interval) * self.multiples[signal as usize].into()
    }

    /// Whether the driver's budget holds the GPU below its full rate.
    pub fn is_stretched(self) -> bool {
        self.is_stretched
    }

    pub(crate) fn set_multiple(&mut self, signals: SignalSet, multiple: u8) {
        for signal in signals.iter() {
            self.multiples[signal as usize] = multiple;
        }
    }

    pub(crate) fn set_stretched(&mut self, is_stretched: bool) {
        self.is_stretched = is_stretched;
    }
}
