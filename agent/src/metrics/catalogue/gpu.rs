//! The series of each GPU. None carries an owner, so they do not churn with jobs.

use std::collections::BTreeSet;

use gpuwarden_engine::{Anomaly, GpuSnapshot, Stats, WindowValues};
use gpuwarden_sampler::Signal::{self, *};
use gpuwarden_sampler::ThrottleReason;

use super::metric::{Emit, Metric, latest};

fn window(values: &Option<WindowValues>, emit: Emit) {
    let Some(Stats { min, mean, p50, p95, max }) = values.as_ref().and_then(WindowValues::stats)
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
        help: "Identifies a GPU by its labels, and is always 1. A GPU stays listed once it has been seen, and one that fails before it reports its UUID has only the gpu label.",
        read: |gpu, emit| {
            let info = &gpu.info;
            let minor = info.minor.map(|minor| minor.to_string());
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
        help: "1 if the GPU's readings are up to date. At 0 the GPU cannot be read, and all its readings are left out.",
        read: |gpu, emit| emit(&[], Some(gpu.up.into())),
    },
    Metric {
        name: "gpu_sample_age_seconds",
        labels: &[],
        help: "Time since the GPU last returned a reading.",
        read: |gpu, emit| emit(&[], gpu.sample_age.map(|age| age.as_secs_f64())),
    },
    Metric {
        name: "gpu_sample_interval_seconds",
        labels: &["reading"],
        help: "Time between two readings of the GPU's utilization, or of its ECC error counts. It grows when the driver is slow.",
        read: |gpu, emit| {
            for (reading, signal) in [("utilization", Utilization), ("ecc", EccCorrected)] {
                emit(&[reading], gpu.pace.map(|pace| pace.period(signal).as_secs_f64()));
            }
        },
    },
    Metric {
        name: "gpu_sharing_mode",
        labels: &["mode"],
        help: "1 if the GPU is split into MIG instances (mig), has MPS clients (mps), or is or hosts a virtual GPU (vgpu). The series is absent otherwise.",
        read: |gpu, emit| {
            let is_on = |device: &GpuSnapshot, signal| device.readings.value(signal) > Some(0.0);
            let mps = is_on(gpu, MpsProcesses)
                || gpu.instances.iter().any(|instance| is_on(instance, MpsProcesses));
            let vgpu = gpu.up && gpu.info.vgpu == Some(true);
            for (mode, on) in [("mig", is_on(gpu, MigMode)), ("mps", mps), ("vgpu", vgpu)] {
                emit(&[mode], on.then_some(1.0));
            }
        },
    },
    latest!(
        "gpu_utilization_ratio",
        Utilization,
        "Fraction of the time, from 0 to 1, in which a kernel was running on the GPU."
    ),
    Metric {
        name: "gpu_utilization_window_ratio",
        labels: &["stat"],
        help: "GPU utilization from 0 to 1, as the min, mean, p50, p95 and max of all recent samples. The sampling.window setting says how far back they go.",
        read: |gpu, emit| window(&gpu.utilization_window, emit),
    },
    Metric {
        name: "gpu_busy_seconds_total",
        labels: &[],
        help: "Time in which a kernel was running on the GPU. The rate of this counter is the GPU's mean utilization.",
        read: |gpu, emit| emit(&[], gpu.busy_seconds),
    },
    Metric {
        name: "gpu_engine_active_ratio",
        labels: &["engine"],
        help: "How busy each part of the GPU was over about the last second, from 0 to 1. The engine label is graphics, sm, occupancy, tensor, dram, fp64, fp32 or fp16.",
        read: engines,
    },
    latest!("gpu_pcie_bytes_total", "direction": ["tx" => PcieTx, "rx" => PcieRx], "Bytes that the GPU has sent (tx) and received (rx) over PCIe while gpuwarden was watching."),
    latest!("gpu_nvlink_bytes_total", "direction": ["tx" => NvlinkTx, "rx" => NvlinkRx], "Bytes that the GPU has sent (tx) and received (rx) over all its NVLinks while gpuwarden was watching."),
    latest!(
        "gpu_encoder_utilization_ratio",
        Encoder,
        "Utilization of the GPU's video encoder, from 0 to 1."
    ),
    latest!(
        "gpu_decoder_utilization_ratio",
        Decoder,
        "Utilization of the GPU's video decoder, from 0 to 1."
    ),
    latest!(
        "gpu_memory_utilization_ratio",
        MemoryUtilization,
        "Fraction of the time, from 0 to 1, in which GPU memory was being read or written. It does not say how full the memory is."
    ),
    latest!(
        "gpu_memory_used_bytes",
        MemoryUsed,
        "GPU memory in use. With drivers older than 510, this includes the memory that the driver reserves."
    ),
    Metric {
        name: "gpu_memory_used_window_bytes",
        labels: &["stat"],
        help: "GPU memory in use, as the min, mean, p50, p95 and max of all recent samples. The sampling.window setting says how far back they go.",
        read: |gpu, emit| window(&gpu.memory_window, emit),
    },
    latest!("gpu_memory_total_bytes", MemoryTotal, "Memory installed on the GPU."),
    latest!(
        "gpu_power_watts",
        Power,
        "Power that the GPU is drawing now. If the driver has no instant reading, this is the driver's average."
    ),
    Metric {
        name: "gpu_power_window_watts",
        labels: &["stat"],
        help: "Power drawn by the GPU, as the min, mean, p50, p95 and max of all recent samples. The sampling.window setting says how far back they go.",
        read: |gpu, emit| window(&gpu.power_window, emit),
    },
    latest!("gpu_power_limit_watts", PowerLimit, "The power limit that is enforced on the GPU."),
    Metric {
        name: "gpu_energy_joules_total",
        labels: &[],
        help: "Energy that the GPU has used since the driver loaded, or its power summed over time if it has no energy counter. A jump that its power limit makes impossible is not counted.",
        read: |gpu, emit| emit(&[], gpu.energy_joules),
    },
    latest!("gpu_temperature_celsius", "sensor": ["gpu" => Temperature, "memory" => MemoryTemperature], "Temperature of the GPU chip (gpu) and of its memory (memory)."),
    latest!("gpu_clock_hertz", "clock": ["sm" => SmClock, "memory" => MemoryClock], "Current clock speed of the GPU's multiprocessors (sm) and of its memory (memory)."),
    Metric {
        name: "gpu_throttled",
        labels: &["reason"],
        help: "1 if the GPU's clocks are being held down for the reason in the label. The series is absent otherwise.",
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
        help: "Time in which the GPU's clocks were held down, by reason: power_cap, hw_slowdown, sync_boost, sw_thermal, hw_thermal or power_brake. Where the driver has no counter, it is estimated from samples.",
        read: |gpu, emit| {
            for (reason, seconds) in &gpu.throttle_seconds {
                emit(&[reason.name()], Some(*seconds));
            }
        },
    },
    latest!("gpu_ecc_errors_total", "type": ["corrected" => EccCorrected, "uncorrected" => EccUncorrected], "Corrected and uncorrected errors in the GPU's memory since the driver loaded."),
    latest!("gpu_ecc_lifetime_errors_total", "type": ["corrected" => LifetimeEccCorrected, "uncorrected" => LifetimeEccUncorrected], "Corrected and uncorrected errors in the GPU's memory over the GPU's whole life."),
    Metric {
        name: "gpu_idle",
        labels: &[],
        help: "1 if the GPU has done no work for as long as the idle.after setting. The series is absent while its activity is unknown.",
        read: |gpu, emit| emit(&[], gpu.idleness.map(|idleness| idleness.idle.into())),
    },
    Metric {
        name: "gpu_inactive_duration_seconds",
        labels: &[],
        help: "How long the GPU has now gone without doing work. It is 0 while the GPU is working.",
        read: |gpu, emit| {
            emit(&[], gpu.idleness.map(|idleness| idleness.inactive_for.as_secs_f64()))
        },
    },
    Metric {
        name: "gpu_health",
        labels: &[],
        help: "The GPU's health: 0 is good, 1 is a warning and 2 is critical. The series is absent if the GPU cannot be read and has no known fault.",
        read: |gpu, emit| emit(&[], gpu.health().map(f64::from)),
    },
    Metric {
        name: "gpu_anomaly",
        labels: &["kind", "severity"],
        help: "1 if the GPU shows the sign of a fault or of misuse that the kind label names. The series is absent otherwise.",
        read: |gpu, emit| {
            for labels in anomaly_labels(&gpu.anomalies) {
                emit(&labels, Some(1.0));
            }
        },
    },
];

/// The kind and severity of each anomaly. Several Xids are of one kind, and make one series.
pub(super) fn anomaly_labels(anomalies: &[Anomaly]) -> BTreeSet<[&'static str; 2]> {
    anomalies
        .iter()
        .map(|anomaly| [anomaly.rule.kind().as_str(), anomaly.severity.as_str()])
        .collect()
}
