//! Flags, and the moments at which they are raised and cleared.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_model::job::JobId;
use gpuwarden_sampler::GpuInfo;

use super::Severity;

#[derive(Clone, Debug, PartialEq)]
pub enum FlagSubject {
    /// With the id of a MIG instance.
    Gpu(Arc<GpuInfo>, Option<u32>),
    Job(JobId),
    /// One that only the kernel log tells of, in words.
    Device(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FlagChange {
    pub at: Duration,
    pub subject: FlagSubject,
    /// `idle`, or an anomaly's kind.
    pub kind: &'static str,
    /// Idleness has none.
    pub severity: Option<Severity>,
    pub raised: bool,
    pub evidence: String,
}
