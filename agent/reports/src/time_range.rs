//! A period with both its ends.

pub(crate) const HOUR_SECONDS: f64 = 3_600.0;

/// In Unix seconds.
#[derive(Clone, Copy, Debug)]
pub struct TimeRange {
    pub start: f64,
    pub end: f64,
}

impl TimeRange {
    pub fn seconds(self) -> f64 {
        self.end - self.start
    }

    /// The shortest range that holds both.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    pub(crate) fn overlap_seconds(self, other: Self) -> f64 {
        (self.end.min(other.end) - self.start.max(other.start)).max(0.0)
    }
}
