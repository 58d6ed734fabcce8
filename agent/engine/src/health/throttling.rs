//! For how long a board has lately been slowed for one reason.

use gpuwarden_sampler::ThrottleReason;
use humantime::format_duration;

use super::board_rule::BoardStep;
use super::trend::Trend;
use super::verdict::{Severity, Verdict};

#[derive(Default)]
pub(super) struct ThrottledTime(Trend);

impl ThrottledTime {
    /// Call it at each step. Returns the seconds within `sampling.window`.
    pub(super) fn update(&mut self, step: &BoardStep, reason: ThrottleReason) -> Option<f64> {
        let total = step.board.throttle_seconds.iter().find(|(known, _)| *known == reason);
        let total_seconds = total.map(|&(_, seconds)| seconds);
        self.0.observe(step.now, total_seconds, step.config.sampling.window);
        self.0.gain()
    }
}

/// A warning if the seconds are more than `health.throttled_share` of the window.
pub(super) fn judge_throttled_time(step: &BoardStep, seconds: f64, cause: &str) -> Verdict {
    let window = step.config.sampling.window;
    let limit = window.as_secs_f64() * step.config.health.throttled_share;
    Verdict::when(seconds > limit, Severity::Warning, || {
        format!("slowed {cause} for {seconds:.1}s within {}", format_duration(window))
    })
}
