//! A period with both its ends.

use gpuwarden_model::time::UnixTime;

pub(crate) const HOUR_SECONDS: f64 = 3_600.0;

#[derive(Clone, Copy, Debug)]
pub struct TimeRange {
    pub start: UnixTime,
    pub end: UnixTime,
}

impl TimeRange {
    pub fn seconds(self) -> f64 {
        self.end - self.start
    }

    pub fn middle(self) -> UnixTime {
        self.start.midpoint(self.end)
    }

    /// The shortest range that holds both.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    pub(crate) fn overlap_seconds(self, other: Self) -> f64 {
        (self.end.min(other.end) - self.start.max(other.start)).max(0.0)
    }
}
