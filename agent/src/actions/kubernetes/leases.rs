//! The fleet brake: a numbered Lease for each node that may be out. Creating one is atomic.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{has_code, object, problem};
use crate::actions::{Setback, brake};
use crate::config::MaxNodes;
use crate::owners::Problem;
use crate::owners::kubernetes::api::in_time;

const LABEL: &str = "gpuwarden/cordon-place";
const NODES_PER_PAGE: u32 = 250;

#[derive(Default)]
pub(super) struct Leases {
    /// With the incident for which they were counted.
    gpu_nodes: Option<(u64, usize)>,
}

async fn list(client: &Client) -> Result<Vec<Lease>, Problem> {
    let listed =
        in_time(Api::default_namespaced(client.clone()).list(&ListParams::default().labels(LABEL)))
            .await;
    Ok(listed.map_err(|error| problem("list the Leases", &error))?.items)
}

fn is_held_by(lease: &Lease, node: &str) -> bool {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()) == Some(node)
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
        if held.iter().any(|lease| is_held_by(lease, &name)) {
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
            .find(|own| held.iter().all(|lease| lease.name_any() != *own))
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
    for lease in list(client).await?.iter().filter(|lease| is_held_by(lease, node)) {
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: lease.uid(), resource_version: None });
        match in_time(
            Api::<Lease>::default_namespaced(client.clone()).delete(&lease.name_any(), &params),
        )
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
struct Listed {
    metadata: Metadata,
    items: Vec<Listed>,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    r#continue: String,
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: BTreeMap<String, IgnoredAny>,
}

/// A node with DRA alone has no such resource, but has the GPU operator's label.
async fn count_gpu_nodes(client: &Client) -> Result<usize, Problem> {
    let has_gpus = |node: &&Listed| {
        let is_gpu = |name: &String| {
            name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-")
        };
        node.status.capacity.keys().any(is_gpu)
            || node.metadata.labels.get("nvidia.com/gpu.present").is_some_and(|own| own == "true")
    };
    let (mut count, mut params) = (0, ListParams::default().limit(NODES_PER_PAGE));
    loop {
        let request = kube::api::Request::new("/api/v1/nodes")
            .list(&params)
            .map_err(kube::Error::BuildRequest);
        let page = async { in_time(client.request::<Listed>(request?)).await };
        let page = page.await.map_err(|error| problem("count the GPU nodes", &error))?;
        count += page.items.iter().filter(has_gpus).count();
        if page.metadata.r#continue.is_empty() {
            return Ok(count);
        }
        params = params.continue_token(&page.metadata.r#continue);
    }
}
