//! Turns samples into windows, totals and flags.
//!
//! The engine is pure: its inputs carry their time, and it reads no clock, file or socket. The live
//! agent, `replay` and the tests all run this same code.

mod ecc;
mod event;
mod gpu;
mod idle;
mod jobs;
mod latest;
mod snapshot;
mod usage;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{GpuInfo, Sample, Unknown};

pub(crate) use self::event::{Anomaly, Event, Severity, Subject};
use self::gpu::Gpu;
pub(crate) use self::gpu::Totals;
pub(crate) use self::idle::MAX_ACTIVITY_GAP;
use self::jobs::Jobs;
pub(crate) use self::snapshot::*;
pub(crate) use self::usage::reach;
pub(crate) use self::window::{Distribution, Stats, Tally};
use crate::config::Config;
use crate::owners::OwnedProcess;

/// Times are on one monotonic clock. Each GPU's inputs come in order; different GPUs' need not.
pub(crate) enum Input<'a> {
    Settings(Box<Config>),
    Driver(Driver),
    GpuFound(GpuInfo),
    GpuFailed { index: u32, uuid: Option<&'a str>, cause: Unknown },
    Sample { uuid: &'a str, sample: &'a Sample },
    SamplesDropped(u64),
    Processes { uuid: &'a str, at: Duration, processes: Arc<[OwnedProcess]> },
    OwnersCost(Cost),
}

pub(crate) struct Engine {
    config: Config,
    driver: Driver,
    /// By UUID. A GPU once seen stays.
    gpus: BTreeMap<String, Gpu>,
    /// The indexes that the driver calls lost.
    lost: BTreeSet<u32>,
    jobs: Jobs,
    counters: Counters,
    events: Vec<Event>,
    scratch: Distribution,
}

impl Engine {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            driver: Driver::Starting,
            gpus: BTreeMap::new(),
            lost: BTreeSet::new(),
            jobs: Jobs::default(),
            counters: Counters::default(),
            events: Vec::new(),
            scratch: Distribution::within_one_percent(),
        }
    }

    pub(crate) fn apply(&mut self, input: Input) {
        match input {
            Input::Settings(config) => self.config = *config,
            Input::Driver(driver) => {
                if !matches!(driver, Driver::Up { .. }) {
                    self.gpus.values_mut().for_each(Gpu::fail);
                }
                self.lost.clear();
                self.driver = driver;
            }
            Input::GpuFound(info) => match self.gpus.get_mut(&info.uuid) {
                Some(gpu) => gpu.info = Arc::new(info),
                None => drop(self.gpus.insert(info.uuid.clone(), Gpu::new(info))),
            },
            Input::GpuFailed { index, uuid, cause } => {
                self.counters.driver.errors += 1;
                self.lost.extend((cause == Unknown::Lost).then_some(index));
                uuid.and_then(|uuid| self.gpus.get_mut(uuid)).into_iter().for_each(Gpu::fail);
            }
            Input::Sample { uuid, sample } => {
                let Some(gpu) = self.gpus.get_mut(uuid) else { return };
                self.lost.remove(&gpu.info.index);
                gpu.observe(sample, &self.config, &mut self.events);
                let failed = |(_, reading): &(_, Result<f64, Unknown>)| {
                    reading.is_err_and(|cause| cause != Unknown::Unsupported)
                };
                self.counters.samples += 1;
                self.counters.driver.time += sample.driver_time;
                self.counters.driver.errors += sample.readings.iter().filter(failed).count() as u64;
            }
            Input::SamplesDropped(count) => self.counters.samples_dropped += count,
            Input::Processes { uuid, at, processes } => {
                let Some(gpu) = self.gpus.get_mut(uuid) else { return };
                gpu.processes = Some((at, processes.clone()));
                self.jobs.observe(uuid, at, &processes, &self.gpus);
            }
            Input::OwnersCost(cost) => {
                self.counters.owners.time += cost.time;
                self.counters.owners.errors += cost.errors;
            }
        }
    }

    /// Judges the jobs, and describes the node as it is at `now`.
    pub(crate) fn step(&mut self, now: Duration) -> Snapshot {
        let describe = |gpu: &Gpu| gpu.snapshot(now, &self.config, &mut self.scratch);
        let mut gpus: Vec<_> = self.gpus.values().map(describe).collect();
        gpus.sort_by_key(|gpu| gpu.info.index);
        let listed = if let Driver::Up { gpus, .. } = self.driver { gpus } else { 0 };
        let working: Vec<_> = (0..listed).filter(|index| !self.lost.contains(index)).collect();
        let jobs = self.jobs.step(now, &self.gpus, &working, &self.config, &mut self.events);
        Snapshot { at: now, driver: self.driver.clone(), gpus, jobs, counters: self.counters }
    }

    /// The flags raised and cleared since this was last called.
    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub(crate) fn totals(&self, uuid: &str) -> Option<Totals> {
        self.gpus.get(uuid).map(Gpu::totals)
    }
}

#[cfg(test)]
mod tests;
