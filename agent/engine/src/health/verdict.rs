//! What a rule concludes, and how severe that is.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// The values are those of `gpu_health`. A critical anomaly opens an incident and cordons the node.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    Warning = 1,
    Critical = 2,
}

impl Severity {
    pub(crate) fn critical_if(is_critical: bool) -> Self {
        if is_critical { Self::Critical } else { Self::Warning }
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// What a rule concludes at one moment, with its evidence. A rule that cannot tell gives none.
pub(crate) enum Verdict {
    /// The fault is there now. It is a state, which is judged again and again.
    Holds(Severity, String),
    /// The fault is there, and has grown since the operator accepted it. That ends the acceptance.
    Worsened(Severity, String),
    /// The fault is not there.
    Absent,
    /// The fault has happened once. As a warning, it stays for that long.
    Happened(Severity, String, Duration),
}

impl Verdict {
    /// `Holds` if the condition is true, and otherwise `Absent`.
    pub(crate) fn when(holds: bool, severity: Severity, evidence: impl FnOnce() -> String) -> Self {
        if holds { Self::Holds(severity, evidence()) } else { Self::Absent }
    }
}
