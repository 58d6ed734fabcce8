//! Keeps to `cordon.max_nodes`. There is a numbered Lease for each node that may be cordoned, and
//! only one node can create each.

use std::collections::BTreeMap;

use gpuwarden_config::MaxNodes;
use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use hyper::StatusCode;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::api::{has_status, in_time, object_from_json};
use super::metadata::Metadata;
use super::read;
use super::rights::cordon_problem;
use crate::scheduler::CordonError;

const LABEL: &str = "gpuwarden/cordon-place";
const NODES_PER_PAGE: u32 = 250;

/// Enough for some 15,000 nodes that are out.
const MAX_KEPT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Leases {
    gpu_nodes: Option<GpuNodeCount>,
}

/// The cluster's GPU nodes are counted once for each incident.
#[derive(Clone, Copy)]
struct GpuNodeCount {
    incident: u64,
    count: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedLease {
    metadata: Metadata,
    spec: LeaseSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseSpec {
    holder_identity: String,
}

struct HeldLease {
    name: String,
    uid: String,
    holder: String,
}

async fn list(client: &Client) -> Result<Vec<HeldLease>, Problem> {
    let mut budget = Budget::new("the memory for them", MAX_KEPT_BYTES);
    let keep = move |held: &mut Vec<HeldLease>, lease: ListedLease| {
        let Metadata { name, uid, .. } = lease.metadata;
        let holder = lease.spec.holder_identity;
        budget.spend(footprint(&name) + footprint(&uid) + footprint(&holder))?;
        held.push(HeldLease { name, uid, holder });
        Ok(())
    };

    let namespace = client.default_namespace();
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
    let params = ListParams::default().labels(LABEL);
    let listed = read::list(client, &path, &params, Vec::new(), keep).await;
    let (held, _) = listed.map_err(|error| cordon_problem("list the Leases", &error))?;
    Ok(held)
}

impl Leases {
    /// Does nothing if the node holds a Lease already.
    pub(super) async fn take(
        &mut self,
        client: &Client,
        node: &Node,
        incident: u64,
        max_nodes: MaxNodes,
    ) -> Result<(), CordonError> {
        let held = list(client).await?;
        let node_name = node.name_any();
        if held.iter().any(|lease| lease.holder == node_name) {
            return Ok(());
        }

        // One node may always be cordoned, so the first need not wait for a count of the cluster.
        let needs_count = !matches!(max_nodes, MaxNodes::Count(_)) && !held.is_empty();
        let is_counted = self.gpu_nodes.is_some_and(|counted| counted.incident == incident);
        if needs_count && !is_counted {
            let count = count_gpu_nodes(client).await?;
            self.gpu_nodes = Some(GpuNodeCount { incident, count });
        }

        let limit = max_nodes.of(self.gpu_nodes.map_or(0, |counted| counted.count));
        match free_name(&held, limit) {
            Some(name) => create(client, &name, node).await,
            None => Err(CordonError::LimitReached { cordoned: held.len(), limit }),
        }
    }
}

/// Leases with higher numbers count too. They are left from a time when the limit was higher.
fn free_name(held: &[HeldLease], limit: usize) -> Option<String> {
    if held.len() >= limit {
        return None;
    }
    let mut names = (0..limit).map(|number| format!("gpuwarden-cordon-{number}"));
    names.find(|name| held.iter().all(|lease| lease.name != *name))
}

/// The Node owns the Lease, so that the Lease is deleted with it.
async fn create(client: &Client, name: &str, node: &Node) -> Result<(), CordonError> {
    let node_name = node.name_any();
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node.uid()});
    let lease: Lease = object_from_json(json!({
        "metadata": {"name": name, "labels": {LABEL: ""}, "ownerReferences": [owner]},
        "spec": {"holderIdentity": node_name},
    }));

    let leases = Api::default_namespaced(client.clone());
    match in_time(leases.create(&PostParams::default(), &lease)).await {
        Ok(_) => Ok(()),
        Err(error) if has_status(&error, StatusCode::CONFLICT) => Err(CordonError::Conflict),
        Err(error) => Err(cordon_problem("take a Lease", &error).into()),
    }
}

/// Deletes every Lease that the node holds.
pub(super) async fn give_up(client: &Client, node: &str) -> Result<(), Problem> {
    let held = list(client).await?;
    for lease in held.iter().filter(|lease| lease.holder == node) {
        delete(client, lease)
            .await
            .map_err(|error| cordon_problem("give up the node's Lease", &error))?;
    }
    Ok(())
}

async fn delete(client: &Client, lease: &HeldLease) -> kube::Result<()> {
    let same_lease = Preconditions { uid: Some(lease.uid.clone()), resource_version: None };
    let params = DeleteParams::default().preconditions(same_lease);

    let leases = Api::<Lease>::default_namespaced(client.clone());
    match in_time(leases.delete(&lease.name, &params)).await {
        Ok(_) => Ok(()),
        Err(error) if has_status(&error, StatusCode::NOT_FOUND) => Ok(()),
        // It has gone, and another node has made one with its name.
        Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(()),
        Err(error) => Err(error),
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedNode {
    metadata: Metadata,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    capacity: BTreeMap<String, IgnoredAny>,
}

impl ListedNode {
    /// A node with DRA alone has no such resource, but has the GPU operator's label.
    fn has_gpus(&self) -> bool {
        let is_gpu = |name: &String| {
            name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-")
        };
        self.status.capacity.keys().any(is_gpu)
            || self.metadata.labels.get("nvidia.com/gpu.present").as_deref() == Some("true")
    }
}

async fn count_gpu_nodes(client: &Client) -> Result<usize, Problem> {
    let add = |count: &mut usize, node: ListedNode| {
        *count += usize::from(node.has_gpus());
        Ok(())
    };

    let mut count = 0;
    let mut params = ListParams::default().limit(NODES_PER_PAGE);
    loop {
        let page = read::list(client, "/api/v1/nodes", &params, 0, add).await;
        let (on_page, metadata) =
            page.map_err(|error| cordon_problem("count the GPU nodes", &error))?;
        count += on_page;
        if metadata.next_page.is_empty() {
            return Ok(count);
        }
        params = params.continue_token(&metadata.next_page);
    }
}
