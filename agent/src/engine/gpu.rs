//! All that the engine keeps about one GPU.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{GpuInfo, Sample, Signal};

use super::ecc::EccRate;
use super::idle::{Activity, IdleClock, IdleFlag};
use super::latest::{Latest, is_fresh};
use super::usage::Usage;
use super::window::{Distribution, Tally, Window};
use super::{Event, GpuSnapshot, Idleness, Subject};
use crate::config::{Config, Sampling};
use crate::owners::OwnedProcess;

/// Any one of these shows that a GPU is working.
const ACTIVITY: [Signal; 3] = [Signal::Utilization, Signal::Encoder, Signal::Decoder];

/// A GPU's whole run. `None` where it never gave the readings.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) busy_seconds: Option<f64>,
    /// Power integrated over time.
    pub(crate) energy_joules: Option<f64>,
    pub(crate) longest_inactive: Option<Duration>,
}

pub(super) struct Gpu {
    pub(super) info: Arc<GpuInfo>,
    pub(super) idle_clock: IdleClock,
    pub(super) processes: Option<(Duration, Arc<[OwnedProcess]>)>,
    latest: Latest,
    windows: [(Signal, Window); 3],
    usage: Usage,
    idle_flag: IdleFlag,
    ecc_rate: EccRate,
}

impl Gpu {
    pub(super) fn new(info: GpuInfo) -> Self {
        Self {
            info: Arc::new(info),
            idle_clock: IdleClock::default(),
            processes: None,
            latest: Latest::new(),
            windows: [
                (Signal::Utilization, Window::new(Tally::RATIO)),
                (Signal::Power, Window::new(Tally::WATTS)),
                (Signal::MemoryUsed, Window::new(Tally::BYTES)),
            ],
            usage: Usage::default(),
            idle_flag: IdleFlag::default(),
            ecc_rate: EccRate::default(),
        }
    }

    pub(super) fn observe(&mut self, sample: &Sample, config: &Config, events: &mut Vec<Event>) {
        self.latest.observe(sample);
        self.usage.observe(sample, config.sampling.interval);
        for (signal, window) in &mut self.windows {
            if let Some(value) = sample.readings.value(*signal) {
                window.push(sample.at, value, config.sampling.window);
            }
        }
        if let Some(activity) = self.activity_in(sample, config) {
            self.idle_clock.observe(sample.at, activity);
        }

        let idle = self.idle_flag.update(self.idle_clock.stretch, config.idle.after);
        let corrected = sample.readings.value(Signal::EccCorrected);
        let ecc = match corrected {
            Some(count) => self.ecc_rate.observe(sample.at, count, &config.health),
            None => self.ecc_rate.age(sample.at, &config.health),
        };
        for change in idle.into_iter().chain(ecc) {
            events.push(change.about(Subject::Gpu(self.info.clone()), sample.at));
        }
    }

    /// `None` if the sample has nothing to say about it.
    fn activity_in(&self, sample: &Sample, config: &Config) -> Option<Activity> {
        let latest = |signal| self.latest.value(signal, sample.at, &config.sampling);
        if ACTIVITY.into_iter().filter_map(latest).any(|ratio| ratio >= config.idle.threshold) {
            Some(Activity::Active)
        } else if latest(Signal::Utilization).is_none() {
            Some(Activity::Unknown)
        } else {
            sample.readings.value(Signal::Utilization).map(|_| Activity::Inactive)
        }
    }

    /// The GPU or its driver has gone, so what it last said no longer holds.
    pub(super) fn fail(&mut self) {
        self.latest.forget();
    }

    pub(super) fn is_up(&self, now: Duration, sampling: &Sampling) -> bool {
        self.latest.is_up(now, sampling)
    }

    pub(super) fn activity(&self, now: Duration, sampling: &Sampling) -> Activity {
        if self.latest.is_up(now, sampling) {
            self.idle_clock.activity(now)
        } else {
            Activity::Unknown
        }
    }

    pub(super) fn fresh_processes(
        &self,
        now: Duration,
        sampling: &Sampling,
    ) -> Option<&Arc<[OwnedProcess]>> {
        let (at, processes) = self.processes.as_ref()?;
        self.latest.value(Signal::ComputeProcesses, now, sampling)?;
        is_fresh(Signal::ComputeProcesses, *at, now, sampling).then_some(processes)
    }

    pub(super) fn totals(&self) -> Totals {
        Totals {
            busy_seconds: self.usage.busy.total,
            energy_joules: self.usage.energy.total,
            longest_inactive: self.idle_clock.longest,
        }
    }

    pub(super) fn snapshot(
        &self,
        now: Duration,
        config: &Config,
        scratch: &mut Distribution,
    ) -> GpuSnapshot {
        let sampling = &config.sampling;
        let readings = self.latest.all(now, sampling);
        let [utilization_window, power_window, memory_window] =
            self.windows.each_ref().map(|(signal, window)| {
                readings.value(*signal).and_then(|_| window.stats(now, sampling.window, scratch))
            });
        let inactive_for = self.idle_clock.stretch;
        GpuSnapshot {
            info: self.info.clone(),
            up: self.latest.is_up(now, sampling),
            sample_age: self.latest.age(now),
            utilization_window,
            power_window,
            memory_window,
            // A counter that stood still while blind would have a rate of zero.
            busy_seconds: readings.value(Signal::Utilization).and(self.usage.busy.total),
            energy_joules: self.usage.energy_joules(&readings),
            throttle_seconds: self.usage.throttle_seconds(&readings),
            idleness: (self.activity(now, sampling) != Activity::Unknown)
                .then_some(Idleness { idle: inactive_for >= config.idle.after, inactive_for }),
            anomalies: self.ecc_rate.anomaly.iter().cloned().collect(),
            processes: self.fresh_processes(now, sampling).cloned(),
            readings,
        }
    }
}
