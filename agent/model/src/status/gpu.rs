//! GPUs and MIG instances in the status.

use std::collections::BTreeMap;

use gpuwarden_sampler::Signal;
use serde::{Deserialize, Serialize};

use super::idle::IdleStatus;
use super::job::ProcessStatus;

#[derive(Serialize, Deserialize)]
pub struct GpuStatus {
    pub gpu: u32,
    pub uuid: Option<String>,
    pub model: Option<String>,
    pub pci_bus_id: Option<String>,
    pub minor: Option<u32>,
    pub serial: Option<String>,
    pub numa_node: Option<u32>,
    pub unified_memory: Option<bool>,
    pub vgpu: Option<bool>,
    pub up: bool,
    /// Why it is not up.
    pub error: Option<String>,
    pub sample_age_seconds: Option<f64>,
    pub sample_interval_seconds: Option<f64>,
    #[serde(flatten)]
    pub usage: UsageStatus,
    pub windows: Windows,
    pub health: Option<String>,
    pub anomalies: Vec<AnomalyStatus>,
    pub xids: Vec<XidStatus>,
    pub mig_instances: Vec<MigStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct MigStatus {
    pub mig_instance: u32,
    pub profile: Option<String>,
    pub compute_slices: Option<u32>,
    pub uuids: Vec<String>,
    #[serde(flatten)]
    pub usage: UsageStatus,
}

/// What a GPU and an instance both have.
#[derive(Serialize, Deserialize)]
pub struct UsageStatus {
    pub readings: BTreeMap<String, f64>,
    /// The readings that failed, and why.
    pub unavailable: BTreeMap<String, String>,
    #[serde(flatten)]
    pub idleness: IdleStatus,
    pub allocated: Option<bool>,
    pub processes: Option<Vec<ProcessStatus>>,
}

#[derive(Serialize, Deserialize)]
pub struct Windows {
    pub utilization_ratio: Option<WindowStatus>,
    pub power_watts: Option<WindowStatus>,
    pub memory_used_bytes: Option<WindowStatus>,
}

/// One reading over the sliding window.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WindowStatus {
    pub min: f64,
    pub mean: f64,
    pub p50: f64,
    pub p95: f64,
    pub max: f64,
}

#[derive(Serialize, Deserialize)]
pub struct AnomalyStatus {
    pub kind: String,
    pub severity: String,
    pub xid: Option<u32>,
    pub evidence: String,
    pub advice: String,
}

#[derive(Serialize, Deserialize)]
pub struct XidStatus {
    pub code: u32,
    pub count: u64,
    pub age_seconds: f64,
    /// These two are `null` for an SXid.
    pub class: Option<String>,
    pub meaning: Option<String>,
    pub fatal: Option<bool>,
}

/// A device that is known only from the kernel log.
#[derive(Serialize, Deserialize)]
pub struct DeviceStatus {
    pub pci_bus_id: String,
    pub anomalies: Vec<AnomalyStatus>,
    pub xids: Vec<XidStatus>,
}

/// A fault that belongs to no known GPU.
#[derive(Serialize, Deserialize)]
pub struct NodeAnomaly {
    /// `null` for the node as a whole.
    pub device: Option<String>,
    #[serde(flatten)]
    pub anomaly: AnomalyStatus,
}

impl NodeAnomaly {
    /// The line that `gpuwarden status` and `gpuwarden top` show.
    pub fn line(&self) -> String {
        self.anomaly.line(self.device.as_deref().unwrap_or("The node"))
    }
}

impl UsageStatus {
    pub fn reading(&self, signal: Signal) -> Option<f64> {
        self.readings.get(signal.name()).copied()
    }
}

impl AnomalyStatus {
    /// The line that `gpuwarden status` and `gpuwarden top` show.
    pub fn line(&self, device: &str) -> String {
        format!("{device}: {} {}: {}", self.kind, self.severity, self.evidence)
    }
}
