//! Which container has which GPU. Unlike the allocations, this can do with the kubelet alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::device::DeviceRef;
use kube::Client;

use super::api::connect;
use super::kubelet::Kubelet;
use super::pod::{PodName, PodObject};
use super::pod_resources::{ClaimedDevice, PodResources};
use super::rights::pods_problem;
use super::slices::{self, SliceDevices};
use super::watch;
use crate::backoff::Backoff;

/// The API server is asked this often, and when the pods change.
const ASK_EVERY: Duration = Duration::from_mins(5);
const ASK_AT_MOST_EVERY: Duration = Duration::from_secs(2);

const MAX_LABELS_OF_POD: usize = 256;
const MAX_LABELS_BYTES: usize = 8 << 20;

#[derive(Clone, Default)]
struct PodMetadata {
    uid: Option<String>,
    labels: BTreeMap<String, String>,
}

/// The claim through which a container got a device by dynamic resource allocation.
#[derive(Clone, Debug)]
pub struct DraClaim {
    pub name: String,
    pub driver: String,
    pub pool: String,
    pub device: String,
}

/// A container, and one GPU that it has.
#[derive(Clone, Debug)]
pub struct ContainerGpu {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub device: DeviceRef,
    /// The plugin's name for the device, which tells replicas apart. For DRA, its UUID.
    pub id: String,
    pub claim: Option<DraClaim>,
    /// These two are empty unless the API server has been asked.
    pub uid: Option<String>,
    pub labels: BTreeMap<String, String>,
}

impl ContainerGpu {
    fn sort_key(&self) -> [&str; 4] {
        [&self.namespace, &self.pod, &self.container, &self.id]
    }
}

/// What to read, besides the GPUs from NVIDIA's device plugin.
#[derive(Clone, Debug, Default)]
pub struct ContainerOptions {
    /// Further names of resources that mean GPUs.
    pub resources: Vec<String>,
    /// The pods' UIDs and labels.
    pub metadata: bool,
    /// The GPUs that are claimed through DRA.
    pub claims: bool,
}

/// Reads which container has which GPU, and remembers what the API server said of them.
pub struct ContainerReader {
    kubelet: Kubelet,
    node: String,
    wanted: ContainerOptions,
    metadata: BTreeMap<PodName, PodMetadata>,
    slices: SliceDevices,
    last_request: Option<ApiRequest>,
    backoff: Backoff,
    /// Why the last request failed.
    problem: Option<Problem>,
}

/// When the API server was asked, and for which pods.
struct ApiRequest {
    ended_at: Instant,
    pods: BTreeSet<PodName>,
    repeat_after: Duration,
}

impl ContainerReader {
    pub fn new(socket: &Path, node: String, wanted: ContainerOptions) -> Self {
        Self {
            kubelet: Kubelet::new(socket, &wanted.resources),
            node,
            wanted,
            metadata: BTreeMap::new(),
            slices: SliceDevices::new(),
            last_request: None,
            backoff: Backoff::default(),
            problem: None,
        }
    }

    /// Also returns what keeps any of it from being known.
    pub async fn read(&mut self) -> (Vec<ContainerGpu>, Option<Problem>) {
        let mut pods = match self.kubelet.list().await {
            Ok(pods) => pods,
            Err(problem) => return (Vec::new(), Some(problem)),
        };
        pods.retain(|pod| pod.has_gpus() || !pod.plugin_gpus(&self.wanted.resources).is_empty());
        self.ask_api_server_if_due(&pods).await;

        let mut gpus: Vec<ContainerGpu> = pods.iter().flat_map(|pod| self.gpus_of(pod)).collect();
        gpus.sort_by(|left, right| left.sort_key().cmp(&right.sort_key()));
        (gpus, self.problem.clone())
    }

    fn gpus_of(&self, pod: &PodResources) -> Vec<ContainerGpu> {
        let metadata = self.metadata.get(&pod.pod_name()).cloned().unwrap_or_default();
        let describe = |container: &str, id: &str, claim| ContainerGpu {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            container: container.into(),
            device: DeviceRef::parse(id),
            id: id.into(),
            claim,
            uid: metadata.uid.clone(),
            labels: metadata.labels.clone(),
        };

        let mut gpus = Vec::new();
        for gpu in pod.plugin_gpus(&self.wanted.resources) {
            gpus.push(describe(gpu.container, gpu.id, None));
        }
        for gpu in pod.claimed_gpus() {
            let Some(uuid) = self.slices.get(gpu.device).and_then(|device| device.uuid.as_ref())
            else {
                continue;
            };
            let ClaimedDevice { driver, pool, name } = gpu.device.clone();
            let claim = DraClaim { name: gpu.claim.into(), driver, pool, device: name };
            gpus.push(describe(gpu.container, uuid, Some(claim)));
        }
        gpus
    }

    async fn ask_api_server_if_due(&mut self, pods: &[PodResources]) {
        let needs_uuids = self.wanted.claims && pods.iter().any(PodResources::has_claimed_gpus);
        let names: BTreeSet<PodName> = pods.iter().map(PodResources::pod_name).collect();
        let is_needed = needs_uuids || self.wanted.metadata;
        if !is_needed || !self.is_due(&names) {
            return;
        }

        self.problem = self.ask_api_server(&names, needs_uuids).await.err();
        let repeat_after = match self.problem {
            Some(_) => self.backoff.next(ASK_EVERY),
            None => ASK_EVERY,
        };
        self.last_request =
            Some(ApiRequest { ended_at: Instant::now(), pods: names, repeat_after });
    }

    /// After a failure, a change of the pods does not cut the wait short.
    fn is_due(&self, pods: &BTreeSet<PodName>) -> bool {
        let Some(last) = &self.last_request else { return true };
        let waited = last.ended_at.elapsed();
        let have_pods_changed = self.problem.is_none() && last.pods != *pods;
        waited >= last.repeat_after || (have_pods_changed && waited >= ASK_AT_MOST_EVERY)
    }

    async fn ask_api_server(
        &mut self,
        pods: &BTreeSet<PodName>,
        needs_uuids: bool,
    ) -> Result<(), Problem> {
        let client = connect().await?;
        if needs_uuids {
            self.slices = slices::fetch(&client, &self.node).await?;
        }
        if self.wanted.metadata {
            self.metadata = list_metadata(&client, &self.node, pods.clone()).await?;
        }
        Ok(())
    }
}

async fn list_metadata(
    client: &Client,
    node: &str,
    wanted_pods: BTreeSet<PodName>,
) -> Result<BTreeMap<PodName, PodMetadata>, Problem> {
    let mut budget = Budget::new("the memory for the pods' labels", MAX_LABELS_BYTES);
    let keep = move |kept: &mut BTreeMap<PodName, PodMetadata>, pod: PodObject| {
        let name = pod.name();
        if !wanted_pods.contains(&name) {
            return Ok(());
        }
        let labels = pod.metadata.labels.select(MAX_LABELS_OF_POD, |_| true);
        for (key, value) in &labels {
            budget.spend(footprint(key) + footprint(value))?;
        }
        kept.insert(name, PodMetadata { uid: Some(pod.metadata.uid), labels });
        Ok(())
    };

    let (metadata, _version) = watch::list(client, node, keep)
        .await
        .map_err(|error| pods_problem("list this node's pods", &error))?;
    Ok(metadata)
}
