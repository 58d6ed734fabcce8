//! The rules that judge one board by its own readings.

use std::time::Duration;

use gpuwarden_sampler::Signal::{self, *};
use gpuwarden_sampler::{Readings, Sample};
use humantime::format_duration;

use super::Severity::{Critical, Warning};
use super::ecc_rate::EccRate;
use super::trend::Trend;
use super::uncorrected::{CONTAINED_XID, Uncorrected};
use super::{Kind, Verdict};
use crate::config::Config;
use crate::engine::GpuSnapshot;

/// DCGM's limits on link errors are for this span.
const LINK_WINDOW: Duration = Duration::from_mins(1);
const CRC_ERRORS_PER_SECOND: f64 = 100.0;
/// By generation, from the first.
const PCIE_REPLAYS_PER_LANE: [f64; 6] = [0.15, 0.3, 0.48, 0.96, 1.92, 3.84];

/// The share of a GPU's memory by which its use must grow in each half of the window.
const GROWTH: f64 = 0.001;

/// The utilization, and that of memory, of a kernel that only waits.
const SPINNING: f64 = 0.95;
const NO_TRAFFIC: f64 = 0.02;

#[rustfmt::skip]
const FLAGS: [(Kind, Signal, &str); 3] = [
    (Kind::RowRemapFailed, RemapFailed, "the driver could not remap a row of memory"),
    (Kind::SramThreshold, SramThresholdExceeded, "uncorrected SRAM errors have passed NVIDIA's limit"),
    (Kind::MemoryUnrepairable, MemoryUnrepairable, "the driver calls the memory unrepairable"),
];

#[derive(Default)]
pub(crate) struct Rules {
    pub(crate) ecc_rate: EccRate,
    pub(crate) uncorrected: Uncorrected,
    pub(crate) most_links_up: f64,
    /// Whether the link has been narrow under load, and has not been wide since.
    is_narrow: bool,
    spinning_since: Option<Duration>,
    throttled: [Trend; 3],
    pcie_replays: Trend,
    link_errors: [Trend; 4],
    memory_used: Trend,
}

type Say<'a> = &'a mut dyn FnMut(Kind, Option<Verdict>);

impl Rules {
    /// The rules that must see every reading.
    pub(in crate::engine) fn observe(
        &mut self,
        sample: &Sample,
        is_active: bool,
        config: &Config,
        say: Say,
    ) {
        let value = |signal| sample.readings.value(signal);
        say(
            Kind::EccRate,
            value(EccCorrected)
                .and_then(|count| self.ecc_rate.observe(sample.at, count, &config.health)),
        );
        value(EccUncorrected)
            .into_iter()
            .for_each(|count| self.uncorrected.observe(sample.at, count));
        say(Kind::EccUncorrected, self.uncorrected.judge(sample.at, &config.health));
        if let Some((width, most)) = value(PcieWidth).zip(value(PcieMaxWidth)) {
            self.is_narrow = width < most && (is_active || self.is_narrow);
        }
        if value(Utilization).is_some_and(|own| own <= SPINNING)
            || value(MemoryUtilization) > Some(NO_TRAFFIC)
        {
            self.spinning_since = None;
        }
    }

    pub(in crate::engine) fn xid(&mut self, at: Duration, code: u32) {
        if code == CONTAINED_XID {
            self.uncorrected.contained(at);
        }
    }

    /// The errors so far no longer count.
    pub(in crate::engine) fn acknowledge(&mut self) {
        self.ecc_rate.forget_rises();
        self.uncorrected.forget_rise();
    }

    /// The driver may be replaced meanwhile, so the next readings are new baselines.
    pub(in crate::engine) fn pause(&mut self) {
        (self.ecc_rate.baseline, self.uncorrected.baseline) = (None, None);
    }

    pub(in crate::engine) fn judge(
        &mut self,
        now: Duration,
        gpu: &GpuSnapshot,
        config: &Config,
        say: Say,
    ) {
        let (value, rules) = (|signal| gpu.readings.value(signal), &config.health);
        say(Kind::EccRate, self.ecc_rate.age(now, rules));
        say(Kind::EccUncorrected, self.uncorrected.judge(now, rules));
        for (kind, signal, evidence) in FLAGS {
            say(
                kind,
                value(signal).map(|flag| Verdict::of(Critical, flag == 1.0, || evidence.into())),
            );
        }
        let retired = value(RetiredCorrected).zip(value(RetiredUncorrected)).map(|(a, b)| a + b);
        say(
            Kind::RetiredPages,
            retired.map(|pages| {
                Verdict::of(Critical, pages >= f64::from(rules.retired_pages), || {
                    format!("{pages} pages are retired; the limit is {}", rules.retired_pages)
                })
            }),
        );
        say(Kind::RecoveryAction, value(RecoveryAction).map(recovery_action));

        let warn = |holds: Option<bool>, evidence: &str| {
            holds.map(|holds| Verdict::of(Warning, holds, || evidence.into()))
        };
        let pending = value(RemapPending).or(value(RetirementPending));
        say(
            Kind::RowRemapPending,
            warn(pending.map(|flag| flag == 1.0), "a repair of memory waits for a reset"),
        );
        say(
            Kind::EccDisabled,
            warn(
                value(EccEnabled).map(|flag| flag == 0.0),
                "ECC is off, so memory errors go unseen",
            ),
        );
        say(
            Kind::FabricUnhealthy,
            warn(
                value(FabricHealth).map(|own| own == 2.0),
                "the driver calls the NVLink fabric unhealthy",
            ),
        );

        let [thermal, brake] = self.throttling(now, gpu, config);
        say(Kind::ThermalThrottle, thermal);
        say(Kind::PowerBrake, brake);
        say(Kind::PcieDegraded, self.pcie(now, &gpu.readings));
        say(Kind::NvlinkDegraded, self.nvlink(now, &gpu.readings));
        say(Kind::MemoryPressure, self.memory(now, &gpu.readings, config));
        say(Kind::Stalled, self.stall(now, &gpu.readings, rules.stalled_after));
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

    fn pcie(&mut self, now: Duration, readings: &Readings) -> Option<Verdict> {
        let replays =
            self.pcie_replays.observe(now, readings.value(PcieReplays), LINK_WINDOW).gain();
        let (width, most) = (readings.value(PcieWidth)?, readings.value(PcieMaxWidth)?);
        if self.is_narrow {
            return Some(Verdict::Holds(
                Warning,
                format!("{width} of {most} lanes are in use under load"),
            ));
        }
        let generation =
            (readings.value(PcieMaxGeneration)? as usize).clamp(1, PCIE_REPLAYS_PER_LANE.len());
        let (replays, limit) = (replays?, (most * PCIE_REPLAYS_PER_LANE[generation - 1]).ceil());
        Some(Verdict::of(Warning, replays > limit, || {
            format!("{replays} replays within a minute; the limit is {limit}")
        }))
    }

    fn nvlink(&mut self, now: Duration, readings: &Readings) -> Option<Verdict> {
        let crc = CRC_ERRORS_PER_SECOND * LINK_WINDOW.as_secs_f64();
        let limits = [
            (NvlinkReplays, "replays", 1.0),
            (NvlinkRecoveries, "recoveries", 1.0),
            (NvlinkFlitErrors, "CRC errors", crc),
            (NvlinkDataErrors, "CRC errors", crc),
        ];
        let mut evidence = None;
        for (trend, (signal, what, limit)) in self.link_errors.iter_mut().zip(limits) {
            if let Some(count) = trend
                .observe(now, readings.value(signal), LINK_WINDOW)
                .gain()
                .filter(|&own| own >= limit)
            {
                evidence = Some(format!("{count} {what} within a minute"));
            }
        }
        if let Some(up) = readings.value(NvlinksUp) {
            // MIG mode turns the links off.
            self.most_links_up =
                if readings.value(MigMode) == Some(1.0) { up } else { self.most_links_up.max(up) };
            if up < self.most_links_up {
                evidence = Some(format!("{up} links are up, where {} were", self.most_links_up));
            }
        }
        evidence
            .map(|own| Verdict::Holds(Warning, own))
            .or(readings.value(NvlinksUp).map(|_| Verdict::Absent))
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

fn recovery_action(code: f64) -> Verdict {
    let (severity, what) = match code as u32 {
        0 => return Verdict::Absent,
        1 => (Critical, "a reset of the GPU"),
        2 | 7 => (Critical, "a reboot"),
        3 => (Warning, "a drain of peer traffic"),
        4 => (Critical, "a drain and a reset"),
        5 => (Warning, "a recovery of the IMEX domain"),
        6 => (Critical, "a reset of the bus"),
        _ => (Warning, "an action that is new to us"),
    };
    Verdict::Holds(severity, format!("the driver asks for {what} (code {code})"))
}
