//! Turns samples into windows, totals and flags.
//!
//! The engine is pure: its inputs carry their time, and it reads no clock, file or socket. The live
//! agent, `replay` and the tests all run this same code.

mod activity;
mod cordon;
mod driver_faults;
mod earlier_xids;
mod energy;
mod event;
mod failures;
mod findings;
mod gpu;
mod gpus;
mod health;
mod history;
mod idle;
mod jobs;
mod latest;
mod ledger;
mod memory;
mod presence;
mod reaper;
mod snapshot;
mod usage;
mod verdicts;
mod window;
mod xid_verdicts;
mod xids;

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::{Config, NodeLabels};
use gpuwarden_model::allocation::Allocations;
use gpuwarden_model::cordon::{CordonOutcome, DesiredState};
use gpuwarden_model::incident::{AuditRecord, Incident};
use gpuwarden_model::job::{JobId, OwnedProcess};
use gpuwarden_model::pci::{PciAddress, PciGpus};
use gpuwarden_model::reaper::{ReaperReply, ReaperRequest};
use gpuwarden_model::xid::XidReport;
use gpuwarden_sampler::{GpuInfo, MigInfo, Sample, Unknown};

use self::cordon::{Acknowledgement, Cordon};
use self::earlier_xids::EarlierXid;
pub use self::event::{FlagChange, FlagSubject};
use self::failures::Failures;
use self::gpu::Gpu;
pub use self::gpu::GpuTotals;
use self::gpus::Gpus;
use self::health::{Anomalies, Timers};
pub use self::health::{Anomaly, Component, Severity, judge_xid, recovery_action};
use self::history::Notes;
pub use self::history::{FaultRecord, SampleHistory};
pub use self::jobs::{GpuTime, GpuUsage, JobTotals, PhaseMark};
use self::jobs::{Jobs, Moment};
use self::memory::Stretches;
pub use self::memory::{AgentRun, Carryover, EngineCheckpoint, LedgerUpdate};
use self::presence::Presence;
use self::reaper::Reaper;
pub use self::snapshot::*;
pub use self::usage::reach;
pub use self::window::{Distribution, Resolution, Stats, WindowValues};
use self::xid_verdicts::WaitingXids;
pub use self::xids::XidCount;

/// Times are on one monotonic clock. One source's samples of one GPU come in order.
///
/// A `key` is a GPU's UUID, or an `instance_key`.
pub enum Input<'a> {
    Settings(Box<Config>),
    Driver(DriverRole, DriverState),
    GpuFound(GpuInfo),
    /// Of the supplement, only a GPU that is lost or needs a reset.
    GpuFailed {
        role: DriverRole,
        index: u32,
        uuid: Option<&'a str>,
        cause: Unknown,
    },
    PciGpus(PciGpus),
    MigLayout {
        uuid: &'a str,
        instances: Vec<MigInfo>,
    },
    Sample {
        key: &'a str,
        role: DriverRole,
        sample: &'a Sample,
    },
    SamplesDropped(u64),
    StuckCalls(Vec<StuckCall>),
    KernelLog(Result<(), String>),
    Xid {
        at: Duration,
        report: XidReport,
    },
    /// Those that this boot had logged before the agent's first start.
    EarlierXids(Vec<XidReport>),
    /// The kernel says that the driver could not start the GPU there.
    FailedStart(PciAddress),
    Processes {
        key: &'a str,
        at: Duration,
        processes: Arc<[OwnedProcess]>,
    },
    OwnersCost(SourceCost),
    Allocations(Allocations),
    /// The Unix time at which the monotonic clock was at zero.
    Epoch(f64),
    Workers(WorkerStates),
    /// What came of a goal in the scheduler.
    CordonOutcome(DesiredState, CordonOutcome),
    /// What came of an intent.
    ReaperReply(JobId, ReaperReply),
    /// The node's, in Kubernetes.
    Labels(NodeLabels),
    Phase(PhaseMark),
    Uncordon {
        accept: bool,
    },
}

pub fn instance_key(uuid: &str, id: u32) -> String {
    format!("{uuid}/{id}")
}

#[derive(Default)]
pub struct Engine {
    config: Config,
    /// The latest time that any input has told.
    now: Duration,
    epoch: f64,
    boot_id: String,
    sources: SourceStates,
    gpus: Gpus,
    failures: Failures,
    presence: Presence,
    timers: Timers,
    waiting_xids: WaitingXids,
    earlier_xids: Vec<EarlierXid>,
    /// When the driver last reported a fault that was not a job's own.
    last_kernel_fault_at: Option<Duration>,
    jobs: Jobs,
    stretches: Stretches,
    anomalies: Anomalies,
    cordon: Cordon,
    reaper: Reaper,
    labels: Option<NodeLabels>,
    incidents: Arc<[Incident]>,
    fault_records: Notes,
    counters: SamplingCounters,
    events: Vec<FlagChange>,
    records: Vec<AuditRecord>,
    rechecks: Vec<String>,
}

impl Engine {
    pub fn new(config: Config) -> Self {
        Self { config, ..Self::default() }
    }

    pub fn apply(&mut self, input: Input) {
        match input {
            Input::Settings(config) => self.config = *config,
            Input::Driver(role, driver) => self.driver_changed(role, driver),
            Input::GpuFound(info) => self.gpu_found(info),
            Input::GpuFailed { role, index, uuid, cause } => {
                self.gpu_failed(role, index, uuid, cause)
            }
            Input::PciGpus(pci_gpus) => self.presence.pci_gpus = pci_gpus,
            Input::MigLayout { uuid, instances } => {
                self.gpus.gone(uuid, &instances).iter().for_each(|key| self.jobs.forget(key));
                self.gpus.divide(uuid, instances);
            }
            Input::Sample { key, role, sample } => self.observe(key, role, sample),
            Input::SamplesDropped(count) => self.counters.samples_dropped += count,
            Input::StuckCalls(calls) => self.sources.stuck_calls = calls,
            Input::KernelLog(state) => self.sources.kernel_log = Some(state),
            Input::Xid { at, report } => self.xid(at, report),
            Input::EarlierXids(reports) => self.add_earlier_xids(reports),
            Input::FailedStart(address) => {
                self.last_kernel_fault_at = Some(self.now);
                self.presence.add_failed_start(address);
            }
            Input::Epoch(epoch) => self.epoch = epoch,
            Input::Workers(workers) => self.sources.workers = workers,
            Input::CordonOutcome(goal, standing) => self.acted(self.now, &goal, standing),
            Input::ReaperReply(job, answer) => self.reaper.answers.push((job, answer)),
            Input::Phase(mark) => self.jobs.mark(self.now, mark),
            Input::Labels(labels) => self.labels = Some(labels),
            Input::Uncordon { accept } => {
                self.acknowledge(self.now, Acknowledgement::Command { accept })
            }
            Input::Processes { key, at, processes } => {
                let Some(gpu) = self.gpus.all.get_mut(key) else { return };
                gpu.processes = Some((at, processes));
            }
            Input::Allocations(allocations) => self.jobs.allocate(allocations),
            Input::OwnersCost(cost) => {
                self.counters.owners.time += cost.time;
                self.counters.owners.errors += cost.errors;
            }
        }
    }

    fn driver_changed(&mut self, role: DriverRole, driver: DriverState) {
        for gpu in self.gpus.all.values_mut() {
            if !matches!(driver, DriverState::Up { .. }) {
                gpu.fail(role);
            }
            if driver == DriverState::Paused {
                gpu.rules.pause();
            }
            if role == DriverRole::Main {
                gpu.is_listed = false;
            }
        }
        if role == DriverRole::Main {
            self.presence.restart_discovery();
            // A pause is for a repair, after which each fault has its whole time again.
            if driver == DriverState::Paused {
                self.timers = Timers::default();
            }
        }
        self.failures.driver_changed(role, &self.sources.drivers[role as usize], &driver);
        self.sources.drivers[role as usize] = driver;
        self.failures.drop_ambiguous(&self.sources.drivers);
    }

    fn gpu_found(&mut self, info: GpuInfo) {
        let part = Component::Gpu(info.uuid.clone());
        let nameless = Component::Index(info.index);
        self.anomalies.rename(&nameless, &part);
        self.timers.forget(&nameless);
        if let Some(address) = gpus::address(&info) {
            self.anomalies.rename(&Component::Unlisted(address.to_string()), &part);
        }
        self.failures.found(&info);
        self.gpus.found(info);
    }

    fn gpu_failed(&mut self, role: DriverRole, index: u32, uuid: Option<&str>, cause: Unknown) {
        self.counters.drivers[role as usize].errors += 1;
        self.failures.add(role, index, uuid, cause);
        self.failures.drop_ambiguous(&self.sources.drivers);
        if cause == Unknown::Lost {
            self.fault_records.add(
                self.now,
                FaultRecord::Lost(index),
                self.config.sampling.history,
            );
        }
        if cause == Unknown::ResetRequired {
            self.fault_records.add(
                self.now,
                FaultRecord::ResetRequired(index),
                self.config.sampling.history,
            );
        }
        for gpu in self.gpus.all.values_mut() {
            let is_this_gpu = uuid.map_or(gpu.info.index == index, |uuid| gpu.info.uuid == uuid);
            if is_this_gpu {
                gpu.fail(DriverRole::Main);
                gpu.fail(role);
            }
        }
    }

    /// Whether what the driver says of the GPU's index is about it. One that has not been found
    /// may turn up at another index, for as long as discovery goes on.
    fn owns_index(&self, info: &GpuInfo) -> bool {
        let is_sought = self.gpus.all.get(&info.uuid).is_some_and(|gpu| !gpu.is_listed);
        (!is_sought || self.presence.is_discovered) && self.gpus.has_index(&info.uuid, info.index)
    }

    fn failure_of(&self, info: &GpuInfo) -> Option<Unknown> {
        self.failures.of(info, self.owns_index(info))
    }

    fn observe(&mut self, key: &str, role: DriverRole, sample: &Sample) {
        let Some(gpu) = self.gpus.all.get(key) else { return };
        if role == DriverRole::Main && self.failures.is_dead_to_supplement(&gpu.info) {
            return;
        }
        let instances = self.gpus.activity_of_instances(gpu, sample.at, &self.config.sampling);
        let Some(gpu) = self.gpus.all.get_mut(key) else { return };
        let corrected = gpu.correct_energy(sample);
        let sample = corrected.as_ref().unwrap_or(sample);
        self.now = self.now.max(sample.at);
        gpu.observe(
            sample,
            role,
            instances,
            &self.config,
            (&mut self.events, &mut self.anomalies, &mut self.stretches),
        );
        let has_answered = match role {
            DriverRole::Main => gpu.is_up(sample.at, &self.config.sampling),
            DriverRole::Supplement => sample.readings.iter().any(|(_, reading)| reading.is_ok()),
        };
        if has_answered {
            self.failures.answered(role, &gpu.info);
        }
        if role == DriverRole::Main {
            self.counters.samples += u64::from(gpu.mig.is_none());
        }
        let cost = &mut self.counters.drivers[role as usize];
        cost.time += sample.driver_time;
        for cause in sample.readings.iter().filter_map(|(_, reading)| reading.err()) {
            cost.errors += u64::from(cause != Unknown::Unsupported);
            self.counters.discarded += u64::from(cause == Unknown::OutOfRange);
        }
    }

    /// Judges the jobs, and describes the node as it is at `now`.
    pub fn step(&mut self, now: Duration) -> Snapshot {
        (self.now, self.cordon.time) = (now, self.epoch + now.as_secs_f64());
        self.follow_discovery(now);
        self.judge_waiting_xids(now);
        let listed = self.sources.listed().unwrap_or(0);
        let working: Vec<_> = (0..listed)
            .filter(|index| self.failures.at_index(*index) != Some(Unknown::Lost))
            .collect();
        let mut gpus = self.describe_gpus(now, listed);
        let moment = Moment {
            now,
            time: self.cordon.time,
            labels: self.labels.as_ref(),
            gpus: &self.gpus,
            listed,
            working: &working,
            config: &self.config,
            is_cordoned: self.cordon.is_out(),
        };
        let mut jobs = self.jobs.step(&moment, &mut gpus, &mut self.stretches, &mut self.events);
        let reaper = self.reap(now, &mut jobs);
        self.judge_health(now, &gpus);
        let cordon = self.judge_cordon(now, &gpus);
        gpus.iter_mut().for_each(|gpu| gpu.anomalies = self.anomalies.of(&gpu.part()));
        self.sources.scheduler = self.jobs.source();
        self.sources.hides_jobs = self.jobs.hides_jobs(&self.config);
        Snapshot {
            at: now,
            epoch: self.epoch,
            cordon,
            reaper,
            sources: self.sources.clone(),
            node_anomalies: self.node_anomalies(&gpus),
            gpus,
            unlisted_gpus: self.gpus.unlisted_gpus(now, &self.anomalies),
            switches: self.gpus.switches(now, &self.anomalies),
            ended_jobs: self.jobs.ended(now, &self.config),
            teams: self.jobs.teams(&jobs, &self.config),
            jobs,
            counters: self.counters,
        }
    }

    fn describe_gpus(&self, now: Duration, listed: u32) -> Vec<GpuSnapshot> {
        let stuck_at = |index| self.sources.stuck_calls.iter().find(|call| call.gpu == Some(index));
        let error = |info: &GpuInfo| {
            let stuck = stuck_at(info.index).map(StuckCall::to_string);
            stuck.or_else(|| Some(self.failure_of(info)?.to_string()))
        };
        let is_nameless = |&index: &u32| {
            let has_failed = stuck_at(index).is_some() || self.failures.at_index(index).is_some();
            self.gpus.boards().all(|gpu| gpu.info.index != index)
                && (has_failed || self.presence.is_discovered)
        };
        let nameless =
            (0..listed).filter(is_nameless).map(|index| Gpu::new(gpus::nameless(index), None));
        let nameless: Vec<_> = nameless.collect();
        let describe = |gpu: &Gpu| gpu.snapshot(now, &self.config);
        let describe_board = |board: &Gpu| {
            let mut snapshot = describe(board);
            snapshot.instances = self.gpus.instances(board).map(describe).collect();
            snapshot.anomalies = self.anomalies.of(&snapshot.part());
            snapshot.error = if snapshot.up { None } else { error(&board.info) };
            snapshot
        };
        let mut gpus: Vec<_> = self.gpus.boards().chain(&nameless).map(describe_board).collect();
        gpus.sort_by_key(|gpu| gpu.info.index);
        gpus
    }

    /// The flags raised and cleared since this was last called.
    pub fn take_flag_changes(&mut self) -> Vec<FlagChange> {
        self.tell_changes();
        std::mem::take(&mut self.events)
    }

    /// What is to be stored since this was last called.
    pub fn take_records(&mut self) -> Vec<AuditRecord> {
        std::mem::take(&mut self.records)
    }

    /// What is to be done about jobs since this was last called. Each is answered with an input.
    pub fn take_reaper_requests(&mut self) -> Vec<ReaperRequest> {
        std::mem::take(&mut self.reaper.desk.intents)
    }

    /// The faults within `sampling.history`.
    pub fn notes(&self) -> Vec<(Duration, FaultRecord)> {
        self.fault_records.0.iter().cloned().collect()
    }

    /// The GPUs whose slow signals a fault may have changed since this was last called.
    pub fn take_rechecks(&mut self) -> Vec<String> {
        std::mem::take(&mut self.rechecks)
    }

    /// The id of the newest incident, or 0.
    pub fn last_incident(&self) -> u64 {
        self.cordon.state.last_incident
    }

    pub fn totals(&self, uuid: &str) -> Option<GpuTotals> {
        self.gpus.all.get(uuid).map(Gpu::totals)
    }
}

#[cfg(test)]
mod tests;
