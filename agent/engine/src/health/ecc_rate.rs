//! The `ecc_rate` anomaly: corrected errors that keep coming.

use std::collections::VecDeque;
use std::time::Duration;

use gpuwarden_config::HealthSettings;
use humantime::format_duration;

use super::{Severity, Verdict};

/// The rules tell a burst from a storm by counting readings, which the agent takes every 500 ms.
/// A denser trace is thinned to that, or one short burst would span many readings.
const MIN_SPACING: Duration = Duration::from_millis(450);

/// A window with fewer readings than this is judged by the rate of the last three.
const SPARSE: usize = 5;

/// What the counter gained between two readings.
struct Rise {
    end: Duration,
    span: Duration,
    errors: f64,
}

#[derive(Default)]
pub struct EccRate {
    pub baseline: Option<(Duration, f64)>,
    /// Those in the window, and always the last three.
    rises: VecDeque<Rise>,
    warned: bool,
}

impl EccRate {
    /// `count` is the volatile counter of corrected errors.
    pub(crate) fn observe(
        &mut self,
        at: Duration,
        count: f64,
        rules: &HealthSettings,
    ) -> Option<Verdict> {
        match self.baseline {
            Some((then, before)) if count >= before => {
                let span = at.saturating_sub(then);
                if span < MIN_SPACING {
                    return None;
                }
                self.rises.push_back(Rise { end: at, span, errors: count - before });
            }
            // Earlier rises go with a fall, or a counter that flaps would pass for a storm.
            _ => self.rises.clear(),
        }
        self.baseline = Some((at, count));
        while self.rises.len() > 3 && self.rises[0].end + rules.ecc_window <= at {
            self.rises.pop_front();
        }
        Some(self.judge(at, rules))
    }

    /// Lets a warning clear although the counter can no longer be read.
    pub(super) fn age(&mut self, now: Duration, rules: &HealthSettings) -> Option<Verdict> {
        let is_stale = self.baseline.is_none_or(|(read_at, _)| read_at + rules.ecc_window <= now);
        (self.warned).then(|| {
            if is_stale {
                self.rises.clear();
            }
            self.judge(now, rules)
        })
    }

    pub(super) fn forget_rises(&mut self) {
        self.rises.clear();
    }

    fn judge(&mut self, now: Duration, rules: &HealthSettings) -> Verdict {
        let (mut readings, mut errors, mut largest) = (0, 0.0, [0.0_f64; 2]);
        for rise in self.rises.iter().filter(|rise| rise.end + rules.ecc_window > now) {
            // Of a rise over more than a window, only the window's share counts.
            let share = rise.errors * rules.ecc_window.div_duration_f64(rise.span).min(1.0);
            (readings, errors) = (readings + 1, errors + share);
            largest = [largest[0].max(share), largest[1].max(largest[0].min(share))];
        }
        let sustained = errors - largest[0] - largest[1];
        let (warning, critical) =
            (rules.ecc_corrected_warning as f64, rules.ecc_corrected_critical as f64);
        let seen =
            || format!("{errors:.0} corrected errors within {}", format_duration(rules.ecc_window));

        let (severity, evidence) = if sustained >= critical {
            let rest =
                format!("{sustained:.0} without the two largest rises; the limit is {critical}");
            (Severity::Critical, format!("{}, and {rest}", seen()))
        } else if readings < SPARSE && self.last_three_exceed(critical, rules.ecc_window) {
            (
                Severity::Critical,
                format!("{}, and three readings in a row above the rate of {critical}", seen()),
            )
        } else if errors >= if self.warned { warning / 2.0 } else { warning } {
            (Severity::Warning, format!("{}; the limit is {warning}", seen()))
        } else {
            self.warned = false;
            return Verdict::Absent;
        };
        self.warned = true;
        Verdict::Holds(severity, evidence)
    }

    /// A storm slows the driver, and may leave few readings. But a window is also nearly empty
    /// just after a start or a stall, when a handful of errors in half a second is a high rate. So
    /// the three must cover half a window, and each counts as at least a fifth of one.
    fn last_three_exceed(&self, limit: f64, window: Duration) -> bool {
        let last_three = || self.rises.iter().rev().take(3);
        let exceeds = |rise: &Rise| {
            rise.errors > limit * rise.span.max(window / SPARSE as u32).div_duration_f64(window)
        };
        last_three().filter(|rise| exceeds(rise)).count() == 3
            && last_three().map(|rise| rise.span).sum::<Duration>() >= window / 2
    }
}
