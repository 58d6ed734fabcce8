//! Flags, and the moments at which they are raised and cleared.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::GpuInfo;

use super::Severity;
use crate::owners::JobId;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Subject {
    /// With the id of a MIG instance.
    Gpu(Arc<GpuInfo>, Option<u32>),
    Job(JobId),
    /// One that only the kernel log tells of, in words.
    Device(String),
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
