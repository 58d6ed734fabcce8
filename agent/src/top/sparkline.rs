//! Draws a series of samples as one line of bars.

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Samples come at whole steps, but rounding to milliseconds can make them this much earlier.
const ROUNDING_SECONDS: f64 = 0.002;

#[derive(Clone, Copy)]
pub(super) struct TimeAxis {
    /// The time of the last column, in seconds since the agent started.
    pub(super) now: f64,
    pub(super) seconds_per_column: f64,
    pub(super) columns: usize,
}

impl TimeAxis {
    fn column_of(self, at: f64) -> Option<usize> {
        let step_of = |at: f64| ((at + ROUNDING_SECONDS) / self.seconds_per_column).floor() as i64;
        let steps_ago = usize::try_from(step_of(self.now) - step_of(at)).ok()?;
        self.columns.checked_sub(steps_ago + 1)
    }
}

/// Each column shows the greatest of its samples, so no zoom hides a spike. A column with no samples
/// is blank. Each point is a time and a value.
pub(super) fn sparkline(points: &[(f64, f64)], axis: TimeAxis, full_scale: f64) -> String {
    let mut levels = vec![None; axis.columns];
    for &(at, value) in points {
        let Some(column) = axis.column_of(at) else { continue };
        let level = (value / full_scale * 7.0).ceil().clamp(0.0, 7.0) as usize;
        levels[column] = levels[column].max(Some(level));
    }
    levels.into_iter().map(|level| level.map_or(' ', |level| BARS[level])).collect()
}

#[test]
fn a_spike_shows_at_every_zoom_and_a_gap_is_blank() {
    let sample = |tick: u32| {
        let at = f64::from(tick) / 10.0 - f64::from(tick % 2) / 1e3;
        (at, if tick == 2 { 1.0 } else { 0.0 })
    };
    let points = [0, 1, 2, 3, 6, 7].map(sample);
    let draw = |seconds_per_column| {
        sparkline(&points, TimeAxis { now: 0.74, seconds_per_column, columns: 8 }, 1.0)
    };
    assert_eq!([0.1, 0.2, 0.4].map(draw), ["▁▁█▁  ▁▁", "    ▁█ ▁", "      █▁"]);
}
