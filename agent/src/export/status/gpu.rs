//! GPUs and MIG instances in the status.

use std::collections::BTreeMap;

use gpuwarden_engine as engine;
use gpuwarden_engine::{DeviceXids, GpuSnapshot, NodeAnomalies, Stats, WindowValues, XidCount};
use gpuwarden_nvidia::xid;
use gpuwarden_sampler::Signal;
use serde::{Deserialize, Serialize};

use super::{IdleStatus, ProcessStatus};

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuStatus {
    pub(crate) gpu: u32,
    pub(crate) uuid: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) pci_bus_id: Option<String>,
    pub(crate) minor: Option<u32>,
    pub(crate) serial: Option<String>,
    pub(crate) numa_node: Option<u32>,
    pub(crate) unified_memory: Option<bool>,
    pub(crate) vgpu: Option<bool>,
    pub(crate) up: bool,
    /// Why it is not up.
    pub(crate) error: Option<String>,
    pub(crate) sample_age_seconds: Option<f64>,
    pub(crate) sample_interval_seconds: Option<f64>,
    #[serde(flatten)]
    pub(crate) usage: UsageStatus,
    pub(crate) windows: Windows,
    pub(crate) health: Option<String>,
    pub(crate) anomalies: Vec<AnomalyStatus>,
    pub(crate) xids: Vec<XidStatus>,
    pub(crate) mig_instances: Vec<MigStatus>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MigStatus {
    pub(crate) mig_instance: u32,
    pub(crate) profile: Option<String>,
    pub(crate) compute_slices: Option<u32>,
    pub(crate) uuids: Vec<String>,
    #[serde(flatten)]
    pub(crate) usage: UsageStatus,
}

/// What a GPU and an instance both have.
#[derive(Serialize, Deserialize)]
pub(crate) struct UsageStatus {
    pub(crate) readings: BTreeMap<String, f64>,
    /// The readings that failed, and why.
    pub(crate) unavailable: BTreeMap<String, String>,
    #[serde(flatten)]
    pub(crate) idleness: IdleStatus,
    pub(crate) allocated: Option<bool>,
    pub(crate) processes: Option<Vec<ProcessStatus>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Windows {
    pub(crate) utilization_ratio: Option<Stats>,
    pub(crate) power_watts: Option<Stats>,
    pub(crate) memory_used_bytes: Option<Stats>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AnomalyStatus {
    pub(crate) kind: String,
    pub(crate) severity: String,
    pub(crate) xid: Option<u32>,
    pub(crate) evidence: String,
    pub(crate) advice: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct XidStatus {
    pub(crate) code: u32,
    pub(crate) count: u64,
    pub(crate) age_seconds: f64,
    /// These two are `null` for an SXid.
    pub(crate) class: Option<String>,
    pub(crate) meaning: Option<String>,
    pub(crate) fatal: Option<bool>,
}

/// A device that only the kernel log tells of.
#[derive(Serialize, Deserialize)]
pub(crate) struct DeviceStatus {
    pub(crate) pci_bus_id: String,
    pub(crate) anomalies: Vec<AnomalyStatus>,
    pub(crate) xids: Vec<XidStatus>,
}

/// A fault that belongs to no known GPU.
#[derive(Serialize, Deserialize)]
pub(crate) struct NodeAnomaly {
    /// `null` for the node as a whole.
    pub(crate) device: Option<String>,
    #[serde(flatten)]
    pub(crate) anomaly: AnomalyStatus,
}

impl NodeAnomaly {
    pub(super) fn all_of(part: &NodeAnomalies) -> impl Iterator<Item = Self> {
        part.anomalies.iter().map(|anomaly| Self {
            device: Some(part.device.clone()).filter(|device| !device.is_empty()),
            anomaly: AnomalyStatus::of(anomaly),
        })
    }

    /// For `status` and `top`.
    pub(crate) fn line(&self) -> String {
        self.anomaly.line(self.device.as_deref().unwrap_or("The node"))
    }
}

impl GpuStatus {
    pub(super) fn of(gpu: &GpuSnapshot) -> Self {
        let info = (*gpu.info).clone();
        Self {
            gpu: info.index,
            uuid: Some(info.uuid).filter(|uuid| !uuid.is_empty()),
            model: info.model,
            pci_bus_id: info.pci_bus_id,
            minor: info.minor,
            serial: info.serial,
            numa_node: info.numa_node,
            unified_memory: info.unified_memory,
            vgpu: info.vgpu,
            up: gpu.up,
            error: gpu.error.clone(),
            sample_age_seconds: gpu.sample_age.map(|age| age.as_secs_f64()),
            sample_interval_seconds: gpu
                .pace
                .map(|pace| pace.period(Signal::Utilization).as_secs_f64()),
            usage: UsageStatus::of(gpu),
            windows: Windows {
                utilization_ratio: gpu.utilization_window.as_ref().and_then(WindowValues::stats),
                power_watts: gpu.power_window.as_ref().and_then(WindowValues::stats),
                memory_used_bytes: gpu.memory_window.as_ref().and_then(WindowValues::stats),
            },
            health: gpu
                .health()
                .map(|level| ["good", "warning", "critical"][usize::from(level)].into()),
            anomalies: gpu.anomalies.iter().map(AnomalyStatus::of).collect(),
            xids: gpu.xids.iter().map(|own| XidStatus::of(own, true)).collect(),
            mig_instances: gpu.instances.iter().filter_map(MigStatus::of).collect(),
        }
    }
}

impl MigStatus {
    fn of(instance: &GpuSnapshot) -> Option<Self> {
        let mig = instance.mig.as_deref()?.clone();
        let usage = UsageStatus::of(instance);
        Some(Self {
            mig_instance: mig.id,
            profile: mig.profile,
            compute_slices: mig.slices,
            uuids: mig.uuids,
            usage,
        })
    }
}

impl UsageStatus {
    fn of(gpu: &GpuSnapshot) -> Self {
        let (mut readings, mut unavailable) = (BTreeMap::new(), BTreeMap::new());
        for (signal, reading) in gpu.readings.iter() {
            match reading {
                Ok(value) => drop(readings.insert(signal.name().into(), value)),
                Err(cause) => drop(unavailable.insert(signal.name().into(), cause.to_string())),
            }
        }
        let processes =
            gpu.processes.as_ref().map(|all| all.iter().map(ProcessStatus::of).collect());
        Self {
            readings,
            unavailable,
            idleness: IdleStatus::of(gpu.idleness),
            allocated: gpu.allocated,
            processes,
        }
    }

    pub(crate) fn reading(&self, signal: Signal) -> Option<f64> {
        self.readings.get(signal.name()).copied()
    }
}

impl AnomalyStatus {
    pub(crate) fn line(&self, device: &str) -> String {
        format!("{device}: {} {}: {}", self.kind, self.severity, self.evidence)
    }

    fn of(anomaly: &engine::Anomaly) -> Self {
        let engine::Anomaly { rule, severity, evidence, .. } = anomaly;
        Self {
            kind: rule.kind().as_str().into(),
            severity: severity.as_str().into(),
            xid: rule.xid(),
            evidence: evidence.clone(),
            advice: anomaly.advice().into(),
        }
    }
}

impl XidStatus {
    fn of(own: &XidCount, of_gpu: bool) -> Self {
        let description = of_gpu.then(|| xid::describe(own.code));
        Self {
            code: own.code,
            count: own.count,
            age_seconds: own.age.as_secs_f64(),
            class: description.map(|description| description.class.as_str().into()),
            meaning: description.map(|description| description.meaning.into()),
            fatal: own.fatal,
        }
    }
}

impl DeviceStatus {
    pub(super) fn of(device: &DeviceXids, is_gpu: bool) -> Self {
        let xids = device.xids.iter().map(|own| XidStatus::of(own, is_gpu)).collect();
        Self {
            pci_bus_id: device.pci.to_string(),
            anomalies: device.anomalies.iter().map(AnomalyStatus::of).collect(),
            xids,
        }
    }
}
