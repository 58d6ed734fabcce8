//! The rules of health, and the anomalies that they have raised.

mod board;
mod ecc_rate;
mod raised;
mod rule;
mod trend;
mod uncorrected;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::board::Rules;
#[cfg(test)]
pub(super) use self::ecc_rate::EccRate;
pub(super) use self::raised::Anomalies;
pub(crate) use self::raised::Raised;
pub(crate) use self::rule::{Kind, Rule};
use crate::config::{Health, Level};
use crate::xid::{self, Class, Origin, Report};

/// The values are those of `gpu_health`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    Warning = 1,
    Critical = 2,
}

impl Severity {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// What an anomaly is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Part {
    /// By UUID.
    Gpu(String),
    /// A GPU that has never told its UUID, by index or by PCI address.
    Index(u32),
    Unlisted(String),
    Switch(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Anomaly {
    pub(crate) rule: Rule,
    pub(crate) severity: Severity,
    /// What was seen when it was raised.
    pub(crate) evidence: String,
}

/// What a rule makes of one moment. A rule that cannot tell says nothing.
pub(super) enum Verdict {
    /// A state of the GPU, which is judged again and again.
    Holds(Severity, String),
    Absent,
    /// Something that has happened. As a warning, it stays for that long.
    Happened(Severity, String, Duration),
}

impl Verdict {
    pub(super) fn of(severity: Severity, holds: bool, evidence: impl FnOnce() -> String) -> Self {
        if holds { Self::Holds(severity, evidence()) } else { Self::Absent }
    }
}

/// `None` if the operator has turned the rule off.
fn overridden(rule: Rule, severity: Option<Severity>, rules: &Health) -> Option<Severity> {
    let set = [rule, rule.kind().into()]
        .into_iter()
        .find_map(|own| Some((own, rules.severity.get(&own)?)));
    match set {
        Some((_, Level::Off)) => None,
        Some((own, Level::Warning)) => {
            (severity.is_some() || !own.is_graded()).then_some(Severity::Warning)
        }
        Some((own, Level::Critical)) if !own.is_graded() => Some(Severity::Critical),
        _ => severity,
    }
}

pub(super) fn judge_xid(report: &Report, rules: &Health) -> Option<(Rule, Verdict)> {
    let (code, is_fatal) = (report.code, report.fatal == Some(true));
    let (class, meaning) = xid::describe(code);
    let (rule, severity, evidence) = match report.origin {
        Origin::SwitchLog(_) => (
            Rule::Sxid(code),
            Some(if is_fatal { Severity::Critical } else { Severity::Warning }),
            format!("SXid {code}"),
        ),
        _ => {
            let severity = match code {
                46 | 48 | 62 | 64 | 74 | 79 | 95 | 110 | 119 | 120 | 136 | 140 | 143 | 156
                | 158 => Some(Severity::Critical),
                144..=150 if is_fatal => Some(Severity::Critical),
                _ => (class == Class::Hardware).then_some(Severity::Warning),
            };
            (Rule::Xid(code), severity, format!("Xid {code}, {meaning}"))
        }
    };
    let evidence = if is_fatal { evidence + ", which the log calls fatal" } else { evidence };
    Some((
        rule,
        Verdict::Happened(overridden(rule, severity, rules)?, evidence, rules.xid_warning_for),
    ))
}
