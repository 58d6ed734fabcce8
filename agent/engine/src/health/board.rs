//! The rules that judge one board by its own readings.

use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_model::rule::AnomalyKind;
use gpuwarden_sampler::Signal::{self, *};
use gpuwarden_sampler::{Readings, Sample};
use humantime::format_duration;

use super::Severity::{Critical, Warning};
use super::ecc_rate::EccRate;
use super::nvlink::Nvlinks;
use super::pcie::PcieLink;
use super::timers::Timers;
use super::trend::Trend;
use super::uncorrected::{CONTAINED_XID, Uncorrected};
use super::{Severity, Verdict};
use crate::GpuSnapshot;

/// The share of a GPU's memory by which its use must grow in each half of the window.
const GROWTH: f64 = 0.001;

/// The utilization, and that of memory, of a kernel that only waits.
const SPINNING: f64 = 0.95;
const NO_TRAFFIC: f64 = 0.02;

#[rustfmt::skip]
const FLAGS: [(AnomalyKind, Signal, &str); 3] = [
    (AnomalyKind::RowRemapFailed, RemapFailed, "the driver could not remap a row of memory"),
    (AnomalyKind::SramThreshold, SramThresholdExceeded, "uncorrected SRAM errors have passed NVIDIA's limit"),
    (AnomalyKind::MemoryUnrepairable, MemoryUnrepairable, "the driver calls the memory unrepairable"),
];

#[derive(Default)]
pub struct Rules {
    pub ecc_rate: EccRate,
    pub uncorrected: Uncorrected,
    pub nvlinks: Nvlinks,
    pub pcie: PcieLink,
    /// The retired pages when that fault was accepted.
    pub accepted_retired_pages: Option<f64>,
    spinning_since: Option<Duration>,
    throttled: [Trend; 3],
    memory_used: Trend,
}

/// What the rules need to know of the node around a board.
pub struct Surroundings {
    pub slot_width: Option<u32>,
    pub usual_links_up: Option<f64>,
}

type Say<'a> = &'a mut dyn FnMut(AnomalyKind, Option<Verdict>);

impl Rules {
    /// The rules that must see every reading.
    pub(crate) fn observe(&mut self, sample: &Sample, is_active: bool, config: &Config, say: Say) {
        let value = |signal| sample.readings.value(signal);
        say(
            AnomalyKind::EccRate,
            value(EccCorrected)
                .and_then(|count| self.ecc_rate.observe(sample.at, count, &config.health)),
        );
        value(EccUncorrected)
            .into_iter()
            .for_each(|count| self.uncorrected.observe(sample.at, count));
        say(AnomalyKind::EccUncorrected, self.uncorrected.judge(sample.at, &config.health));
        self.pcie.observe(sample, is_active);
        self.nvlinks.observe(sample);
        if value(Utilization).is_some_and(|own| own <= SPINNING)
            || value(MemoryUtilization) > Some(NO_TRAFFIC)
        {
            self.spinning_since = None;
        }
    }

    pub(crate) fn xid(&mut self, at: Duration, code: u32) {
        if code == CONTAINED_XID {
            self.uncorrected.contained(at);
        }
    }

    /// The errors so far no longer count.
    pub(crate) fn acknowledge(&mut self) {
        self.ecc_rate.forget_rises();
        self.uncorrected.forget_rise();
    }

    /// The driver may be replaced meanwhile, so the next readings are new baselines.
    pub(crate) fn pause(&mut self) {
        (self.ecc_rate.baseline, self.uncorrected.baseline) = (None, None);
    }

    pub(crate) fn judge(
        &mut self,
        now: Duration,
        gpu: &GpuSnapshot,
        surroundings: &Surroundings,
        timers: &mut Timers,
        config: &Config,
        say: Say,
    ) {
        let (value, rules) = (|signal| gpu.readings.value(signal), &config.health);
        say(AnomalyKind::EccRate, self.ecc_rate.age(now, rules));
        say(AnomalyKind::EccUncorrected, self.uncorrected.judge(now, rules));
        for (kind, signal, evidence) in FLAGS {
            say(
                kind,
                value(signal).map(|flag| Verdict::of(Critical, flag == 1.0, || evidence.into())),
            );
        }
        say(
            AnomalyKind::RetiredPages,
            retired_pages(&gpu.readings).map(|pages| {
                Verdict::of(Critical, pages >= f64::from(rules.retired_pages), || {
                    format!("{pages} pages are retired; the limit is {}", rules.retired_pages)
                })
            }),
        );

        let warn = |holds: Option<bool>, evidence: &str| {
            holds.map(|holds| Verdict::of(Warning, holds, || evidence.into()))
        };
        let pending = value(RemapPending).or(value(RetirementPending));
        say(
            AnomalyKind::RowRemapPending,
            warn(pending.map(|flag| flag == 1.0), "a repair of memory waits for a reset"),
        );
        say(
            AnomalyKind::EccDisabled,
            warn(
                value(EccEnabled).map(|flag| flag == 0.0),
                "ECC is off, so memory errors go unseen",
            ),
        );
        say(AnomalyKind::FabricUnhealthy, fabric(now, gpu, timers, rules.fabric_grace));

        let [thermal, brake] = self.throttling(now, gpu, config);
        say(AnomalyKind::ThermalThrottle, thermal);
        say(AnomalyKind::PowerBrake, brake);
        say(AnomalyKind::PcieDegraded, self.pcie.judge(&gpu.readings, surroundings.slot_width));
        say(AnomalyKind::NvlinkDegraded, self.nvlinks.judge(gpu, surroundings.usual_links_up));
        say(AnomalyKind::MemoryPressure, self.memory(now, &gpu.readings, config));
        say(AnomalyKind::Stalled, self.stall(now, &gpu.readings, rules.stalled_after));
    }

    fn throttling(
        &mut self,
        now: Duration,
        gpu: &GpuSnapshot,
        config: &Config,
    ) -> [Option<Verdict>; 2] {
        let window = config.sampling.window;
        let mut gains = self
            .throttled
            .iter_mut()
            .zip(["sw_thermal", "hw_thermal", "power_brake"])
            .map(|(trend, name)| {
                let seconds = gpu.throttle_seconds.iter().find(|(reason, _)| reason.name() == name);
                trend.observe(now, seconds.map(|own| own.1), window).gain()
            });
        let thermal = gains.by_ref().take(2).flatten().reduce(f64::max);
        [(thermal, "for heat"), (gains.next().flatten(), "by the power brake")].map(
            |(seconds, why)| {
                let (seconds, limit) =
                    (seconds?, window.as_secs_f64() * config.health.throttled_share);
                Some(Verdict::of(Warning, seconds > limit, || {
                    format!("slowed {why} for {seconds:.1}s within {}", format_duration(window))
                }))
            },
        )
    }

    /// Whether more pages are retired than when that fault was accepted.
    pub(crate) fn outgrows_accepted_pages(
        &mut self,
        readings: &Readings,
        is_accepted: bool,
    ) -> bool {
        if !is_accepted {
            self.accepted_retired_pages = None;
            return false;
        }
        let Some(pages) = retired_pages(readings) else { return false };
        let accepted = self.accepted_retired_pages.unwrap_or(pages);
        self.accepted_retired_pages = Some(accepted);
        pages > accepted
    }

    fn memory(&mut self, now: Duration, readings: &Readings, config: &Config) -> Option<Verdict> {
        let window = config.sampling.window;
        let used = readings
            .value(MemoryUsed)
            .zip(readings.value(MemoryTotal))
            .filter(|own| own.1 > 0.0)
            .map(|(used, total)| used / total);
        let trend = self.memory_used.observe(now, used, window);
        // A server that takes all it needs at its start grows only once.
        let (all, lately) = (trend.gain()?, trend.gain_since(now.saturating_sub(window / 2))?);
        let holds =
            used? > config.health.memory_pressure && lately > GROWTH && all - lately > GROWTH;
        Some(Verdict::of(Warning, holds, || {
            format!(
                "{:.1}% of memory is used, and it is still growing",
                used.unwrap_or_default() * 100.0
            )
        }))
    }

    fn stall(&mut self, now: Duration, readings: &Readings, after: Duration) -> Option<Verdict> {
        let since = self.spinning_since.take();
        let [utilization, memory, watts, limit] =
            [Utilization, MemoryUtilization, Power, PowerLimit].map(|own| readings.value(own));
        let (watts, limit) = (watts?, limit?);
        self.spinning_since =
            (utilization? > SPINNING && memory? <= NO_TRAFFIC && watts < limit / 4.0)
                .then(|| since.unwrap_or(now));
        Some(Verdict::of(
            Warning,
            self.spinning_since.is_some_and(|since| now >= since + after),
            || {
                format!(
                    "fully utilized for {} at {watts:.0} of {limit:.0} W, with no memory traffic",
                    format_duration(after)
                )
            },
        ))
    }
}

fn retired_pages(readings: &Readings) -> Option<f64> {
    Some(readings.value(RetiredCorrected)? + readings.value(RetiredUncorrected)?)
}

fn fabric(
    now: Duration,
    gpu: &GpuSnapshot,
    timers: &mut Timers,
    grace: Duration,
) -> Option<Verdict> {
    const UNHEALTHY: f64 = 2.0;
    const LIMITED: f64 = 3.0;
    let ready = gpu.readings.value(FabricReady);
    let health = gpu.readings.value(FabricHealth);
    ready.or(health)?;
    let part = gpu.part();
    if ready != Some(0.0) && health != Some(UNHEALTHY) {
        timers.reset(&part, AnomalyKind::FabricUnhealthy);
        return Some(Verdict::of(Warning, health == Some(LIMITED), || {
            "the driver says that the NVLink fabric has less bandwidth than it should".into()
        }));
    }

    let is_overdue = timers.advance(now, &part, AnomalyKind::FabricUnhealthy) >= grace;
    if health == Some(UNHEALTHY) {
        let evidence = "the driver calls the NVLink fabric unhealthy".into();
        return Some(Verdict::Holds(Severity::critical_if(is_overdue), evidence));
    }
    // Joining takes a while after every boot and every reset.
    is_overdue.then(|| {
        let evidence =
            format!("it has not joined its NVLink fabric within {}", format_duration(grace));
        Verdict::Holds(Critical, evidence)
    })
}
