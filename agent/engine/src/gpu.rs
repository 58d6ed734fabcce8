//! All that the engine keeps about one GPU, or one MIG instance.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::{Config, SamplingSettings};
use gpuwarden_model::job::OwnedProcess;
use gpuwarden_model::pci::PciAddress;
use gpuwarden_sampler::{GpuInfo, MigInfo, Sample, Signal, Unknown};

use super::activity::{Activity, Doubt, Signs};
use super::energy::EnergyCounter;
use super::health::{Anomalies, Component, Rules, Timer};
use super::history::Recorder;
use super::idle::{IdleClock, IdleFlag};
use super::latest::Latest;
use super::memory::Stretches;
use super::usage::Usage;
use super::window::{Resolution, Window};
use super::xids::Xids;
use super::{DriverRole, FlagChange, FlagSubject, GpuSnapshot, Idleness, instance_key};

/// A GPU's whole run. `None` where it never gave the readings.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuTotals {
    pub busy_seconds: Option<f64>,
    /// Power integrated over time.
    pub energy_joules: Option<f64>,
    pub longest_inactive: Option<Duration>,
}

pub(super) struct Gpu {
    /// For an instance, its board's.
    pub(super) info: Arc<GpuInfo>,
    pub(super) mig: Option<Arc<MigInfo>>,
    /// The keys of a board's instances.
    pub(super) instances: Vec<String>,
    /// Whether a board that was found later has its index or its minor.
    pub(super) superseded: bool,
    /// Whether the driver has named it since it was last loaded.
    pub(super) is_listed: bool,
    /// Whether the present discovery is the first to have found it.
    pub(super) is_new: bool,
    /// For how long it has given neither a reading nor an error.
    pub(super) silence: Timer,
    pub(super) energy: EnergyCounter,
    pub(super) rules: Rules,
    pub(super) xids: Xids,
    pub(super) doubt: Doubt,
    pub(super) idle_clock: IdleClock,
    pub(super) processes: Option<(Duration, Arc<[OwnedProcess]>)>,
    latest: Latest,
    windows: [(Signal, Window); 3],
    usage: Usage,
    idle_flag: IdleFlag,
    recorder: Recorder,
}

impl Gpu {
    pub(super) fn new(info: Arc<GpuInfo>, mig: Option<MigInfo>) -> Self {
        Self {
            info,
            mig: mig.map(Arc::new),
            instances: Vec::new(),
            superseded: false,
            xids: Xids::default(),
            doubt: Doubt::default(),
            idle_clock: IdleClock::default(),
            processes: None,
            latest: Latest::new(),
            windows: [
                (Signal::Utilization, Window::new(Resolution::RATIO)),
                (Signal::Power, Window::new(Resolution::WATTS)),
                (Signal::MemoryUsed, Window::new(Resolution::BYTES)),
            ],
            usage: Usage::default(),
            idle_flag: IdleFlag::default(),
            recorder: Recorder::default(),
            rules: Rules::default(),
            is_listed: false,
            is_new: false,
            silence: Timer::default(),
            energy: EnergyCounter::default(),
        }
    }

    /// `instances` is what a board's MIG instances are doing.
    pub(super) fn observe(
        &mut self,
        sample: &Sample,
        role: DriverRole,
        instances: Option<Activity>,
        config: &Config,
        (events, anomalies, stretches): (&mut Vec<FlagChange>, &mut Anomalies, &mut Stretches),
    ) {
        self.latest.observe(sample, role);
        let in_use = sample.readings.iter().filter(|&(signal, reading)| {
            role == DriverRole::Main || (reading.is_ok() && self.latest.lacks(signal))
        });
        self.recorder.record(sample.at, in_use, config.sampling.history);
        self.usage.observe(sample, role, &self.latest);
        self.doubt.observe(sample);
        for (signal, window) in &mut self.windows {
            if let Some(value) = sample.readings.value(*signal) {
                window.push(sample.at, value, config.sampling.window);
            }
        }
        let Self { latest, usage, doubt, .. } = self;
        if let Some((activity, reach)) =
            (Signs { sample, latest, usage, doubt, instances }).judge(config)
        {
            let had_begun = self.idle_clock.has_begun();
            self.idle_clock.observe(sample.at, activity, reach);
            if !had_begun && activity == Activity::Inactive {
                self.idle_clock.stretch =
                    stretches.take(|| self.name(), sample.at).unwrap_or_default();
            }
        }

        let subject = || FlagSubject::Gpu(self.info.clone(), self.mig.as_ref().map(|mig| mig.id));
        events.extend(self.idle_flag.update(
            sample.at,
            self.idle_clock.stretch,
            config.idle.after,
            subject,
        ));
        if self.mig.is_none() {
            let is_active = self.idle_clock.activity(sample.at) == Activity::Active;
            self.rules.observe(sample, is_active, config, &mut |kind, verdict| {
                if let Some(verdict) = verdict {
                    anomalies.judge(
                        sample.at,
                        &Component::Gpu(self.info.uuid.clone()),
                        kind.into(),
                        verdict,
                        &config.health,
                    );
                }
            });
        }
    }

    /// The sample with its energy put right, if that needs it.
    pub(super) fn correct_energy(&mut self, sample: &Sample) -> Option<Sample> {
        if let Some(watts) = sample.readings.value(Signal::PowerLimit) {
            self.energy.observe_limit(watts);
        }
        let raw_joules = sample.readings.value(Signal::Energy)?;
        let joules = self.energy.observe(sample.at, raw_joules, sample.pace.period(Signal::Energy));
        if joules == Ok(raw_joules) {
            return None;
        }
        let mut corrected = sample.clone();
        corrected.readings.set(Signal::Energy, joules);
        Some(corrected)
    }

    pub(super) fn address(&self) -> Option<PciAddress> {
        PciAddress::parse(self.info.pci_bus_id.as_deref()?)
    }

    /// Unlike an instance's key, this is never another's.
    pub(super) fn name(&self) -> String {
        self.mig.as_ref().map_or_else(|| self.info.uuid.clone(), |mig| mig.uuids.join(","))
    }

    /// The GPU or that source has gone, so what it last said no longer holds.
    pub(super) fn fail(&mut self, role: DriverRole) {
        self.latest.forget(role);
    }

    pub(super) fn value(
        &self,
        signal: Signal,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<f64> {
        self.latest.value(signal, now, sampling)
    }

    pub(super) fn is_denied(&self, signal: Signal) -> bool {
        self.latest.failure(signal) == Some(Unknown::Denied)
    }

    pub(super) fn is_up(&self, now: Duration, sampling: &SamplingSettings) -> bool {
        self.latest.is_up(now, sampling)
    }

    pub(super) fn activity(&self, now: Duration, sampling: &SamplingSettings) -> Activity {
        if self.latest.is_up(now, sampling) {
            self.idle_clock.activity(now)
        } else {
            Activity::Unknown
        }
    }

    pub(super) fn fresh_processes(
        &self,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<&Arc<[OwnedProcess]>> {
        let (at, processes) = self.processes.as_ref()?;
        let (_, period) = self.latest.with_period(Signal::ComputeProcesses, now, sampling)?;
        (now.saturating_sub(*at) <= period + sampling.stale_after).then_some(processes)
    }

    pub(super) fn totals(&self) -> GpuTotals {
        GpuTotals {
            busy_seconds: self.usage.busy.total,
            energy_joules: self.usage.energy.total,
            longest_inactive: self.idle_clock.longest,
        }
    }

    pub(super) fn snapshot(&self, now: Duration, config: &Config) -> GpuSnapshot {
        let sampling = &config.sampling;
        let mut readings = self.latest.all(now, sampling);
        self.usage.carry_traffic(&mut readings);
        let up = self.is_up(now, sampling);
        let [utilization_window, power_window, memory_window] =
            self.windows.each_ref().map(|(signal, window)| {
                readings.value(*signal).map(|_| window.span(now, sampling.window))
            });
        let inactive_for = self.idle_clock.stretch;
        GpuSnapshot {
            key: self.mig.as_ref().map_or_else(
                || self.info.uuid.clone(),
                |mig| instance_key(&self.info.uuid, mig.id),
            ),
            allocated: None,
            time: None,
            price: None,
            info: self.info.clone(),
            mig: self.mig.clone(),
            instances: Vec::new(),
            up,
            error: None,
            pace: up.then_some(self.latest.pace),
            xids: self.xids.counts(now),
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
            anomalies: Vec::new(),
            misuse: Default::default(),
            rhythm: self.usage.rhythm(),
            history: self.recorder.tape.clone(),
            processes: self.fresh_processes(now, sampling).cloned(),
            readings,
        }
    }
}
