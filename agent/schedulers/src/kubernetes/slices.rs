//! DRA: the kubelet names a claim's pool and device, and only the ResourceSlices have their UUIDs.

use std::collections::BTreeMap;
use std::io;

use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use hyper::StatusCode;
use kube::Client;
use kube::api::ListParams;
use serde::Deserialize;

use super::api::has_status;
use super::pod_resources::{ClaimedDevice, DRA_DRIVER};
use super::read;
use super::rights::pods_problem;

/// The newest first. Each came with a release from 1.32 to 1.34.
const VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

pub(super) type ClaimedUuids = BTreeMap<ClaimedDevice, String>;

const MAX_KEPT_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
struct ResourceSlice {
    spec: SliceSpec,
}

#[derive(Deserialize)]
struct SliceSpec {
    pool: Pool,
    #[serde(default)]
    devices: Vec<SliceDevice>,
}

#[derive(Deserialize)]
struct Pool {
    name: String,
    generation: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SliceDevice {
    name: String,
    attributes: Attributes,
    /// v1beta1 has the attributes in here.
    basic: Option<Box<SliceDevice>>,
}

#[derive(Default, Deserialize)]
struct Attributes {
    #[serde(alias = "gpu.nvidia.com/uuid")]
    uuid: Option<Attribute>,
}

#[derive(Deserialize)]
struct Attribute {
    string: Option<String>,
}

pub(super) async fn fetch(client: &Client, node: &str) -> Result<ClaimedUuids, Problem> {
    let params =
        ListParams::default().fields(&format!("spec.nodeName={node},spec.driver={DRA_DRIVER}"));
    let list = async |version| {
        let path = format!("/apis/resource.k8s.io/{version}/resourceslices");
        read::list(client, &path, &params, NewestDevices::new(), NewestDevices::add).await
    };

    let mut outcome = list(VERSIONS[0]).await;
    for version in &VERSIONS[1..] {
        if outcome.as_ref().is_err_and(|error| has_status(error, StatusCode::NOT_FOUND)) {
            outcome = list(version).await;
        }
    }
    let (devices, _) =
        outcome.map_err(|error| pods_problem("list this node's ResourceSlices", &error))?;
    Ok(devices.uuids())
}

struct UuidInPool {
    uuid: String,
    generation: i64,
}

struct NewestDevices {
    newest: BTreeMap<ClaimedDevice, UuidInPool>,
    budget: Budget,
}

impl NewestDevices {
    fn new() -> Self {
        let budget = Budget::new("the list of their devices", MAX_KEPT_BYTES);
        Self { newest: BTreeMap::new(), budget }
    }

    fn add(&mut self, slice: ResourceSlice) -> io::Result<()> {
        let SliceSpec { pool, devices } = slice.spec;
        for SliceDevice { name, attributes, basic } in devices {
            let attributes = basic.map_or(attributes, |basic| basic.attributes);
            let Some(uuid) = attributes.uuid.and_then(|uuid| uuid.string) else { continue };
            self.budget
                .spend([DRA_DRIVER, &pool.name, &name, &uuid].map(footprint).iter().sum())?;

            let device = ClaimedDevice { driver: DRA_DRIVER.into(), pool: pool.name.clone(), name };
            // While a pool is being renewed, its newer slices count.
            if self.newest.get(&device).is_none_or(|known| known.generation <= pool.generation) {
                self.newest.insert(device, UuidInPool { uuid, generation: pool.generation });
            }
        }
        Ok(())
    }

    fn uuids(self) -> ClaimedUuids {
        self.newest.into_iter().map(|(device, newest)| (device, newest.uuid)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_version_gives_its_uuids_and_the_newest_generation_wins() {
        let slice = |generation, device| {
            let pool = json!({"name": "n", "generation": generation});
            json!({"spec": {"pool": pool, "devices": [device]}})
        };
        let attributes = |uuid| json!({"uuid": {"string": uuid}, "index": {"int": 0}});
        let items = [
            slice(2, json!({"name": "a", "attributes": attributes("GPU-new")})),
            slice(1, json!({"name": "a", "attributes": attributes("GPU-old")})),
            slice(2, json!({"name": "b", "basic": {"attributes": attributes("MIG-b")}})),
            slice(2, json!({"name": "c"})),
        ];
        let mut devices = NewestDevices::new();
        for slice in items {
            devices.add(serde_json::from_value(slice).unwrap()).unwrap();
        }
        assert_eq!(devices.uuids().values().collect::<Vec<_>>(), ["GPU-new", "MIG-b"]);
    }
}
