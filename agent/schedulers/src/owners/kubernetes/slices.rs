//! DRA: the kubelet names a claim's pool and device, and only the ResourceSlices have their UUIDs.

use std::collections::BTreeMap;
use std::io;

use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use kube::Client;
use kube::api::ListParams;
use serde::Deserialize;

use super::kubelet::ClaimedDevice;
use super::{api, read};

pub(super) const DRIVER: &str = "gpu.nvidia.com";

/// The newest first. Each came with a release from 1.32 to 1.34.
const VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

pub(super) type Uuids = BTreeMap<ClaimedDevice, String>;

const MAX_KEPT_BYTES: usize = 4 << 20;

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
    attributes: Attributes,
    /// v1beta1 has the attributes in here.
    basic: Option<Box<Device>>,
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

pub(super) async fn fetch(client: &Client, node: &str) -> Result<Uuids, Problem> {
    let params =
        ListParams::default().fields(&format!("spec.nodeName={node},spec.driver={DRIVER}"));
    let list = async |version| {
        let path = format!("/apis/resource.k8s.io/{version}/resourceslices");
        read::list(client, &path, &params, Devices::new(), Devices::add).await
    };
    let mut outcome = list(VERSIONS[0]).await;
    for version in &VERSIONS[1..] {
        if matches!(&outcome, Err(kube::Error::Api(status)) if status.code == 404) {
            outcome = list(version).await;
        }
    }
    let (devices, _) =
        outcome.map_err(|error| api::problem("list this node's ResourceSlices", &error))?;
    Ok(devices.uuids())
}

struct Devices {
    /// Each with its pool's generation and its UUID.
    newest: BTreeMap<ClaimedDevice, (i64, String)>,
    budget: Budget,
}

impl Devices {
    fn new() -> Self {
        let budget = Budget::new("the list of their devices", MAX_KEPT_BYTES);
        Self { newest: BTreeMap::new(), budget }
    }

    fn add(&mut self, slice: Slice) -> io::Result<()> {
        let Spec { pool, devices } = slice.spec;
        for Device { name, attributes, basic } in devices {
            let attributes = basic.map_or(attributes, |basic| basic.attributes);
            let Some(uuid) = attributes.uuid.and_then(|uuid| uuid.string) else { continue };
            self.budget.spend([DRIVER, &pool.name, &name, &uuid].map(footprint).iter().sum())?;
            let device = ClaimedDevice { driver: DRIVER.into(), pool: pool.name.clone(), name };
            // While a pool is being renewed, its newer slices count.
            if self.newest.get(&device).is_none_or(|(known, _)| *known <= pool.generation) {
                self.newest.insert(device, (pool.generation, uuid));
            }
        }
        Ok(())
    }

    fn uuids(self) -> Uuids {
        self.newest.into_iter().map(|(device, (_, uuid))| (device, uuid)).collect()
    }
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
        let mut devices = Devices::new();
        for slice in items {
            devices.add(serde_json::from_value(slice).unwrap()).unwrap();
        }
        assert_eq!(devices.uuids().values().collect::<Vec<_>>(), ["GPU-new", "MIG-b"]);
    }
}
