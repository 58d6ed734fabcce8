//! Advice for a job's owner.

use serde::{Deserialize, Serialize};

/// The kind of finding for a job that seems to have run out of GPU memory.
pub const LIKELY_OOM: &str = "likely_oom";

/// It is stored and served as it is here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: String,
    pub evidence: String,
    pub fix: String,
    /// At stake so far, on this node.
    pub gpu_hours: f64,
    /// The MIG profile that an oversized job would fit in.
    #[serde(default)]
    pub profile: Option<String>,
}
