//! Waits between requests to a scheduler. Each is random, so that a fleet's requests spread out.

use std::time::Duration;

const FIRST_WAIT: Duration = Duration::from_secs(2);

/// Between half of `longest` and all of it.
pub(crate) fn jittered(longest: Duration) -> Duration {
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Between zero and `longest`.
pub(crate) fn random_part_of(longest: Duration) -> Duration {
    longest.mul_f64(fastrand::f64())
}

/// Waits that double each time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    doublings: u32,
}

impl Backoff {
    pub(crate) fn next(&mut self, longest: Duration) -> Duration {
        let wait = FIRST_WAIT * (1 << self.doublings);
        if wait < longest {
            self.doublings += 1;
        }
        jittered(wait.min(longest))
    }
}
