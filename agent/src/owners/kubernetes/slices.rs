//! DRA: the kubelet names a claim's pool and device, and only the ResourceSlices have their UUIDs.

use std::collections::BTreeMap;

use kube::Client;
use kube::api::{ListParams, Request};
use serde::Deserialize;

use super::api::{self, in_time};
use super::kubelet::ClaimedDevice;
use crate::owners::Problem;

pub(super) const DRIVER: &str = "gpu.nvidia.com";

/// The newest first. Each came with a release from 1.32 to 1.34.
const VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

pub(super) type Uuids = BTreeMap<ClaimedDevice, String>;

#[derive(Deserialize)]
struct List {
    items: Vec<Slice>,
}

#[derive(Deserialize)]
struct Slice {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    pool: Pool,
    #[serde(default)]
    devices: Vec<Device>,
}

#[derive(Deserialize)]
struct Pool {
    name: String,
    generation: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Device {
    name: String,
    attributes: BTreeMap<String, Attribute>,
    /// v1beta1 has the attributes in here.
    basic: Option<Box<Device>>,
}

#[derive(Deserialize)]
struct Attribute {
    string: Option<String>,
}

pub(super) async fn fetch(client: &Client, node: &str) -> Result<Uuids, Problem> {
    let params =
        ListParams::default().fields(&format!("spec.nodeName={node},spec.driver={DRIVER}"));
    let list = async |version| {
        let request =
            Request::new(format!("/apis/resource.k8s.io/{version}/resourceslices")).list(&params);
        in_time(client.request::<List>(request.map_err(kube::Error::BuildRequest)?)).await
    };
    let mut outcome = list(VERSIONS[0]).await;
    for version in &VERSIONS[1..] {
        if matches!(&outcome, Err(kube::Error::Api(status)) if status.code == 404) {
            outcome = list(version).await;
        }
    }
    outcome.map(uuids).map_err(|error| api::problem("list this node's ResourceSlices", &error))
}

fn uuids(mut list: List) -> Uuids {
    // While a pool is being renewed, its newer slices count.
    list.items.sort_by_key(|slice| slice.spec.pool.generation);
    let mut uuids = Uuids::new();
    for Spec { pool, devices } in list.items.into_iter().map(|slice| slice.spec) {
        for Device { name, attributes, basic } in devices {
            let mut attributes = basic.map_or(attributes, |basic| basic.attributes);
            let uuid =
                attributes.remove("uuid").or_else(|| attributes.remove(&format!("{DRIVER}/uuid")));
            let device = ClaimedDevice { driver: DRIVER.into(), pool: pool.name.clone(), name };
            uuids.extend(uuid.and_then(|uuid| Some((device, uuid.string?))));
        }
    }
    uuids
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_version_gives_its_uuids_and_the_newest_generation_wins() {
        let slice = |generation, device| json!({"spec": {"pool": {"name": "n", "generation": generation}, "devices": [device]}});
        let attributes = |uuid| json!({"uuid": {"string": uuid}, "index": {"int": 0}});
        let items = [
            slice(2, json!({"name": "a", "attributes": attributes("GPU-new")})),
            slice(1, json!({"name": "a", "attributes": attributes("GPU-old")})),
            slice(2, json!({"name": "b", "basic": {"attributes": attributes("MIG-b")}})),
            slice(2, json!({"name": "c"})),
        ];
        let found = uuids(serde_json::from_value(json!({"items": items})).unwrap());
        assert_eq!(found.values().collect::<Vec<_>>(), ["GPU-new", "MIG-b"]);
    }
}
