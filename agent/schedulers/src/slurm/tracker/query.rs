//! What the tracker asks the controller, and what comes back.

use gpuwarden_model::allocation::Problem;

use crate::slurm::grant::Grant;
use crate::slurm::job::JobRecord;
use crate::slurm::settings::SlurmSettings;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::slurm) enum ControllerQuery {
    /// Does every job have a cgroup?
    Settings,
    /// Which of the node's GPUs have been given out?
    GpusInUse,
    JobsOnNode,
    Job(JobLookup),
    StillRunning(String),
}

/// Whose is this job, and which GPUs does it have?
#[derive(Clone, Debug, PartialEq)]
pub(in crate::slurm) struct JobLookup {
    /// A job id or a SLUID.
    pub(in crate::slurm) name: String,
    /// The GPUs that other jobs certainly have.
    pub(in crate::slurm) of_others: Vec<usize>,
    /// Whether it has waited for its turn to fetch the node table.
    pub(in crate::slurm) has_waited: bool,
}

pub(in crate::slurm) enum ControllerReply {
    Settings(SlurmSettings),
    /// `None` if the controller does not say which they are.
    GpusInUse(Option<Grant>),
    JobsOnNode(Vec<JobRecord>),
    Job {
        name: String,
        /// `None` if the controller knows no such job.
        record: Option<Box<JobRecord>>,
        grant: GrantReply,
    },
}

pub(in crate::slurm) enum GrantReply {
    NotAsked,
    Known(Grant),
    /// Only the node table tells, and the job has so many nodes that they must take turns.
    MustWait,
    Unknown(Problem),
}
