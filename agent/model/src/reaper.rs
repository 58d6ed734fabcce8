//! What the reaper asks of the scheduler, what comes back, and what is recorded.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::allocation::JobDetails;
use crate::job::JobId;

pub const LIMIT_COMMENT: &str = "gpuwarden:idle-after=";
pub const LIMIT_ANNOTATION: &str = "gpuwarden/idle-after";

#[derive(Clone, Debug)]
pub struct ReaperRequest {
    pub job: JobId,
    /// As last read. A job that no longer has these is not ended.
    pub details: Arc<JobDetails>,
    pub task: ReaperTask,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ReaperTask {
    Review,
    Warn(String),
    /// Nothing comes back of this one.
    Withdraw(String),
    /// If it has been running and idle for that long even then.
    End {
        reason: String,
        idle_for: Duration,
    },
}

#[derive(Clone, Debug)]
pub enum ReaperReply {
    Reviewed(Box<JobReview>),
    Done,
    /// Nothing was done, for this reason.
    Blocked(String),
    /// It may have been done all the same.
    Failed(String),
}

/// The job as the scheduler has it now.
#[derive(Clone, Debug, Default)]
pub struct JobReview {
    pub details: JobDetails,
    /// Since it started or was resumed. `None` unless it is running.
    pub running_for: Option<Duration>,
    pub time_left: Option<Duration>,
    pub other_nodes: Option<OtherNodes>,
    pub obstacle: Option<ReaperObstacle>,
    /// With which its owner sets its limit, up to the duration itself.
    pub extend_command: String,
}

/// Of a job's other nodes: the shortest stretch without activity, and the oldest sample that tells so.
#[derive(Clone, Copy, Debug)]
pub struct OtherNodes {
    pub idle_for: Duration,
    pub age: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ReaperObstacle {
    /// Another of its nodes sees to it.
    NotFirst,
    /// It is only flagged, for this reason.
    Spared(String),
    /// Too little is known just now.
    Unknown(String),
}

/// Of an action on a job. It is stored and printed as it is here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEvidence {
    pub scheduler: String,
    pub job_id: String,
    pub job_name: Option<String>,
    pub user: Option<String>,
    pub team: String,
    /// On all its nodes, if they are like this one.
    pub gpus: f64,
    pub inactive_seconds: f64,
    pub limit_seconds: f64,
    /// As its owner wrote it.
    pub requested_limit: Option<String>,
    pub recovered_gpu_hours: Option<f64>,
}
