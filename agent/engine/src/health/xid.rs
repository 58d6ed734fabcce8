//! The anomaly that one report of an Xid raises.

use gpuwarden_config::HealthSettings;
use gpuwarden_model::rule::{AnomalyKind, Rule};
use gpuwarden_model::xid::{self, Impact, XidOrigin, XidReport};

use super::{Severity, overridden, recovery_action};
use crate::Anomaly;

/// With the severity that the settings give it.
pub fn judge_xid(report: &XidReport, rules: &HealthSettings) -> Option<Anomaly> {
    let code = report.code;
    let by_the_logs_word = |evidence: String| match report.fatal {
        Some(true) => (Some(Severity::Critical), evidence + ", which the log calls fatal"),
        Some(false) | None => (Some(Severity::Warning), evidence),
    };
    if let XidOrigin::SwitchLog(_) = report.origin {
        let (severity, evidence) = by_the_logs_word(format!("SXid {code}"));
        return anomaly(Rule::Sxid(code), severity, evidence, rules);
    }
    if let Some((severity, request)) = report.recovery_action().and_then(recovery_action) {
        let evidence = format!("Xid {code}: {request}");
        return anomaly(AnomalyKind::RecoveryAction.into(), Some(severity), evidence, rules);
    }

    let description = xid::describe(code);
    let evidence = format!("Xid {code}, {}", description.meaning);
    let (severity, evidence) = match description.impact {
        Impact::Nothing => (None, evidence),
        Impact::Warning => (Some(Severity::Warning), evidence),
        Impact::CriticalIfFatal => by_the_logs_word(evidence),
        Impact::CriticalUnlessHarmless if report.fatal == Some(false) => (None, evidence),
        Impact::Critical | Impact::CriticalUnlessHarmless => (Some(Severity::Critical), evidence),
    };
    anomaly(Rule::Xid(code), severity, evidence, rules)
}

fn anomaly(
    rule: Rule,
    severity: Option<Severity>,
    evidence: String,
    rules: &HealthSettings,
) -> Option<Anomaly> {
    Some(Anomaly { rule, severity: overridden(rule, severity, rules)?, evidence })
}
