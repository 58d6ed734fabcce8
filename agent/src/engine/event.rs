//! Flags, and the moments at which they are raised and cleared.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::GpuInfo;

use crate::owners::JobId;

/// The values are those of `gpu_health`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Anomaly {
    pub(crate) kind: &'static str,
    pub(crate) severity: Severity,
    /// What was seen when it was raised.
    pub(crate) evidence: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Subject {
    /// With the id of a MIG instance.
    Gpu(Arc<GpuInfo>, Option<u32>),
    Job(JobId),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Event {
    pub(crate) at: Duration,
    pub(crate) subject: Subject,
    /// `idle`, or an anomaly's kind.
    pub(crate) kind: &'static str,
    /// Idleness has none.
    pub(crate) severity: Option<Severity>,
    pub(crate) raised: bool,
    pub(crate) evidence: String,
}

/// A flag that has changed, before it is known whose it is.
pub(super) struct Change {
    pub(super) kind: &'static str,
    pub(super) severity: Option<Severity>,
    pub(super) raised: bool,
    pub(super) evidence: String,
}

impl Change {
    pub(super) fn of(anomaly: Anomaly, raised: bool) -> Self {
        let Anomaly { kind, severity, evidence } = anomaly;
        Self { kind, severity: Some(severity), raised, evidence }
    }

    pub(super) fn about(self, subject: Subject, at: Duration) -> Event {
        let Self { kind, severity, raised, evidence } = self;
        Event { at, subject, kind, severity, raised, evidence }
    }
}
