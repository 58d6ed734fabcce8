//! The series of each MIG instance. Those of its GPU are not repeated.

use gpuwarden_engine::GpuSnapshot;
use gpuwarden_sampler::Signal::*;

use super::metric::{Metric, latest};

pub(super) const METRICS: &[Metric<GpuSnapshot>] = &[
    Metric {
        name: "gpu_mig_info",
        labels: &["profile", "mig_uuid"],
        help: "Identifies a MIG instance by its labels, and is always 1. If it has several compute instances, mig_uuid lists their UUIDs with commas between.",
        read: |instance, emit| {
            let Some(mig) = &instance.mig else { return };
            emit(&[mig.profile.as_deref().unwrap_or_default(), &mig.uuids.join(",")], Some(1.0));
        },
    },
    latest!("gpu_mig_memory_used_bytes", MemoryUsed, "GPU memory in use in the MIG instance."),
    latest!(
        "gpu_mig_memory_total_bytes",
        MemoryTotal,
        "GPU memory that belongs to the MIG instance."
    ),
    Metric {
        name: "gpu_mig_engine_active_ratio",
        labels: &["engine"],
        help: "How busy each part of the MIG instance was over about the last second, from 0 to 1. GPUs older than Hopper report it only with the dcgm.profiling setting.",
        read: super::gpu::engines,
    },
    Metric {
        name: "gpu_mig_allocated",
        labels: &[],
        help: "1 if a job holds the MIG instance. The series is absent while the scheduler's allocations are unknown.",
        read: |instance, emit| emit(&[], instance.allocated.map(f64::from)),
    },
    Metric {
        name: "gpu_mig_idle",
        labels: &[],
        help: "1 if the MIG instance has done no work for as long as the idle.after setting. The series is absent while its activity is unknown.",
        read: |instance, emit| emit(&[], instance.idleness.map(|idleness| idleness.idle.into())),
    },
    Metric {
        name: "gpu_mig_inactive_duration_seconds",
        labels: &[],
        help: "How long the MIG instance has now gone without doing work. It is 0 while the instance is working.",
        read: |instance, emit| {
            emit(&[], instance.idleness.map(|idleness| idleness.inactive_for.as_secs_f64()))
        },
    },
];
