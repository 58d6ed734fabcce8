//! How often each tier is read, and how that stretches to keep a slow driver within its budget.

use std::iter::Sum;
use std::time::Duration;

use crate::Signal;
use crate::signal::Tier;

/// At the default interval, both leave a reading every five seconds.
const MAX_STRETCH: f64 = 50.0;
const MAX_ECC_STRETCH: f64 = 10.0;

/// The part of the budget that ECC counts may take before they are slowed too.
const ECC_SHARE: f64 = 0.8;

/// The rates at which a GPU is being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    interval: Duration,
    // Whole numbers, so that stretched deadlines still fall on shared ones.
    stretch: u32,
    ecc_stretch: u32,
}

impl Default for Pace {
    fn default() -> Self {
        Self::every(Duration::ZERO)
    }
}

impl Pace {
    /// The full rate of a sampler that ticks every `interval`.
    pub fn every(interval: Duration) -> Self {
        Self { interval, stretch: 1, ecc_stretch: 1 }
    }

    /// The time between two readings of the signal.
    pub fn period(self, signal: Signal) -> Duration {
        self.tier_period(signal.tier())
    }

    /// Whether the driver's budget holds the GPU below its full rate.
    pub fn is_stretched(self) -> bool {
        self.stretch > 1
    }

    pub(crate) fn tier_period(self, tier: Tier) -> Duration {
        tier.period(self.interval) * if tier == Tier::Ecc { self.ecc_stretch } else { self.stretch }
    }

    pub(crate) fn interval(self) -> Duration {
        self.interval
    }

    /// The fastest pace at which `load` takes no more than `budget` of the wall clock.
    pub(crate) fn fitted(self, load: Load, budget: f64) -> Self {
        let ecc = (load.ecc / (ECC_SHARE * budget)).ceil().clamp(1.0, MAX_ECC_STRETCH);
        let left = (budget - load.ecc / ecc).max(f64::MIN_POSITIVE);
        let rest = (load.rest / left).ceil().clamp(ecc, MAX_STRETCH);
        Self { stretch: rest as u32, ecc_stretch: ecc as u32, ..self }
    }
}

/// The share of the wall clock that calls would take at the full rate.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    ecc: f64,
    rest: f64,
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |a, b| Self { ecc: a.ecc + b.ecc, rest: a.rest + b.rest })
    }
}

/// What one query costs.
#[derive(Default)]
pub(crate) struct Cost {
    last: Duration,
    pub(crate) load: Load,
}

impl Cost {
    /// The lesser of two calls counts, so one hang or one preemption slows nothing.
    pub(crate) fn record(&mut self, took: Duration, tier: Tier, interval: Duration) {
        let usual = std::mem::replace(&mut self.last, took).min(took);
        let share = usual.div_duration_f64(tier.period(interval));
        self.load = match tier {
            Tier::Ecc => Load { ecc: share, rest: 0.0 },
            _ => Load { ecc: 0.0, rest: share },
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_budget_holds_and_ecc_is_slowed_last(
            call_seconds in 0.0..0.05, budget in 0.05..1.0,
        ) {
            let load = Load { ecc: 2.0 * call_seconds, rest: 36.0 * call_seconds };
            let Pace { stretch, ecc_stretch, .. } = Pace::default().fitted(load, budget);
            let spent = |stretch| load.ecc / f64::from(ecc_stretch) + load.rest / f64::from(stretch);
            prop_assert!(spent(stretch) <= budget || f64::from(stretch) == MAX_STRETCH);
            prop_assert!(stretch == 1 || spent(stretch - 1) > budget);
            prop_assert!(ecc_stretch == 1 || stretch > 10 * ecc_stretch);
        }
    }
}
