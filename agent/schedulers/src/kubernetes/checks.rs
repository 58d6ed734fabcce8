//! What `doctor` says about the allocations in Kubernetes, and about evicting pods.

use gpuwarden_config::Config;
use gpuwarden_model::allocation::Problem;

use super::api::connect;
use super::kubelet::Kubelet;
use super::pod_cgroups::pod_cgroups;
use super::pod_resources::PodResources;
use super::rights::{self, REAPER_FIX, Right, pods_problem};
use super::{slices, watch};
use crate::diagnosis::Diagnosis;

pub(super) async fn allocations(config: &Config) -> Vec<Diagnosis> {
    let kubelet_pods = Kubelet::new(&config.host.kubelet_socket, &[]).list().await;
    let api_server = api_server(&config.node_name(), kubelet_pods.as_deref().unwrap_or(&[])).await;
    let kubelet = kubelet_pods.map(|pods| format!("the kubelet lists {} pods", pods.len()));
    let mut diagnoses = vec![Diagnosis::of(kubelet), Diagnosis::of(api_server)];

    if pod_cgroups(&config.host.cgroup).is_none() {
        let mount = config.host.cgroup.display();
        diagnoses.push(Diagnosis::Advice(Problem::new(
            format!("no pod's cgroup is under {mount}, so allocations are lost while the kubelet is down"),
            "Mount the host's /sys/fs/cgroup, and name it in host.cgroup",
        )));
    }
    diagnoses
}

async fn api_server(node: &str, kubelet_pods: &[PodResources]) -> Result<String, Problem> {
    let client = connect().await?;
    let count_pod = |count: &mut usize, _pod| {
        *count += 1;
        Ok(())
    };
    let (count, _version) = watch::list(&client, node, count_pod)
        .await
        .map_err(|error| pods_problem("list this node's pods", &error))?;

    if count == 0 && !kubelet_pods.is_empty() {
        let fix = "Set NODE_NAME or host.node_name to the Node's name";
        return Err(Problem::new(format!("the API server lists no pod on {node}"), fix));
    }
    if kubelet_pods.iter().any(PodResources::has_claimed_gpus) {
        slices::fetch(&client, node).await?;
    }
    Ok(format!("the API server lists {count} pods on {node}"))
}

pub(super) async fn reaper() -> Result<String, Problem> {
    let needed = [
        Right { verbs: &["get"], group: "batch", resource: "jobs", namespace: "" },
        Right { verbs: &["create"], group: "", resource: "events", namespace: "" },
        Right { verbs: &["create"], group: "", resource: "pods/eviction", namespace: "" },
    ];
    rights::require(&connect().await?, &needed, REAPER_FIX).await?;
    Ok("the agent can evict idle pods".into())
}
