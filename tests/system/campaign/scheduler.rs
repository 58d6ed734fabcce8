//! The steps of the campaign that differ between Slurm and Kubernetes.
//!
//! Each job writes its GPU and its pid to `jobs/ID.started`. Once it has been ended, `CANCELLED` is
//! in `jobs/ID.out`.

use std::fs;

use gpuwarden_harness::FakeDriverState;
use serde_json::{Value, json};

use super::gpu_layout::{GPU_COUNT, IDLE_GPUS};
use crate::kubernetes;
use crate::lab::Lab;

/// The length of each job in turn. A job on an idle GPU stays until it is ended.
const JOB_SECONDS: [u32; 5] = [1, 45, 4, 90, 20];

/// A kind of GPU that the lab offers in Kubernetes.
struct GpuResource {
    name: &'static str,
    max_pods: usize,
    is_idle: bool,
}

const RESOURCES: [GpuResource; 3] = [
    GpuResource { name: "nvidia.com/gpu", max_pods: 2, is_idle: false },
    GpuResource { name: "nvidia.com/gpu.shared", max_pods: 1, is_idle: false },
    GpuResource { name: "nvidia.com/gpu.more", max_pods: 4, is_idle: true },
];

#[derive(Clone, Copy, PartialEq)]
pub enum LabScheduler {
    Slurm,
    Kubernetes,
}

impl LabScheduler {
    pub fn start_lab(self) -> Lab {
        match self {
            Self::Slurm => Lab::slurm_nodes("1", GPU_COUNT),
            Self::Kubernetes => {
                let lab = Lab::up("kubelet", &[("LAB_GPUS", &GPU_COUNT.to_string())]);
                kubernetes::prepare(&lab);
                lab.sh("kubectl create clusterrolebinding all --clusterrole=cluster-admin \
                    --serviceaccount=default:warden");
                lab
            }
        }
    }

    /// The arguments of `env` with which the agent finds this scheduler.
    pub fn environment(self) -> &'static [&'static str] {
        match self {
            Self::Slurm => &[],
            Self::Kubernetes => &[
                "--unset=KUBECONFIG",
                "HOME=/nonexistent",
                "KUBERNETES_SERVICE_HOST=10.96.0.1",
                "KUBERNETES_SERVICE_PORT=443",
            ],
        }
    }

    pub fn signal_controller(self, lab: &Lab, signal: &str) {
        match self {
            Self::Slurm => lab.signal("slurmctld", signal),
            Self::Kubernetes => {
                lab.sh(&format!("kill -{signal} $(pgrep -x kube-apiserver)"));
            }
        }
    }

    pub fn is_drained(self, lab: &Lab) -> bool {
        match self {
            Self::Slurm => lab.sh("scontrol show node node1").contains("DRAIN"),
            Self::Kubernetes => lab.sh("kubectl get node node1").contains("SchedulingDisabled"),
        }
    }

    /// Submits the job with that number, unless enough are waiting. Returns whether it did.
    pub fn submit(self, lab: &Lab, number: usize) -> bool {
        let seconds = JOB_SECONDS[number % JOB_SECONDS.len()];
        match self {
            Self::Slurm => submit_batch_job(lab, seconds),
            Self::Kubernetes => submit_pod(lab, number, seconds),
        }
    }

    /// NVML's index of the GPU of a job. `written_gpu` is what the job wrote as it started.
    pub fn gpu_of(self, lab: &Lab, job_id: &str, written_gpu: &str) -> usize {
        match self {
            // Slurm goes by minor number, which the fake driver counts the other way.
            Self::Slurm => GPU_COUNT - 1 - written_gpu.parse::<usize>().unwrap(),
            Self::Kubernetes => gpu_of_pod(lab, job_id),
        }
    }
}

/// A pod cannot tell which GPU it has, so this reads the kubelet's checkpoint.
fn gpu_of_pod(lab: &Lab, uid: &str) -> usize {
    let path = lab.path().join("var/lib/kubelet/device-plugins/kubelet_internal_checkpoint");
    let checkpoint: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let entries = checkpoint["Data"]["PodDeviceEntries"].as_array().unwrap();
    let entry = entries.iter().find(|entry| entry["PodUID"] == uid).expect(uid);

    let devices = entry["DeviceIDs"].to_string();
    (0..GPU_COUNT).find(|&gpu| devices.contains(&FakeDriverState::uuid(gpu))).unwrap()
}

fn submit_batch_job(lab: &Lab, seconds: u32) -> bool {
    if !lab.sh("squeue -ht PENDING").is_empty() {
        return false;
    }

    // The idle GPUs have the lowest minor numbers.
    let idle_count = IDLE_GPUS.len();
    let script = format!(
        "echo $SLURM_JOB_GPUS $$ >$SLURM_JOB_ID.started; \
         sleep $((SLURM_JOB_GPUS < {idle_count} ? 999 : {seconds}))"
    );
    lab.sh(&format!("sbatch --chdir=jobs --gres=gpu:1 --wrap '{script}'"));
    true
}

fn submit_pod(lab: &Lab, number: usize, seconds: u32) -> bool {
    let limits_of_live_pods = lab.sh(
        "kubectl -n vision get pods --field-selector status.phase!=Succeeded,status.phase!=Failed \
         -o 'jsonpath={..limits}'",
    );
    let mut resources_in_turn = RESOURCES.iter().cycle().skip(number).take(RESOURCES.len());
    let with_room = resources_in_turn.find(|resource| {
        let pod_count = limits_of_live_pods.matches(&format!("{:?}", resource.name)).count();
        pod_count < resource.max_pods
    });
    let Some(resource) = with_room else { return false };

    let seconds = if resource.is_idle { 999 } else { seconds };
    kubernetes::apply(lab, &job_pod(lab, number, resource.name, seconds));
    true
}

fn job_pod(lab: &Lab, number: usize, resource: &str, seconds: u32) -> Value {
    let name = format!("job-{number}");
    let mut pod = kubernetes::pod(&name, json!({}), json!({"limits": {resource: 1}}));
    pod["metadata"]["annotations"] = json!({});
    pod["spec"]["volumes"] =
        json!([{"name": "jobs", "hostPath": {"path": lab.path().join("jobs")}}]);

    let container = &mut pod["spec"]["containers"][0];
    container["volumeMounts"] = json!([{"name": "jobs", "mountPath": "/jobs"}]);
    container["env"] =
        json!([{"name": "ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]);
    // Kubernetes turns `$$` into `$`.
    let script = format!(
        "trap 'echo CANCELLED >/jobs/$ID.out; exit' TERM; \
         echo - $$$$ >/jobs/$ID.started; sleep {seconds} & wait"
    );
    container["command"] = json!(["sh", "-c", script]);
    pod
}
