//! The JSON of `/api/v1/status`. Its fields are a promise, so they are kept apart from the
//! engine's own types. What is unknown is `null`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Page;
use crate::engine::{Driver, GpuSnapshot, Idleness, JobSnapshot, Stats};
use crate::owners::OwnedProcess;

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) node: String,
    pub(crate) version: String,
    pub(crate) source: String,
    pub(crate) uptime_seconds: f64,
    pub(crate) driver: DriverStatus,
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) jobs: Vec<Job>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DriverStatus {
    pub(crate) up: bool,
    pub(crate) version: Option<String>,
    pub(crate) error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Gpu {
    pub(crate) gpu: u32,
    pub(crate) uuid: String,
    pub(crate) model: Option<String>,
    pub(crate) pci_bus_id: Option<String>,
    pub(crate) minor: Option<u32>,
    pub(crate) serial: Option<String>,
    pub(crate) up: bool,
    pub(crate) sample_age_seconds: Option<f64>,
    pub(crate) readings: BTreeMap<String, f64>,
    /// The readings that failed, and why.
    pub(crate) unavailable: BTreeMap<String, String>,
    pub(crate) windows: Windows,
    #[serde(flatten)]
    pub(crate) idleness: IdleStatus,
    pub(crate) health: Option<String>,
    pub(crate) anomalies: Vec<Anomaly>,
    pub(crate) processes: Option<Vec<Process>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Windows {
    pub(crate) utilization_ratio: Option<Stats>,
    pub(crate) power_watts: Option<Stats>,
    pub(crate) memory_used_bytes: Option<Stats>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct IdleStatus {
    pub(crate) idle: Option<bool>,
    pub(crate) inactive_seconds: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Anomaly {
    pub(crate) kind: String,
    pub(crate) severity: String,
    pub(crate) evidence: String,
}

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

impl Status {
    pub(super) fn of(page: &Page) -> Self {
        let snapshot = &page.snapshot;
        let (up, version, error) = match &snapshot.driver {
            Driver::Starting => (false, None, Some("the driver has not answered yet".into())),
            Driver::Up { version, .. } => (true, version.clone(), None),
            Driver::Down { reason } => (false, None, Some(reason.clone())),
        };
        Self {
            node: page.about.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            source: page.about.source.into(),
            uptime_seconds: snapshot.at.as_secs_f64(),
            driver: DriverStatus { up, version, error },
            gpus: snapshot.gpus.iter().map(Gpu::of).collect(),
            jobs: snapshot.jobs.iter().map(Job::of).collect(),
        }
    }
}

impl Gpu {
    fn of(gpu: &GpuSnapshot) -> Self {
        let (mut readings, mut unavailable) = (BTreeMap::new(), BTreeMap::new());
        for (signal, reading) in gpu.readings.iter() {
            match reading {
                Ok(value) => drop(readings.insert(signal.name().into(), value)),
                Err(cause) => drop(unavailable.insert(signal.name().into(), cause.to_string())),
            }
        }
        let anomalies = gpu.anomalies.iter().map(|anomaly| Anomaly {
            kind: anomaly.kind.into(),
            severity: anomaly.severity.as_str().into(),
            evidence: anomaly.evidence.clone(),
        });
        Self {
            gpu: gpu.info.index,
            uuid: gpu.info.uuid.clone(),
            model: gpu.info.model.clone(),
            pci_bus_id: gpu.info.pci_bus_id.clone(),
            minor: gpu.info.minor,
            serial: gpu.info.serial.clone(),
            up: gpu.up,
            sample_age_seconds: gpu.sample_age.map(|age| age.as_secs_f64()),
            readings,
            unavailable,
            windows: Windows {
                utilization_ratio: gpu.utilization_window,
                power_watts: gpu.power_window,
                memory_used_bytes: gpu.memory_window,
            },
            idleness: IdleStatus::of(gpu.idleness),
            health: gpu
                .health()
                .map(|level| ["good", "warning", "critical"][usize::from(level)].into()),
            anomalies: anomalies.collect(),
            processes: gpu.processes.as_ref().map(|all| all.iter().map(Process::of).collect()),
        }
    }
}

impl IdleStatus {
    fn of(idleness: Option<Idleness>) -> Self {
        Self {
            idle: idleness.map(|idleness| idleness.idle),
            inactive_seconds: idleness.map(|idleness| idleness.inactive_for.as_secs_f64()),
        }
    }
}

impl Process {
    fn of(process: &OwnedProcess) -> Self {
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
    fn of(job: &JobSnapshot) -> Self {
        Self {
            scheduler: job.id.scheduler.as_str().into(),
            job_id: job.id.id.to_string(),
            user: job.gpus.iter().find_map(|gpu| gpu.user.clone()),
            gpus: job.gpus.iter().map(|gpu| gpu.info.index).collect(),
            memory_used_bytes: job
                .gpus
                .iter()
                .try_fold(0_u64, |sum, gpu| sum.checked_add(gpu.memory_bytes?)),
            idleness: IdleStatus::of(job.idleness),
        }
    }
}
