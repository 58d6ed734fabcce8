//! The series of each MIG instance. Its board's are not repeated.

use gpuwarden_engine::GpuSnapshot;
use gpuwarden_sampler::Signal::*;

use super::Metric;

pub(super) const METRICS: &[Metric<GpuSnapshot>] = &[
    Metric {
        name: "gpu_mig_info",
        labels: &["profile", "mig_uuid"],
        help: "Always 1, while the instance exists. With several compute instances, mig_uuid lists theirs with commas.",
        read: |instance, emit| {
            let Some(mig) = &instance.mig else { return };
            emit(&[mig.profile.as_deref().unwrap_or_default(), &mig.uuids.join(",")], Some(1.0));
        },
    },
    latest!("gpu_mig_memory_used_bytes", MemoryUsed, "The instance's memory in use."),
    latest!("gpu_mig_memory_total_bytes", MemoryTotal, "The instance's memory."),
    Metric {
        name: "gpu_mig_engine_active_ratio",
        labels: &["engine"],
        help: "As gpu_engine_active_ratio. Before Hopper it needs dcgm.profiling.",
        read: super::gpu::engines,
    },
    Metric {
        name: "gpu_mig_allocated",
        labels: &[],
        help: "As gpu_allocated.",
        read: |instance, emit| emit(&[], instance.allocated.map(f64::from)),
    },
    Metric {
        name: "gpu_mig_idle",
        labels: &[],
        help: "As gpu_idle.",
        read: |instance, emit| emit(&[], instance.idleness.map(|own| own.idle.into())),
    },
    Metric {
        name: "gpu_mig_inactive_duration_seconds",
        labels: &[],
        help: "As gpu_inactive_duration_seconds.",
        read: |instance, emit| {
            emit(&[], instance.idleness.map(|own| own.inactive_for.as_secs_f64()))
        },
    },
];
