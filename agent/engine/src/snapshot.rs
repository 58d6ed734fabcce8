//! The node at one moment. `None` always means unknown, and is never exported.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::Mode;
use gpuwarden_model::allocation::{AllocationSource, JobDetails, Problem};
use gpuwarden_model::cordon::{CordonOutcome, DesiredState};
use gpuwarden_model::finding::Finding;
use gpuwarden_model::incident::Incident;
use gpuwarden_model::job::OwnedProcess;
use gpuwarden_model::ledger::Backlog;
use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::rule::AnomalyKind;
use gpuwarden_sampler::{GpuInfo, MigInfo, Pace, Readings, ThrottleReason};

use super::usage::Rhythm;
use super::{
    Anomaly, Component, GpuTime, GpuUsage, JobTotals, SampleHistory, WindowValues, XidCount,
};

/// A supplement is a second library, for what the main one lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriverRole {
    Main,
    Supplement,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub at: Duration,
    /// The Unix time at which `at` was zero.
    pub epoch: f64,
    pub sources: SourceStates,
    pub cordon: CordonSnapshot,
    pub reaper: ReaperSnapshot,
    /// By index.
    pub gpus: Vec<GpuSnapshot>,
    pub unlisted_gpus: Vec<DeviceXids>,
    pub switches: Vec<DeviceXids>,
    pub node_anomalies: Vec<NodeAnomalies>,
    pub jobs: Vec<JobSnapshot>,
    /// Those within `owners.keep_ended`.
    pub ended_jobs: Vec<Arc<JobTotals>>,
    pub teams: Vec<TeamSnapshot>,
    pub counters: SamplingCounters,
}

#[derive(Clone, Debug)]
pub struct CordonSnapshot {
    pub mode: Mode,
    pub desired: DesiredState,
    pub outcome: Option<CordonOutcome>,
    /// A change to this asks for the node to be read again.
    pub reread_asked_at: Duration,
    /// The latest, the oldest first.
    pub incidents: Arc<[Incident]>,
    /// By action, mode and outcome.
    pub actions: BTreeMap<[&'static str; 3], u64>,
}

#[derive(Clone, Debug)]
pub struct ReaperSnapshot {
    pub mode: Mode,
    /// By action, mode and outcome.
    pub actions: BTreeMap<[&'static str; 3], u64>,
    /// In GPU-seconds, by jobs that were really ended.
    pub recovered_seconds: f64,
}

impl CordonSnapshot {
    pub fn open_incident(&self) -> Option<&Incident> {
        self.incidents.last().filter(|own| own.closed_at.is_none())
    }

    pub fn is_cordoned(&self) -> bool {
        matches!(self.desired, DesiredState::KeepCordoned(_))
    }

    pub fn is_blocked(&self) -> bool {
        matches!(self.outcome, Some(CordonOutcome::Blocked(_)))
    }

    /// Why the node is not as we want it.
    pub fn obstacle(&self) -> Option<&str> {
        self.outcome.as_ref()?.obstacle()
    }
}

/// The state of all that the agent reads from.
#[derive(Clone, Debug, Default)]
pub struct SourceStates {
    /// By role.
    pub drivers: [DriverState; 2],
    /// `None` if it is not read.
    pub kernel_log: Option<Result<(), String>>,
    /// Where allocations come from, and what is wrong there.
    pub scheduler: Option<(AllocationSource, Option<Problem>)>,
    /// Whether the scheduler keeps who runs what from other users.
    pub hides_jobs: bool,
    pub workers: WorkerStates,
    pub stuck_calls: Vec<StuckCall>,
}

/// The threads that wait on something outside, such as the disk.
#[derive(Clone, Debug, Default)]
pub struct WorkerStates {
    /// By the name that `gpuwarden_source_up` gives each.
    pub states: BTreeMap<&'static str, Result<(), String>>,
    /// `None` if nothing is stored.
    pub backlog: Option<Backlog>,
    pub dropped_log_lines: u64,
}

impl SourceStates {
    /// The number of GPUs, while the driver is up.
    pub(super) fn listed(&self) -> Option<u32> {
        if let DriverState::Up { gpus, .. } = *self.main() { Some(gpus) } else { None }
    }

    pub fn main(&self) -> &DriverState {
        &self.drivers[DriverRole::Main as usize]
    }
}

/// A call into a library that has not returned.
#[derive(Clone, Copy, Debug)]
pub struct StuckCall {
    pub call: &'static str,
    /// By index. `None` for a call that concerns the whole driver.
    pub gpu: Option<u32>,
    pub duration: Duration,
}

impl From<&gpuwarden_sampler::StuckCall> for StuckCall {
    fn from(stuck: &gpuwarden_sampler::StuckCall) -> Self {
        Self { call: stuck.call, gpu: stuck.gpu, duration: stuck.duration }
    }
}

impl fmt::Display for StuckCall {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place = self.gpu.map(|index| format!(" on GPU {index}")).unwrap_or_default();
        write!(formatter, "{}{place} has not returned for {}s", self.call, self.duration.as_secs())
    }
}

/// Faults that belong to no known GPU.
#[derive(Clone, Debug)]
pub struct NodeAnomalies {
    /// Empty for the node as a whole.
    pub device: String,
    pub anomalies: Vec<Anomaly>,
}

/// A device that only the kernel log tells of.
#[derive(Clone, Debug)]
pub struct DeviceXids {
    pub pci: PciAddress,
    pub anomalies: Vec<Anomaly>,
    pub xids: Vec<XidCount>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum DriverState {
    #[default]
    Starting,
    Paused,
    Up {
        version: Option<String>,
        gpus: u32,
    },
    Down {
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingCounters {
    pub samples: u64,
    pub samples_dropped: u64,
    pub discarded: u64,
    /// By role.
    pub drivers: [SourceCost; 2],
    pub owners: SourceCost,
}

/// What reading from one source has taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct SourceCost {
    pub time: Duration,
    pub errors: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Idleness {
    pub idle: bool,
    pub inactive_for: Duration,
}

#[derive(Clone, Debug)]
pub struct GpuSnapshot {
    pub(super) key: String,
    /// For a MIG instance, its board's. The UUID is empty if the GPU never told it.
    pub info: Arc<GpuInfo>,
    pub mig: Option<Arc<MigInfo>>,
    pub instances: Vec<GpuSnapshot>,
    pub up: bool,
    /// Why it is not up, where that is known.
    pub error: Option<String>,
    pub pace: Option<Pace>,
    pub xids: Vec<XidCount>,
    pub sample_age: Option<Duration>,
    /// Fresh values, and the reasons for those that failed. Empty unless `up`.
    pub readings: Readings,
    pub utilization_window: Option<WindowValues>,
    pub power_window: Option<WindowValues>,
    pub memory_window: Option<WindowValues>,
    pub busy_seconds: Option<f64>,
    pub energy_joules: Option<f64>,
    pub throttle_seconds: Vec<(ThrottleReason, f64)>,
    pub idleness: Option<Idleness>,
    pub allocated: Option<bool>,
    /// Only a board has it.
    pub time: Option<GpuTime>,
    /// Of an hour, to a job with no factor of its own, and its currency.
    pub price: Option<(f64, String)>,
    pub anomalies: Vec<Anomaly>,
    /// The evidence that the jobs give the rules.
    pub(super) misuse: BTreeMap<AnomalyKind, String>,
    pub(super) rhythm: Rhythm,
    pub history: SampleHistory,
    pub processes: Option<Arc<[OwnedProcess]>>,
}

impl GpuSnapshot {
    pub(super) fn part(&self) -> Component {
        if self.key.is_empty() {
            Component::Index(self.info.index)
        } else {
            Component::Gpu(self.key.clone())
        }
    }

    /// What a job can hold of a board: its instances, or else itself.
    pub(super) fn parts(&self) -> &[Self] {
        if self.instances.is_empty() { std::slice::from_ref(self) } else { &self.instances }
    }

    /// 0 good, 1 warning, 2 critical. Unknown for an unreadable GPU with nothing raised.
    pub fn health(&self) -> Option<u8> {
        self.anomalies.iter().map(|anomaly| anomaly.severity as u8).max().or(self.up.then_some(0))
    }
}

#[derive(Clone, Debug)]
pub struct JobSnapshot {
    pub totals: JobTotals,
    pub details: Arc<JobDetails>,
    /// By this run of the agent.
    pub first_seen: Duration,
    /// By index, and never empty.
    pub gpus: Vec<JobGpu>,
    pub idleness: Option<Idleness>,
    pub findings: Arc<[Finding]>,
    /// How many of the node's GPUs it holds, with MIG and shared ones at their share.
    pub share: f64,
    pub phase: Option<String>,
    /// The idle limit that it has asked for, as far as that is allowed.
    pub chosen_limit: Option<Duration>,
    /// In Unix seconds, while it is under a warning.
    pub reap_deadline: Option<f64>,
}

impl JobSnapshot {
    pub fn memory_bytes(&self) -> Option<u64> {
        self.gpus.iter().try_fold(0_u64, |sum, gpu| sum.checked_add(gpu.memory_bytes?))
    }
}

#[derive(Clone, Debug)]
pub struct JobGpu {
    pub info: Arc<GpuInfo>,
    pub mig_instance: Option<u32>,
    /// Whether the scheduler gave it to the job.
    pub allocated: bool,
    pub memory_bytes: Option<u64>,
    pub utilization: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct TeamSnapshot {
    pub name: Arc<str>,
    pub usage: GpuUsage,
    pub currency: String,
    pub memory_bytes: Option<u64>,
}
