//! What a link's error counter has gained in the last minute, by the times of its own readings.

use std::collections::VecDeque;
use std::time::Duration;

/// DCGM's limits on link errors are for this span.
pub(super) const WINDOW: Duration = Duration::from_mins(1);

/// Readings that are due a window apart can come a little closer than that.
const JITTER: Duration = Duration::from_secs(2);

/// The readings within the window, and the last one before it.
#[derive(Default)]
pub(super) struct ErrorCount(VecDeque<(Duration, f64)>);

impl ErrorCount {
    /// A count that falls starts afresh.
    pub(super) fn observe(&mut self, at: Duration, count: f64) {
        if self.0.back().is_some_and(|&(_, before)| count < before) {
            self.0.clear();
        }
        self.0.push_back((at, count));
        while self.0.get(1).is_some_and(|&(then, _)| then + WINDOW <= at + JITTER) {
            self.0.pop_front();
        }
    }

    /// The gain over the window, or between the last two readings if they are further apart.
    pub(super) fn gain(&self) -> Option<f64> {
        let (_, first) = self.0.front()?;
        let (_, last) = self.0.back()?;
        Some(last - first)
    }

    /// Of a gain over more than a window, only the window's share counts.
    pub(super) fn gain_in_window(&self) -> Option<f64> {
        let &(first_at, _) = self.0.front()?;
        let &(last_at, _) = self.0.back()?;
        let span = last_at.saturating_sub(first_at);
        Some((self.gain()? * WINDOW.div_duration_f64(span.max(WINDOW))).round())
    }
}
