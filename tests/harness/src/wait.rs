//! Waits for a condition instead of a fixed time.

use std::time::{Duration, Instant};

/// This is far longer than anything should take, so that a slow machine fails no test.
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Calls `probe` until it returns a value. Returns `None` if it has returned none after a minute.
pub fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        let value = probe();
        if value.is_some() || began.elapsed() > TIMEOUT {
            return value;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Waits until `condition` is true, and fails with `what` if it is still false after a minute.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let became_true = poll(|| condition().then_some(())).is_some();
    assert!(became_true, "gave up waiting until {what}");
}
