//! The series of each job that is running.

use gpuwarden_engine::{JobGpu, JobSnapshot};

use super::{Emit, Metric};

/// A series for each of the job's GPUs or instances, with `more` after their labels.
fn each_gpu(job: &JobSnapshot, more: &[&str], value: fn(&JobGpu) -> Option<f64>, emit: Emit) {
    for gpu in &job.gpus {
        let instance = gpu.mig_instance.map(|id| id.to_string()).unwrap_or_default();
        emit(
            &[&[&*gpu.info.index.to_string(), &gpu.info.uuid, &instance], more].concat(),
            value(gpu),
        );
    }
}

pub(super) const METRICS: &[Metric<JobSnapshot>] = &[
    Metric {
        name: "gpu_job_info",
        labels: &[
            "gpu",
            "uuid",
            "mig_instance",
            "job_name",
            "user",
            "team",
            "pod_namespace",
            "pod_name",
            "workload",
            "workload_kind",
        ],
        help: "1 for each GPU or MIG instance that the job holds or uses. The workload is the pod's controller, or the Slurm array.",
        read: |job, emit| {
            let (bill, own) = (&job.totals, &job.details);
            let [name, user, namespace, pod, workload, kind] = [
                &own.name,
                &bill.user,
                &own.namespace,
                &own.pod_name,
                &own.workload,
                &own.workload_kind,
            ]
            .map(|text| text.as_deref().unwrap_or_default());
            each_gpu(
                job,
                &[name, user, &bill.team, namespace, pod, workload, kind],
                |_| Some(1.0),
                emit,
            );
        },
    },
    Metric {
        name: "gpu_job_memory_used_bytes",
        labels: &["gpu", "uuid", "mig_instance"],
        help: "GPU memory held by the job's processes.",
        read: |job, emit| {
            each_gpu(job, &[], |gpu| gpu.memory_bytes.map(|bytes| bytes as f64), emit)
        },
    },
    Metric {
        name: "gpu_job_utilization_ratio",
        labels: &["gpu", "uuid", "mig_instance"],
        help: "The GPU's utilization, or on a shared GPU that of the job's own processes, where the driver tells it.",
        read: |job, emit| each_gpu(job, &[], |gpu| gpu.utilization, emit),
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
    Metric {
        name: "gpu_job_nodes",
        labels: &[],
        help: "The number of nodes of a Slurm job.",
        read: |job, emit| emit(&[], job.details.nodes.map(f64::from)),
    },
    Metric {
        name: "gpu_job_node_inactive_duration_seconds",
        labels: &["slurm_node"],
        help: "gpu_job_inactive_duration_seconds with Slurm's name for the node, of a job on several. The reaper reads it.",
        read: |job, emit| {
            let stretch = job.idleness.map(|idleness| idleness.inactive_for.as_secs_f64());
            job.details.slurm_node.iter().for_each(|node| emit(&[node], stretch));
        },
    },
    Metric {
        name: "gpu_job_finding",
        labels: &["kind"],
        help: "1 while a finding holds. Its evidence and fix are in gpuwarden report.",
        read: |job, emit| job.findings.iter().for_each(|own| emit(&[&own.kind], Some(1.0))),
    },
    Metric {
        name: "gpu_job_finding_stake_seconds",
        labels: &["kind", "profile"],
        help: "The GPU-seconds at stake in that finding so far. The profile is the MIG profile that an oversized job would fit in.",
        read: |job, emit| {
            for own in job.findings.iter() {
                emit(
                    &[&own.kind, own.profile.as_deref().unwrap_or_default()],
                    Some(own.gpu_hours * 3_600.0),
                );
            }
        },
    },
    Metric {
        name: "gpu_job_idle_limit_seconds",
        labels: &[],
        help: "The idle limit that the job has chosen for itself, if it has.",
        read: |job, emit| emit(&[], job.chosen_limit.map(|limit| limit.as_secs_f64())),
    },
    Metric {
        name: "gpu_job_reap_deadline_timestamp_seconds",
        labels: &[],
        help: "While it is under a warning, the earliest time at which it is ended. Also in a dry run.",
        read: |job, emit| emit(&[], job.reap_deadline),
    },
];
