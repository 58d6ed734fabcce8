//! Jobs and processes in the status.

use serde::{Deserialize, Serialize};

use super::IdleStatus;
use crate::engine::JobSnapshot;
use crate::owners::OwnedProcess;

#[derive(Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) memory_used_bytes: Option<u64>,
    pub(crate) scheduler: String,
    pub(crate) job_id: String,
    pub(crate) user: Option<String>,
    pub(crate) step: Option<String>,
    pub(crate) pod_uid: Option<String>,
    pub(crate) container_id: Option<String>,
    pub(crate) cgroup: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) scheduler: String,
    pub(crate) job_id: String,
    pub(crate) user: Option<String>,
    pub(crate) gpus: Vec<u32>,
    pub(crate) memory_used_bytes: Option<u64>,
    #[serde(flatten)]
    pub(crate) idleness: IdleStatus,
}

impl Process {
    pub(super) fn of(process: &OwnedProcess) -> Self {
        let owner = (*process.owner).clone();
        Self {
            pid: process.pid,
            memory_used_bytes: process.memory_bytes,
            scheduler: owner.job.scheduler.as_str().into(),
            job_id: owner.job.id.to_string(),
            user: owner.user,
            step: owner.step,
            pod_uid: owner.pod_uid,
            container_id: owner.container_id,
            cgroup: owner.cgroup,
        }
    }
}

impl Job {
    pub(super) fn of(job: &JobSnapshot) -> Self {
        let mut gpus: Vec<_> = job.gpus.iter().map(|gpu| gpu.info.index).collect();
        gpus.dedup();
        Self {
            scheduler: job.id.scheduler.as_str().into(),
            job_id: job.id.id.to_string(),
            user: job.gpus.iter().find_map(|gpu| gpu.user.clone()),
            gpus,
            memory_used_bytes: job
                .gpus
                .iter()
                .try_fold(0_u64, |sum, gpu| sum.checked_add(gpu.memory_bytes?)),
            idleness: IdleStatus::of(job.idleness),
        }
    }
}
