//! Sliding windows over one signal, and the statistics of any run of values.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Above what the longest window holds at the shortest interval. Only a trace can reach it.
const MAX_POINTS: usize = 100_000;
const POINTS_PER_CHUNK: usize = 32;

/// Minimum, mean and maximum are exact.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub min: f64,
    pub mean: f64,
    pub p50: f64,
    pub p95: f64,
    pub max: f64,
}

/// The whole numbers that a histogram counts a signal in, per base unit.
#[derive(Clone, Copy, Debug)]
pub struct Resolution(f64);

impl Resolution {
    pub const RATIO: Self = Self(1e4);
    pub const WATTS: Self = Self(1e3);
    pub const BYTES: Self = Self(1.0 / 1024.0);
}

/// Collects values, and gives their statistics.
pub struct Distribution {
    histogram: Histogram<u64>,
    resolution: Resolution,
    min: f64,
    max: f64,
    sum: f64,
}

impl Distribution {
    pub fn new(significant_digits: u8, resolution: Resolution) -> Self {
        let histogram = Histogram::new(significant_digits).expect("at most five digits");
        Self { histogram, resolution, min: f64::INFINITY, max: 0.0, sum: 0.0 }
    }

    /// `value` must not be negative.
    pub fn record(&mut self, value: f64, times: u64) {
        let whole = (value * self.resolution.0 + 0.5) as u64;
        self.histogram.record_n(whole, times).expect("it resizes itself");
        self.min = self.min.min(value);
        self.max = self.max.max(value);
        self.sum += value * times as f64;
    }

    pub fn stats(&self) -> Option<Stats> {
        let Self { histogram, resolution, min, max, sum } = self;
        let percentile = |quantile| {
            let top = histogram.value_at_quantile(quantile);
            // A sensor's steps are round, so a round value in the bucket is most likely the true one.
            let bottom = histogram.lowest_equivalent(top);
            let mut roundings = (0..12).rev().map(|zeros| top - top % 10u64.pow(zeros));
            let round = roundings.find(|&rounded| rounded >= bottom).unwrap_or(top);
            (round as f64 / resolution.0).clamp(*min, *max)
        };
        (!histogram.is_empty()).then(|| Stats {
            min: *min,
            mean: (sum / histogram.len() as f64).clamp(*min, *max),
            p50: percentile(0.5),
            p95: percentile(0.95),
            max: *max,
        })
    }
}

#[derive(Clone, Copy, Debug)]
struct Point {
    microseconds: u64,
    value: f64,
}

/// Keeps the values themselves, at 16 bytes each. A histogram per second would cost far more.
/// A copy is cheap, and does not change.
#[derive(Clone, Debug)]
pub(super) struct Window {
    /// The chunks that are full, the oldest first. Copies share them.
    full: Arc<VecDeque<Arc<[Point]>>>,
    open: Vec<Point>,
    resolution: Resolution,
}

/// A window at one moment. Most snapshots are never scraped, so its statistics are made on demand.
#[derive(Clone, Debug)]
pub struct WindowValues {
    window: Window,
    start: u64,
    stats: OnceLock<Option<Stats>>,
}

fn microseconds(time: Duration) -> u64 {
    time.as_micros() as u64
}

impl Window {
    pub(super) fn new(resolution: Resolution) -> Self {
        Self { full: Arc::default(), open: Vec::new(), resolution }
    }

    pub(super) fn push(&mut self, at: Duration, value: f64, span: Duration) {
        if self.open.len() == POINTS_PER_CHUNK {
            let start = microseconds(at.saturating_sub(span));
            let has_expired =
                |chunk: &Arc<[Point]>| chunk[POINTS_PER_CHUNK - 1].microseconds < start;
            let full = Arc::make_mut(&mut self.full);
            full.push_back(self.open.drain(..).collect());
            while full.front().is_some_and(has_expired)
                || full.len() * POINTS_PER_CHUNK > MAX_POINTS
            {
                full.pop_front();
            }
        }
        self.open.push(Point { microseconds: microseconds(at), value });
    }

    pub(super) fn span(&self, now: Duration, span: Duration) -> WindowValues {
        WindowValues {
            window: self.clone(),
            start: microseconds(now.saturating_sub(span)),
            stats: OnceLock::new(),
        }
    }
}

impl WindowValues {
    pub fn stats(&self) -> Option<Stats> {
        *self.stats.get_or_init(|| {
            let Window { full, open, resolution } = &self.window;
            // A histogram grows tenfold with each digit, and two digits are enough for a window.
            let mut distribution = Distribution::new(2, *resolution);
            for points in full.iter().map(Arc::as_ref).chain([&open[..]]) {
                let expired = points.partition_point(|point| point.microseconds < self.start);
                let inside = &points[expired..];
                // Sensors refresh no faster than they are read, so values come in runs.
                for run in inside.chunk_by(|left, right| left.value == right.value) {
                    distribution.record(run[0].value, run.len() as u64);
                }
            }
            distribution.stats()
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn extremes_are_exact_and_percentiles_within_one_percent(
            milliwatts in prop::collection::vec(0..2_000_000u32, 1..900),
        ) {
            let span = Duration::from_secs(60);
            let tick = Duration::from_millis(100);
            let values: Vec<_> = milliwatts.iter().map(|&value| f64::from(value) / 1e3).collect();
            let mut window = Window::new(Resolution::WATTS);
            for (position, &value) in (0..).zip(&values) {
                window.push(tick * position, value, span);
            }
            let now = tick * (values.len() as u32 - 1) + tick / 2;
            let stats = window.span(now, span).stats().unwrap();

            let mut inside = values[values.len().saturating_sub(600)..].to_vec();
            inside.sort_by(f64::total_cmp);
            let rank = |percent: usize| inside[(inside.len() * percent).div_ceil(100) - 1];
            prop_assert_eq!((stats.min, stats.max), (inside[0], rank(100)));
            prop_assert!((stats.mean - inside.iter().sum::<f64>() / inside.len() as f64).abs() < 1e-6);
            prop_assert!((stats.p50 - rank(50)).abs() <= rank(50) / 100.0);
            prop_assert!((stats.p95 - rank(95)).abs() <= rank(95) / 100.0);
        }
    }
}
