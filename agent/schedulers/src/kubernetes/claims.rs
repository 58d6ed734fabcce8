//! DRA: the devices that a ResourceClaim has been given.

use std::collections::BTreeMap;

use gpuwarden_model::allocation::Problem;
use kube::Client;
use serde::Deserialize;

use super::pod_resources::{ClaimedDevice, DRA_DRIVER};
use super::quantity::Quantity;
use super::read;
use super::rights::pods_problem;
use super::slices::in_served_version;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimObject {
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimStatus {
    allocation: ClaimAllocation,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimAllocation {
    devices: AllocatedDevices,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllocatedDevices {
    results: Vec<ClaimResult>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ClaimResult {
    driver: String,
    pool: String,
    device: String,
    /// A monitor sees the device so, and keeps it from nobody.
    admin_access: Option<bool>,
    pub(super) consumed_capacity: BTreeMap<String, Quantity>,
}

impl ClaimResult {
    pub(super) fn is_gpu_for_work(&self) -> bool {
        self.driver == DRA_DRIVER && self.admin_access != Some(true)
    }

    pub(super) fn device(&self) -> ClaimedDevice {
        let Self { driver, pool, device, .. } = self.clone();
        ClaimedDevice { driver, pool, name: device }
    }
}

/// The GPUs that these claims have been given for work.
pub(super) async fn fetch(
    client: &Client,
    namespace: &str,
    names: &[String],
) -> Result<Vec<ClaimResult>, Problem> {
    let mut results = Vec::new();
    for name in names {
        let get = async |api: String| {
            let path = format!("{api}/namespaces/{namespace}/resourceclaims");
            read::get::<ClaimObject>(client, &path, name).await
        };
        let claim = in_served_version(get)
            .await
            .map_err(|error| pods_problem("read a pod's ResourceClaim", &error))?;
        results.extend(claim.status.allocation.devices.results);
    }
    results.retain(ClaimResult::is_gpu_for_work);
    Ok(results)
}
