//! The series of each job. They go when its last GPU process does.

use super::Metric;
use crate::engine::{JobGpu, JobSnapshot};

fn instance(gpu: &JobGpu) -> String {
    gpu.mig_instance.map(|id| id.to_string()).unwrap_or_default()
}

pub(super) const METRICS: &[Metric<JobSnapshot>] = &[
    Metric {
        name: "gpu_job_info",
        labels: &["gpu", "uuid", "mig_instance", "user"],
        help: "1 for each GPU or MIG instance on which the job has a process.",
        read: |job, emit| {
            for gpu in &job.gpus {
                let user = gpu.user.as_deref().unwrap_or_default();
                emit(
                    &[&gpu.info.index.to_string(), &gpu.info.uuid, &instance(gpu), user],
                    Some(1.0),
                );
            }
        },
    },
    Metric {
        name: "gpu_job_memory_used_bytes",
        labels: &["gpu", "uuid", "mig_instance"],
        help: "GPU memory held by the job's processes.",
        read: |job, emit| {
            for gpu in &job.gpus {
                let bytes = gpu.memory_bytes.map(|bytes| bytes as f64);
                emit(&[&gpu.info.index.to_string(), &gpu.info.uuid, &instance(gpu)], bytes);
            }
        },
    },
    Metric {
        name: "gpu_job_idle",
        labels: &[],
        help: "1 after idle.after without activity on any of the job's GPUs. Absent while that is unknown.",
        read: |job, emit| emit(&[], job.idleness.map(|idleness| idleness.idle.into())),
    },
    Metric {
        name: "gpu_job_inactive_duration_seconds",
        labels: &[],
        help: "The job's present stretch without activity.",
        read: |job, emit| {
            emit(&[], job.idleness.map(|idleness| idleness.inactive_for.as_secs_f64()))
        },
    },
];
