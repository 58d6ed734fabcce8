//! Waits between requests to a scheduler. Each is drawn at random, so that a fleet's spread out.

use std::time::Duration;

const FIRST: Duration = Duration::from_secs(2);

/// Between half of `longest` and all of it.
pub fn jittered(longest: Duration) -> Duration {
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    doublings: u32,
}

impl Backoff {
    pub fn next(&mut self, longest: Duration) -> Duration {
        let wait = FIRST * (1 << self.doublings);
        self.doublings += u32::from(wait < longest);
        jittered(wait.min(longest))
    }
}
