//! The monotonic time line that every sample and decision is placed on.

use std::time::{Duration, Instant};

/// Measures time from a fixed origin. Copies share that origin.
#[derive(Clone, Copy, Debug)]
pub struct Clock(Instant);

impl Clock {
    /// A clock that reads zero now.
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// The time since the origin.
    pub fn now(&self) -> Duration {
        self.0.elapsed()
    }

    /// The first multiple of `period` after `now`.
    ///
    /// Threads that sleep until such deadlines wake together, which is far cheaper than waking
    /// apart, and one that runs late skips the deadlines it missed.
    pub fn next_deadline(now: Duration, period: Duration) -> Duration {
        let period = period.as_nanos().max(1);
        Duration::from_nanos_u128((now.as_nanos() / period + 1) * period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadlines_are_absolute_and_skip_when_late() {
        let ms = Duration::from_millis;
        assert_eq!(Clock::next_deadline(ms(100), ms(100)), ms(200));
        assert_eq!(Clock::next_deadline(ms(103), ms(100)), ms(200));
        assert_eq!(Clock::next_deadline(ms(6_050), ms(100)), ms(6_100));
    }
}
