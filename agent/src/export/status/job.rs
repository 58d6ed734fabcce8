//! Jobs and processes in the status.

use std::collections::BTreeMap;

use gpuwarden_engine::JobSnapshot;
use gpuwarden_model::finding::Finding;
use gpuwarden_model::job::OwnedProcess;
use serde::{Deserialize, Serialize};

use super::IdleStatus;

#[derive(Serialize, Deserialize)]
pub(crate) struct ProcessStatus {
    pub(crate) pid: u32,
    pub(crate) is_daemon: bool,
    pub(crate) utilization_ratio: Option<f64>,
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
pub(crate) struct JobStatus {
    pub(crate) scheduler: String,
    pub(crate) job_id: String,
    pub(crate) user: Option<String>,
    pub(crate) team: String,
    pub(crate) name: Option<String>,
    pub(crate) account: Option<String>,
    pub(crate) partition: Option<String>,
    pub(crate) qos: Option<String>,
    pub(crate) comment: Option<String>,
    pub(crate) nodes: Option<u32>,
    pub(crate) array_task: Option<u32>,
    pub(crate) interactive: Option<bool>,
    pub(crate) pod_namespace: Option<String>,
    pub(crate) pod_name: Option<String>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) workload: Option<String>,
    pub(crate) workload_kind: Option<String>,
    /// Those that it holds or uses, and those of them that the scheduler gave it.
    pub(crate) gpus: Vec<u32>,
    pub(crate) allocated_gpus: Vec<u32>,
    pub(crate) held_seconds: f64,
    pub(crate) idle_seconds: f64,
    pub(crate) memory_used_bytes: Option<u64>,
    #[serde(default)]
    pub(crate) findings: Vec<Finding>,
    pub(crate) phase: Option<String>,
    /// In Unix seconds.
    pub(crate) reap_deadline: Option<f64>,
    #[serde(flatten)]
    pub(crate) idleness: IdleStatus,
}

impl ProcessStatus {
    pub(super) fn of(process: &OwnedProcess) -> Self {
        let owner = (*process.owner).clone();
        Self {
            pid: process.pid,
            is_daemon: owner.is_daemon,
            utilization_ratio: process.utilization,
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

impl JobStatus {
    pub(super) fn of(job: &JobSnapshot) -> Self {
        let indexes = |only_allocated: bool| {
            let gpus = job.gpus.iter().filter(|gpu| gpu.allocated || !only_allocated);
            let mut indexes: Vec<_> = gpus.map(|gpu| gpu.info.index).collect();
            indexes.dedup();
            indexes
        };
        let (bill, details) = (&job.totals, (*job.details).clone());
        Self {
            scheduler: bill.job.scheduler.as_str().into(),
            job_id: bill.job.id.to_string(),
            user: bill.user.clone(),
            team: bill.team.to_string(),
            name: details.name,
            account: details.account,
            partition: details.partition,
            qos: details.qos,
            comment: details.comment,
            nodes: details.nodes,
            array_task: details.array_task,
            interactive: details.interactive,
            pod_namespace: details.namespace,
            pod_name: details.pod_name,
            annotations: details.annotations,
            workload: details.workload,
            workload_kind: details.workload_kind,
            gpus: indexes(false),
            allocated_gpus: indexes(true),
            held_seconds: bill.usage.held(),
            idle_seconds: bill.usage.idle,
            memory_used_bytes: job.memory_bytes(),
            findings: job.findings.to_vec(),
            phase: job.phase.clone(),
            reap_deadline: job.reap_deadline,
            idleness: IdleStatus::of(job.idleness),
        }
    }
}
