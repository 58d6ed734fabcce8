//! The anomaly that one report of an Xid raises.

use gpuwarden_config::HealthSettings;
use gpuwarden_sampler::{ClassifiedXid, XidImpact};

use super::anomaly::Anomaly;
use super::recovery::judge_recovery_request;
use super::rule::Rule;
use super::rules::AnomalyKind;
use super::verdict::Severity;

/// The anomaly, at the severity that the settings give it. `None` if the Xid raises nothing.
pub fn judge_xid(xid: &ClassifiedXid, settings: &HealthSettings) -> Option<Anomaly> {
    let code = xid.report.code;
    if let Some((severity, request)) = xid.recovery_request.and_then(judge_recovery_request) {
        let rule = Rule::from(AnomalyKind::RecoveryAction);
        let severity = rule.configured_severity(Some(severity), settings)?;
        return Some(Anomaly::new(rule, severity, format!("Xid {code}: {request}")));
    }

    let (rule, mut evidence) = if xid.report.is_of_switch() {
        (Rule::Sxid(code), format!("SXid {code}"))
    } else {
        (Rule::Xid(code), format!("Xid {code}, {}", xid.description.meaning))
    };
    let fatal = xid.report.fatal;
    let severity = match xid.description.impact {
        XidImpact::Nothing => None,
        XidImpact::CriticalIfFatal if fatal == Some(true) => {
            evidence += ", which the log calls fatal";
            Some(Severity::Critical)
        }
        XidImpact::Warning | XidImpact::CriticalIfFatal => Some(Severity::Warning),
        XidImpact::CriticalUnlessHarmless if fatal == Some(false) => None,
        XidImpact::Critical | XidImpact::CriticalUnlessHarmless => Some(Severity::Critical),
    };
    let severity = rule.configured_severity(severity, settings)?;
    Some(Anomaly { rule, severity, evidence, xid_description: Some(xid.description) })
}
