//! The `ecc_uncorrected` anomaly. The first error in a day that the GPU contains is only a warning.

use std::time::Duration;

use gpuwarden_config::HealthSettings;

use super::{Severity, Verdict};

pub(super) const CONTAINED_XID: u32 = 94;

/// How far apart an error and the Xid that tells of its containment may be.
const TOGETHER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Uncorrected {
    /// When the counter was last read, and what it said.
    pub baseline: Option<(Duration, f64)>,
    /// Until then, another contained error is critical.
    pub on_notice_until: Duration,
    rise: Option<Rise>,
    xid_at: Option<Duration>,
    /// The Xid of the error that was excused. One fault can raise the count more than once.
    excused_at: Option<Duration>,
}

/// Errors that wait for their Xid. They came between two readings.
struct Rise {
    from: Duration,
    to: Duration,
    errors: f64,
}

impl Uncorrected {
    pub(super) fn observe(&mut self, at: Duration, count: f64) {
        if let Some((from, before)) = self.baseline.replace((at, count))
            && count > before
        {
            self.rise.get_or_insert(Rise { from, to: at, errors: 0.0 }).errors += count - before;
        }
    }

    /// Without the errors that have yet to be judged, so that a restart finds them again.
    pub fn judged_count(&self) -> Option<f64> {
        Some(self.baseline?.1 - self.rise.as_ref().map_or(0.0, |rise| rise.errors))
    }

    pub(super) fn contained(&mut self, at: Duration) {
        self.xid_at = Some(at);
    }

    pub(super) fn judge(&mut self, now: Duration, rules: &HealthSettings) -> Option<Verdict> {
        let Rise { from, to, errors } = *self.rise.as_ref()?;
        let xid_at = self.xid_at.filter(|&at| at + TOGETHER >= from && at <= to + TOGETHER);
        let seen =
            format!("{errors} new uncorrected error{}", if errors == 1.0 { "" } else { "s" });
        let (severity, evidence) = match xid_at {
            None if now <= to + TOGETHER => return None,
            None => (Severity::Critical, seen),
            Some(at) if self.excused_at.is_some_and(|first| at <= first + TOGETHER) => {
                (Severity::Warning, seen + ", contained")
            }
            Some(_) if now < self.on_notice_until => {
                let within = humantime::format_duration(rules.contained_once_in);
                (
                    Severity::Critical,
                    format!("{seen}, contained, but not the first within {within}"),
                )
            }
            Some(at) => {
                (self.excused_at, self.on_notice_until) = (Some(at), now + rules.contained_once_in);
                (Severity::Warning, seen + ", contained")
            }
        };
        self.rise = None;
        Some(Verdict::Happened(severity, evidence, rules.xid_warning_for))
    }

    pub(super) fn forget_rise(&mut self) {
        self.rise = None;
    }
}
