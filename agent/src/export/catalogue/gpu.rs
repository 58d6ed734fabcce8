//! The series of each GPU. None carries an owner, so they do not churn with jobs.

use std::collections::BTreeSet;

use gpuwarden_engine::{Anomaly, GpuSnapshot, Stats, WindowValues};
use gpuwarden_sampler::Signal::{self, *};
use gpuwarden_sampler::ThrottleReason;

use super::{Emit, Metric};

fn window(span: &Option<WindowValues>, emit: Emit) {
    let Some(Stats { min, mean, p50, p95, max }) = span.as_ref().and_then(WindowValues::stats)
    else {
        return;
    };
    for (stat, value) in [("min", min), ("mean", mean), ("p50", p50), ("p95", p95), ("max", max)] {
        emit(&[stat], Some(value));
    }
}

pub(super) fn engines(gpu: &GpuSnapshot, emit: Emit) {
    let names = ["graphics", "sm", "occupancy", "tensor", "dram", "fp64", "fp32", "fp16"];
    for (name, &signal) in names.into_iter().zip(Signal::ENGINES) {
        emit(&[name], gpu.readings.value(signal));
    }
}

pub(super) const METRICS: &[Metric<GpuSnapshot>] = &[
    Metric {
        name: "gpu_info",
        labels: &[
            "model",
            "pci_bus_id",
            "minor",
            "serial",
            "driver_version",
            "numa_node",
            "unified_memory",
        ],
        help: "Always 1. A GPU once seen stays listed. One that fails before it tells its UUID has only the gpu label.",
        read: |gpu, emit| {
            let (info, minor) = (&gpu.info, gpu.info.minor.map(|minor| minor.to_string()));
            let numa = info.numa_node.map(|node| node.to_string());
            let unified = info.unified_memory.map(|unified| unified.to_string());
            let labels = [
                &info.model,
                &info.pci_bus_id,
                &minor,
                &info.serial,
                &info.driver_version,
                &numa,
                &unified,
            ];
            emit(&labels.map(|label| label.as_deref().unwrap_or_default()), Some(1.0));
        },
    },
    Metric {
        name: "gpu_up",
        labels: &[],
        help: "1 while the GPU's readings are fresh. At 0 they are all left out.",
        read: |gpu, emit| emit(&[], Some(gpu.up.into())),
    },
    Metric {
        name: "gpu_sample_age_seconds",
        labels: &[],
        help: "Time since the GPU last gave a reading.",
        read: |gpu, emit| emit(&[], gpu.sample_age.map(|age| age.as_secs_f64())),
    },
    Metric {
        name: "gpu_sample_interval_seconds",
        labels: &["reading"],
        help: "Time between readings of utilization and of ecc counts. It stretches when the driver is slow.",
        read: |gpu, emit| {
            for (reading, signal) in [("utilization", Utilization), ("ecc", EccCorrected)] {
                emit(&[reading], gpu.pace.map(|pace| pace.period(signal).as_secs_f64()));
            }
        },
    },
    Metric {
        name: "gpu_sharing_mode",
        labels: &["mode"],
        help: "1, present only while the GPU is shared by mig, has mps clients, or is or hosts a vgpu.",
        read: |gpu, emit| {
            let is_on = |own: &GpuSnapshot, signal| own.readings.value(signal) > Some(0.0);
            let mps = [gpu].into_iter().chain(&gpu.instances).any(|own| is_on(own, MpsProcesses));
            let vgpu = gpu.up && gpu.info.vgpu == Some(true);
            for (mode, on) in [("mig", is_on(gpu, MigMode)), ("mps", mps), ("vgpu", vgpu)] {
                emit(&[mode], on.then_some(1.0));
            }
        },
    },
    latest!("gpu_utilization_ratio", Utilization, "Share of time in which a kernel ran."),
    Metric {
        name: "gpu_utilization_window_ratio",
        labels: &["stat"],
        help: "The min, mean, p50, p95 and max of utilization over every sample in the window.",
        read: |gpu, emit| window(&gpu.utilization_window, emit),
    },
    Metric {
        name: "gpu_busy_seconds_total",
        labels: &[],
        help: "Utilization integrated over time. Its rate is the mean utilization.",
        read: |gpu, emit| emit(&[], gpu.busy_seconds),
    },
    Metric {
        name: "gpu_engine_active_ratio",
        labels: &["engine"],
        help: "Profiling counters, as means over about a second: graphics, sm, occupancy, tensor, dram, fp64, fp32 and fp16.",
        read: engines,
    },
    latest!("gpu_pcie_bytes_total", "direction": ["tx" => PcieTx, "rx" => PcieRx], "Bytes over PCIe while the agent watched, tx from the GPU and rx to it."),
    latest!("gpu_nvlink_bytes_total", "direction": ["tx" => NvlinkTx, "rx" => NvlinkRx], "The same over all NVLinks."),
    latest!("gpu_encoder_utilization_ratio", Encoder, "Utilization of the video encoder."),
    latest!("gpu_decoder_utilization_ratio", Decoder, "Utilization of the video decoder."),
    latest!(
        "gpu_memory_utilization_ratio",
        MemoryUtilization,
        "Share of time in which memory was read or written."
    ),
    latest!(
        "gpu_memory_used_bytes",
        MemoryUsed,
        "Memory in use. Before driver 510 this includes the driver's reserve."
    ),
    Metric {
        name: "gpu_memory_used_window_bytes",
        labels: &["stat"],
        help: "The min, mean, p50, p95 and max of memory in use over every sample in the window.",
        read: |gpu, emit| window(&gpu.memory_window, emit),
    },
    latest!("gpu_memory_total_bytes", MemoryTotal, "Memory installed."),
    latest!(
        "gpu_power_watts",
        Power,
        "Instant power draw, or the driver's average where it has no instant reading."
    ),
    Metric {
        name: "gpu_power_window_watts",
        labels: &["stat"],
        help: "The min, mean, p50, p95 and max of power over every sample in the window.",
        read: |gpu, emit| window(&gpu.power_window, emit),
    },
    latest!("gpu_power_limit_watts", PowerLimit, "The enforced power limit."),
    Metric {
        name: "gpu_energy_joules_total",
        labels: &[],
        help: "The board's energy since the driver loaded, or power integrated over time where it has no counter. A rise beyond its power limit is left out.",
        read: |gpu, emit| emit(&[], gpu.energy_joules),
    },
    latest!("gpu_temperature_celsius", "sensor": ["gpu" => Temperature, "memory" => MemoryTemperature], "Temperature of the gpu and of its memory."),
    latest!("gpu_clock_hertz", "clock": ["sm" => SmClock, "memory" => MemoryClock], "Present sm and memory clocks."),
    Metric {
        name: "gpu_throttled",
        labels: &["reason"],
        help: "1, present only while the clocks are held down for this reason.",
        read: |gpu, emit| {
            let Some(mask) = gpu.readings.value(ThrottleReasons) else { return };
            for reason in ThrottleReason::ALL.iter().filter(|reason| reason.is_in(mask)) {
                emit(&[reason.name()], Some(1.0));
            }
        },
    },
    Metric {
        name: "gpu_throttle_seconds_total",
        labels: &["reason"],
        help: "Time with the clocks held down by power_cap, hw_slowdown, sync_boost, sw_thermal, hw_thermal or power_brake. Sampled where the driver has no counter.",
        read: |gpu, emit| {
            for (reason, seconds) in &gpu.throttle_seconds {
                emit(&[reason.name()], Some(*seconds));
            }
        },
    },
    latest!("gpu_ecc_errors_total", "type": ["corrected" => EccCorrected, "uncorrected" => EccUncorrected], "Memory errors, corrected and uncorrected, since the driver loaded."),
    latest!("gpu_ecc_lifetime_errors_total", "type": ["corrected" => LifetimeEccCorrected, "uncorrected" => LifetimeEccUncorrected], "Memory errors, corrected and uncorrected, over the board's life."),
    Metric {
        name: "gpu_idle",
        labels: &[],
        help: "1 after idle.after without activity. Absent while activity is unknown.",
        read: |gpu, emit| emit(&[], gpu.idleness.map(|idleness| idleness.idle.into())),
    },
    Metric {
        name: "gpu_inactive_duration_seconds",
        labels: &[],
        help: "The present stretch without activity.",
        read: |gpu, emit| {
            emit(&[], gpu.idleness.map(|idleness| idleness.inactive_for.as_secs_f64()))
        },
    },
    Metric {
        name: "gpu_health",
        labels: &[],
        help: "0 good, 1 warning, 2 critical. Absent for an unreadable GPU with nothing raised.",
        read: |gpu, emit| emit(&[], gpu.health().map(f64::from)),
    },
    Metric {
        name: "gpu_anomaly",
        labels: &["kind", "severity"],
        help: "1, present only while the anomaly is raised.",
        read: |gpu, emit| labels(&gpu.anomalies).iter().for_each(|own| emit(own, Some(1.0))),
    },
];

/// Several Xids are one kind.
pub(super) fn labels(anomalies: &[Anomaly]) -> BTreeSet<[&'static str; 2]> {
    anomalies.iter().map(|own| [own.rule.kind().as_str(), own.severity.as_str()]).collect()
}
