//! Turns samples into windows, totals and flags.
//!
//! The engine is pure: its inputs carry their time, and it reads no clock, file or socket. The live
//! agent, `replay` and the tests all run this same code.

mod activity;
mod ecc;
mod event;
mod gpu;
mod gpus;
mod idle;
mod jobs;
mod latest;
mod snapshot;
mod usage;
mod window;
mod xids;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{GpuInfo, MigInfo, Sample, StuckCall, Unknown};

pub(crate) use self::event::{Anomaly, Event, Severity, Subject};
use self::gpu::Gpu;
pub(crate) use self::gpu::Totals;
use self::gpus::Gpus;
pub(crate) use self::idle::MAX_ACTIVITY_GAP;
pub(crate) use self::jobs::{Bill, GpuTime, Spend};
use self::jobs::{Jobs, Moment};
pub(crate) use self::snapshot::*;
pub(crate) use self::usage::reach;
pub(crate) use self::window::{Distribution, Stats, Tally};
pub(crate) use self::xids::XidCount;
use crate::config::Config;
use crate::owners::{Allocations, OwnedProcess};
use crate::samplers::{self, Role};
use crate::xid::{self, Class, Report};

/// Times are on one monotonic clock. One source's samples of one GPU come in order.
///
/// A `key` is a GPU's UUID, or an `instance_key`.
pub(crate) enum Input<'a> {
    Settings(Box<Config>),
    Driver(Role, Driver),
    GpuFound(GpuInfo),
    GpuFailed { index: u32, uuid: Option<&'a str>, cause: Unknown },
    MigLayout { uuid: &'a str, instances: Vec<MigInfo> },
    Sample { key: &'a str, role: Role, sample: &'a Sample },
    SamplesDropped(u64),
    StuckCalls(Vec<StuckCall>),
    KernelLog(Result<(), String>),
    Xid { at: Duration, report: Report },
    Processes { key: &'a str, at: Duration, processes: Arc<[OwnedProcess]> },
    OwnersCost(Cost),
    Allocations(Allocations),
}

pub(crate) fn instance_key(uuid: &str, id: u32) -> String {
    format!("{uuid}/{id}")
}

pub(crate) struct Engine {
    config: Config,
    sources: Sources,
    gpus: Gpus,
    /// By index: why the driver does not let us read a GPU.
    failed: BTreeMap<u32, Unknown>,
    jobs: Jobs,
    counters: Counters,
    events: Vec<Event>,
    rechecks: Vec<String>,
    scratch: Distribution,
}

impl Engine {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            sources: Sources::default(),
            gpus: Gpus::default(),
            failed: BTreeMap::new(),
            jobs: Jobs::default(),
            counters: Counters::default(),
            events: Vec::new(),
            rechecks: Vec::new(),
            scratch: Distribution::within_one_percent(),
        }
    }

    pub(crate) fn apply(&mut self, input: Input) {
        match input {
            Input::Settings(config) => self.config = *config,
            Input::Driver(role, driver) => {
                if !matches!(driver, Driver::Up { .. }) {
                    self.gpus.all.values_mut().for_each(|gpu| gpu.fail(role));
                }
                if driver == Driver::Paused {
                    self.gpus.all.values_mut().for_each(Gpu::pause);
                }
                if role == Role::Main {
                    self.failed.clear();
                }
                self.sources.drivers[role as usize] = driver;
            }
            Input::GpuFound(info) => self.gpus.found(info),
            Input::GpuFailed { index, uuid, cause } => {
                self.counters.drivers[Role::Main as usize].errors += 1;
                self.failed.insert(index, cause);
                uuid.into_iter()
                    .for_each(|uuid| self.gpus.family(uuid).for_each(|gpu| gpu.fail(Role::Main)));
            }
            Input::MigLayout { uuid, instances } => {
                self.gpus.gone(uuid, &instances).iter().for_each(|key| self.jobs.forget(key));
                self.gpus.divide(uuid, instances);
            }
            Input::Sample { key, role, sample } => self.observe(key, role, sample),
            Input::SamplesDropped(count) => self.counters.samples_dropped += count,
            Input::StuckCalls(calls) => self.sources.stuck_calls = calls,
            Input::KernelLog(state) => self.sources.kernel_log = Some(state),
            Input::Xid { at, report } => {
                let uuid = self.gpus.count_xid(at, &report);
                self.rechecks
                    .extend(uuid.filter(|_| xid::describe(report.code).0 != Class::Application));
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

    fn observe(&mut self, key: &str, role: Role, sample: &Sample) {
        let Some(gpu) = self.gpus.all.get(key) else { return };
        let instances = self.gpus.activity_of_instances(gpu, sample.at, &self.config.sampling);
        let Some(gpu) = self.gpus.all.get_mut(key) else { return };
        gpu.observe(sample, role, instances, &self.config, &mut self.events);
        if role == Role::Main {
            self.failed.remove(&gpu.info.index);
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
    pub(crate) fn step(&mut self, now: Duration) -> Snapshot {
        let listed = if let Driver::Up { gpus, .. } = self.sources.main() { *gpus } else { 0 };
        let working: Vec<_> =
            (0..listed).filter(|index| self.failed.get(index) != Some(&Unknown::Lost)).collect();
        let mut gpus = self.describe_gpus(now, listed);
        let moment =
            Moment { now, gpus: &self.gpus, listed, working: &working, config: &self.config };
        let jobs = self.jobs.step(&moment, &mut gpus, &mut self.events);
        self.sources.scheduler = self.jobs.source();
        let [unlisted_gpus, switches] = self.gpus.other_xids(now);
        Snapshot {
            at: now,
            sources: self.sources.clone(),
            gpus,
            unlisted_gpus,
            switches,
            ended_jobs: self.jobs.ended(now, &self.config),
            teams: self.jobs.teams(&jobs),
            jobs,
            counters: self.counters,
        }
    }

    fn describe_gpus(&mut self, now: Duration, listed: u32) -> Vec<GpuSnapshot> {
        let error = |index| {
            let stuck = self.sources.stuck_calls.iter().find(|call| call.gpu == Some(index));
            stuck.map(samplers::describe).or_else(|| Some(self.failed.get(&index)?.to_string()))
        };
        // A GPU that fails from the start never tells its UUID, but must be seen to be down.
        let is_nameless = |&index: &u32| {
            self.gpus.boards().all(|gpu| gpu.info.index != index) && error(index).is_some()
        };
        let nameless = (0..listed).filter(is_nameless).map(|index| {
            let mut info = GpuInfo::default();
            info.index = index;
            Gpu::new(info.into(), None)
        });
        let nameless: Vec<_> = nameless.collect();
        let mut describe = |gpu: &Gpu| gpu.snapshot(now, &self.config, &mut self.scratch);
        let describe_board = |board: &Gpu| {
            let mut snapshot = describe(board);
            snapshot.instances = self.gpus.instances(board).map(&mut describe).collect();
            snapshot.error = if snapshot.up { None } else { error(board.info.index) };
            snapshot
        };
        let mut gpus: Vec<_> = self.gpus.boards().chain(&nameless).map(describe_board).collect();
        gpus.sort_by_key(|gpu| gpu.info.index);
        gpus
    }

    /// The flags raised and cleared since this was last called.
    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// The GPUs whose slow signals a fault may have changed since this was last called.
    pub(crate) fn take_rechecks(&mut self) -> Vec<String> {
        std::mem::take(&mut self.rechecks)
    }

    pub(crate) fn totals(&self, uuid: &str) -> Option<Totals> {
        self.gpus.all.get(uuid).map(Gpu::totals)
    }
}

#[cfg(test)]
mod tests;
