//! The node at one moment. `None` always means unknown, and is never exported.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{GpuInfo, Readings, ThrottleReason};

use super::{Anomaly, Stats};
use crate::owners::{JobId, OwnedProcess};

#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub(crate) at: Duration,
    pub(crate) driver: Driver,
    /// By index.
    pub(crate) gpus: Vec<GpuSnapshot>,
    pub(crate) jobs: Vec<JobSnapshot>,
    pub(crate) counters: Counters,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Driver {
    Starting,
    Up { version: Option<String>, gpus: u32 },
    Down { reason: String },
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub(crate) samples: u64,
    pub(crate) samples_dropped: u64,
    pub(crate) driver: Cost,
    pub(crate) owners: Cost,
}

/// What reading from one source has taken.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) time: Duration,
    pub(crate) errors: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Idleness {
    pub(crate) idle: bool,
    pub(crate) inactive_for: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct GpuSnapshot {
    pub(crate) info: Arc<GpuInfo>,
    pub(crate) up: bool,
    pub(crate) sample_age: Option<Duration>,
    /// Fresh values, and the reasons for those that failed. Empty unless `up`.
    pub(crate) readings: Readings,
    pub(crate) utilization_window: Option<Stats>,
    pub(crate) power_window: Option<Stats>,
    pub(crate) memory_window: Option<Stats>,
    pub(crate) busy_seconds: Option<f64>,
    pub(crate) energy_joules: Option<f64>,
    pub(crate) throttle_seconds: Vec<(ThrottleReason, f64)>,
    pub(crate) idleness: Option<Idleness>,
    pub(crate) anomalies: Vec<Anomaly>,
    pub(crate) processes: Option<Arc<[OwnedProcess]>>,
}

impl GpuSnapshot {
    /// 0 good, 1 warning, 2 critical. Unknown for an unreadable GPU with nothing raised.
    pub(crate) fn health(&self) -> Option<u8> {
        self.anomalies.iter().map(|anomaly| anomaly.severity as u8).max().or(self.up.then_some(0))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct JobSnapshot {
    pub(crate) id: JobId,
    /// By index, and never empty.
    pub(crate) gpus: Vec<JobGpu>,
    pub(crate) idleness: Option<Idleness>,
}

#[derive(Clone, Debug)]
pub(crate) struct JobGpu {
    pub(crate) info: Arc<GpuInfo>,
    pub(crate) user: Option<String>,
    pub(crate) memory_bytes: Option<u64>,
}
