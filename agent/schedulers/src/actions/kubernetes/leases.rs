//! The fleet brake: a numbered Lease for each node that may be out. Creating one is atomic.

use std::collections::BTreeMap;

use gpuwarden_config::MaxNodes;
use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{has_code, object, problem};
use crate::actions::{Setback, brake};
use crate::owners::kubernetes::api::in_time;
use crate::owners::kubernetes::metadata::Metadata;
use crate::owners::kubernetes::read;

const LABEL: &str = "gpuwarden/cordon-place";
const NODES_PER_PAGE: u32 = 250;

/// Enough for some 15,000 nodes that are out.
const MAX_KEPT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Leases {
    /// With the incident for which they were counted.
    gpu_nodes: Option<(u64, usize)>,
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
    let (held, _) = listed.map_err(|error| problem("list the Leases", &error))?;
    Ok(held)
}

impl Leases {
    pub(super) async fn take(
        &mut self,
        client: &Client,
        node: &Node,
        incident: u64,
        limit: MaxNodes,
    ) -> Result<(), Setback> {
        let (held, name) = (list(client).await?, node.name_any());
        if held.iter().any(|lease| lease.holder == name) {
            return Ok(());
        }
        // One node may always go, so the first need not wait for a count of the cluster.
        if matches!(limit, MaxNodes::Percent(_))
            && !held.is_empty()
            && self.gpu_nodes.is_none_or(|own| own.0 != incident)
        {
            self.gpu_nodes = Some((incident, count_gpu_nodes(client).await?));
        }
        let limit = limit.of(self.gpu_nodes.map_or(0, |own| own.1));
        let mut places = (0..limit).map(|place| format!("gpuwarden-cordon-{place}"));
        let Some(place) = places
            .find(|own| held.iter().all(|lease| lease.name != *own))
            .filter(|_| held.len() < limit)
        else {
            return Err(brake(held.len(), limit));
        };
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid()});
        let lease: Lease = object(json!({
            "metadata": {"name": place, "labels": {LABEL: ""}, "ownerReferences": [owner]},
            "spec": {"holderIdentity": name},
        }));
        match in_time(
            Api::default_namespaced(client.clone()).create(&PostParams::default(), &lease),
        )
        .await
        {
            Ok(_) => Ok(()),
            Err(error) if has_code(&error, 409) => Err(Setback::Conflict),
            Err(error) => Err(problem("take a Lease", &error).into()),
        }
    }
}

pub(super) async fn give_up(client: &Client, node: &str) -> Result<(), Problem> {
    for lease in list(client).await?.iter().filter(|lease| lease.holder == node) {
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: Some(lease.uid.clone()), resource_version: None });
        match in_time(Api::<Lease>::default_namespaced(client.clone()).delete(&lease.name, &params))
            .await
        {
            Err(error) if !has_code(&error, 404) && !has_code(&error, 409) => {
                return Err(problem("give up our Lease", &error));
            }
            _ => {}
        }
    }
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedNode {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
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
        let (on_page, metadata) = page.map_err(|error| problem("count the GPU nodes", &error))?;
        count += on_page;
        if metadata.next_page.is_empty() {
            return Ok(count);
        }
        params = params.continue_token(&metadata.next_page);
    }
}
