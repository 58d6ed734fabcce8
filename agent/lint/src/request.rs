//! What a script or a manifest asks for, in the terms that the rules judge.

use gpuwarden_config::OwnersSettings;
use gpuwarden_model::history::RunQuery;

/// What is known of the cluster and the submitter.
pub struct LintContext<'a> {
    pub owners: &'a OwnersSettings,
    pub gpus_per_node: Option<u32>,
    pub user: String,
    /// Looks up a variable of the submitter's environment.
    pub variable: fn(&str) -> Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum LintError {
    #[error("it is not plain text: save it as UTF-8")]
    NotText,
    #[error("line {line} has a quote that is not closed")]
    UnclosedQuote { line: usize },
    #[error("it is not an sbatch script, and cannot be read as YAML: {reason}")]
    InvalidYaml { reason: String },
    #[error("it is neither an sbatch script nor a Kubernetes manifest")]
    UnknownFormat,
}

/// One allocation of Slurm, or one pod's spec. What concerns a script as a whole is a request too.
#[derive(Default)]
pub struct JobRequest {
    /// A line's number, or an object's kind and name.
    pub(crate) place: String,
    pub(crate) platform: Platform,
    /// The types of GPU or the resources that it asks for.
    pub(crate) gpu_types: Vec<String>,
    /// The first `#SBATCH` line that sbatch does not read.
    pub(crate) ignored_line: Option<usize>,
    /// Where it takes GPUs through `NVIDIA_VISIBLE_DEVICES` without asking for any.
    pub(crate) unrequested_gpus: Vec<UnrequestedGpus>,
    pub(crate) exclusive: Option<ExclusiveNodes>,
    /// The place that makes it an interactive session with GPUs.
    pub(crate) session_place: Option<String>,
    pub(crate) has_time_limit: bool,
    /// The team that its GPU time would be charged to, if it asks for GPUs.
    pub(crate) team: Option<String>,
    /// How to find its earlier runs.
    pub run_query: Option<RunQuery>,
}

#[derive(Default)]
pub(crate) enum Platform {
    #[default]
    Slurm,
    Kubernetes {
        /// The name of the label that gives a pod's team.
        team_label: String,
        /// Whether it is of a kind whose pods may not have a deadline.
        is_service: bool,
    },
}

pub(crate) enum UnrequestedGpus {
    ScriptLine(usize),
    Container(String),
}

/// A request for whole nodes.
pub(crate) struct ExclusiveNodes {
    pub(crate) line: usize,
    /// The mean for each node. It is NaN if a variable holds the number.
    pub(crate) requested_gpus: f64,
    pub(crate) installed_gpus: Option<u32>,
}
