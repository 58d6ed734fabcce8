//! DRA: a claim names a pool and a device, and only the ResourceSlices have their UUIDs.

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
use super::quantity::Quantity;
use super::read;
use super::rights::pods_problem;

/// The newest first. Each came with a release from 1.32 to 1.34.
const VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

pub(super) type SliceDevices = BTreeMap<ClaimedDevice, SliceDevice>;

#[derive(Debug, Default)]
pub(super) struct SliceDevice {
    /// A MIG instance that is made on demand has only its board's.
    pub(super) uuid: Option<String>,
    pub(super) parent_uuid: Option<String>,
    /// Whether it is given to a virtual machine.
    pub(super) is_passed_through: bool,
    pub(super) capacity: BTreeMap<String, f64>,
}

const MAX_KEPT_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
struct ResourceSlice {
    spec: SliceSpec,
}

#[derive(Deserialize)]
struct SliceSpec {
    pool: Pool,
    #[serde(default)]
    devices: Vec<ListedDevice>,
}

#[derive(Deserialize)]
struct Pool {
    name: String,
    generation: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedDevice {
    name: String,
    attributes: Attributes,
    capacity: BTreeMap<String, Capacity>,
    /// v1beta1 has all but the name in here.
    basic: Option<Box<ListedDevice>>,
}

#[derive(Deserialize)]
struct Capacity {
    value: Quantity,
}

#[derive(Default, Deserialize)]
struct Attributes {
    #[serde(alias = "gpu.nvidia.com/uuid")]
    uuid: Option<Attribute>,
    #[serde(rename = "parentUUID", alias = "gpu.nvidia.com/parentUUID")]
    parent_uuid: Option<Attribute>,
    #[serde(rename = "type", alias = "gpu.nvidia.com/type")]
    kind: Option<Attribute>,
}

#[derive(Deserialize)]
struct Attribute {
    string: Option<String>,
}

impl From<ListedDevice> for SliceDevice {
    fn from(listed: ListedDevice) -> Self {
        if let Some(basic) = listed.basic {
            return Self::from(*basic);
        }
        let text = |attribute: Option<Attribute>| attribute?.string;
        let capacities = listed.capacity.into_iter();
        Self {
            uuid: text(listed.attributes.uuid),
            parent_uuid: text(listed.attributes.parent_uuid),
            is_passed_through: text(listed.attributes.kind).as_deref() == Some("vfio"),
            capacity: capacities.map(|(name, capacity)| (name, capacity.value.0)).collect(),
        }
    }
}

/// Calls `request` with the path of each version of DRA's API, until the server has that version.
pub(super) async fn in_served_version<T>(
    request: impl AsyncFn(String) -> kube::Result<T>,
) -> kube::Result<T> {
    let path = |version| format!("/apis/resource.k8s.io/{version}");
    let mut outcome = request(path(VERSIONS[0])).await;
    for &version in &VERSIONS[1..] {
        if outcome.as_ref().is_err_and(|error| has_status(error, StatusCode::NOT_FOUND)) {
            outcome = request(path(version)).await;
        }
    }
    outcome
}

pub(super) async fn fetch(client: &Client, node: &str) -> Result<SliceDevices, Problem> {
    let params =
        ListParams::default().fields(&format!("spec.nodeName={node},spec.driver={DRA_DRIVER}"));
    let list = async |api: String| {
        let path = format!("{api}/resourceslices");
        read::list(client, &path, &params, NewestDevices::new(), NewestDevices::add).await
    };
    let (devices, _) = in_served_version(list)
        .await
        .map_err(|error| pods_problem("list this node's ResourceSlices", &error))?;
    Ok(devices.finish())
}

struct DeviceInPool {
    device: SliceDevice,
    generation: i64,
}

struct NewestDevices {
    newest: BTreeMap<ClaimedDevice, DeviceInPool>,
    budget: Budget,
}

impl NewestDevices {
    fn new() -> Self {
        let budget = Budget::new("the list of their devices", MAX_KEPT_BYTES);
        Self { newest: BTreeMap::new(), budget }
    }

    fn add(&mut self, slice: ResourceSlice) -> io::Result<()> {
        let SliceSpec { pool, devices } = slice.spec;
        for listed in devices {
            let name = listed.name.clone();
            let device = SliceDevice::from(listed);
            let Some(uuid) = device.uuid.as_ref().or(device.parent_uuid.as_ref()) else { continue };
            let texts = [&pool.name, &name, uuid].into_iter().chain(device.capacity.keys());
            self.budget.spend(texts.map(|text| footprint(text)).sum())?;

            let name = ClaimedDevice { driver: DRA_DRIVER.into(), pool: pool.name.clone(), name };
            // While a pool is being renewed, its newer slices count.
            if self.newest.get(&name).is_none_or(|known| known.generation <= pool.generation) {
                self.newest.insert(name, DeviceInPool { device, generation: pool.generation });
            }
        }
        Ok(())
    }

    fn finish(self) -> SliceDevices {
        self.newest.into_iter().map(|(name, newest)| (name, newest.device)).collect()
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
        let uuids: Vec<_> =
            devices.finish().into_values().filter_map(|device| device.uuid).collect();
        assert_eq!(uuids, ["GPU-new", "MIG-b"]);
    }
}
