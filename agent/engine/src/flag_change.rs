//! The moments at which idleness or an anomaly is raised or cleared.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_model::job::JobId;
use gpuwarden_sampler::GpuInfo;

use crate::health::Severity;

#[derive(Clone, Debug, PartialEq)]
pub enum FlagSubject {
    /// A board, and the id of its MIG instance if the flag is about one.
    Gpu(Arc<GpuInfo>, Option<u32>),
    Job(JobId),
    /// The node, or a device that is not a known GPU, in words.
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
