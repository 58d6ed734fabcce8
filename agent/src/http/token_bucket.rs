//! A token bucket, which limits the rate of requests.

use std::cell::Cell;
use std::time::{Duration, Instant};

pub(super) struct TokenBucket {
    /// The time that it takes to gain one token.
    interval: Duration,
    burst: f64,
    tokens: Cell<f64>,
    refilled_at: Cell<Instant>,
}

impl TokenBucket {
    pub(super) fn new(interval: Duration, burst: u32) -> Self {
        let burst = f64::from(burst);
        Self { interval, burst, tokens: Cell::new(burst), refilled_at: Cell::new(Instant::now()) }
    }

    /// Takes a token if there is one, and returns whether there was.
    pub(super) fn try_take(&self, now: Instant) -> bool {
        let gained = (now - self.refilled_at.get()).div_duration_f64(self.interval);
        let tokens = (self.tokens.get() + gained).min(self.burst);
        let has_token = tokens >= 1.0;
        self.tokens.set(if has_token { tokens - 1.0 } else { tokens });
        self.refilled_at.set(now);
        has_token
    }
}

#[test]
fn a_burst_is_allowed_and_then_one_request_an_interval() {
    let bucket = TokenBucket::new(Duration::from_secs(10), 2);
    let start = Instant::now();
    let taken =
        [0, 0, 1, 11, 12, 99, 99, 99].map(|at| bucket.try_take(start + Duration::from_secs(at)));
    assert_eq!(taken, [true, true, false, true, false, true, true, false]);
}
