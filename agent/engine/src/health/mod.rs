//! The rules of health, and the anomalies that they have raised.

mod board;
mod ecc_rate;
mod error_count;
mod nvlink;
mod pcie;
mod raised;
mod timers;
mod trend;
mod uncorrected;
mod xid;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::board::{Rules, Surroundings};
#[cfg(test)]
pub(super) use self::ecc_rate::EccRate;
pub(super) use self::nvlink::usual_links_up;
pub(super) use self::raised::Anomalies;
pub use self::raised::Raised;
pub(super) use self::timers::{Timer, Timers};
pub use self::xid::judge_xid;
use gpuwarden_config::{HealthSettings, SeverityLevel};
use gpuwarden_model::rule::Rule;

/// The values are those of `gpu_health`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Warning = 1,
    Critical = 2,
}

impl Severity {
    pub(super) fn critical_if(is_critical: bool) -> Self {
        if is_critical { Self::Critical } else { Self::Warning }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// What an anomaly is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Component {
    /// By UUID.
    Gpu(String),
    /// A GPU that has never told its UUID, by index or by PCI address.
    Index(u32),
    Unlisted(String),
    Switch(String),
    /// The node, for a fault that belongs to no known GPU. It holds the PCI address of the device
    /// concerned, or nothing.
    Node(String),
}

impl Component {
    pub(super) fn whole_node() -> Self {
        Self::Node(String::new())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Anomaly {
    pub rule: Rule,
    pub severity: Severity,
    /// What was seen when it was raised.
    pub evidence: String,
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
fn overridden(rule: Rule, severity: Option<Severity>, rules: &HealthSettings) -> Option<Severity> {
    let set = [rule, rule.kind().into()]
        .into_iter()
        .find_map(|own| Some((own, rules.severity.get(&own)?)));
    match set {
        Some((_, SeverityLevel::Off)) => None,
        Some((own, SeverityLevel::Warning)) => {
            (severity.is_some() || !own.is_graded()).then_some(Severity::Warning)
        }
        Some((own, SeverityLevel::Critical)) if !own.is_graded() => Some(Severity::Critical),
        _ => severity,
    }
}

/// How grave NVML's code of a recovery action is, and its words. `None` if it asks for nothing.
pub fn recovery_action(code: u32) -> Option<(Severity, String)> {
    let (severity, what) = match code {
        0 => return None,
        1 => (Severity::Critical, "a reset of the GPU"),
        2 | 7 => (Severity::Critical, "a reboot"),
        3 => (Severity::Warning, "a drain of peer traffic"),
        4 => (Severity::Critical, "a drain and a reset"),
        5 => (Severity::Warning, "a recovery of the IMEX domain"),
        6 => (Severity::Critical, "a reset of the bus"),
        _ => (Severity::Warning, "an action that is new to us"),
    };
    Some((severity, format!("the driver asks for {what} (code {code})")))
}
