//! Which container has which GPU. Unlike the allocations, this can do with the kubelet alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::device::DeviceRef;

use super::kubelet::Kubelet;
use super::pod::PodName;
use super::slices::{self, Uuids};
use super::{PodObject, api, watch};

/// The API server is asked at most this often when the pods change, and at least this often.
const ASK_EVERY: std::ops::Range<Duration> = Duration::from_secs(2)..Duration::from_mins(5);

const MAX_LABELS_OF_POD: usize = 256;
const MAX_LABELS_BYTES: usize = 8 << 20;

#[derive(Clone, Default)]
struct PodMetadata {
    uid: Option<String>,
    labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Holder {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub device: DeviceRef,
    /// The plugin's name for the device, which tells replicas apart. For DRA, its UUID.
    pub id: String,
    /// For DRA: the claim, the driver, the pool and the device.
    pub claim: Option<[String; 4]>,
    /// These two are empty unless the API server has told.
    pub uid: Option<String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// Further names of resources that mean GPUs.
    pub resources: Vec<String>,
    pub metadata: bool,
    pub claims: bool,
}

pub struct Containers {
    kubelet: Kubelet,
    node: String,
    wanted: Wanted,
    metadata: BTreeMap<PodName, PodMetadata>,
    uuids: Uuids,
    /// When the API server is next asked, and for which pods and devices it last was.
    due_at: Instant,
    asked: Option<(Instant, BTreeSet<PodName>)>,
    backoff: crate::owners::Backoff,
    problem: Option<Problem>,
}

impl Containers {
    pub fn new(socket: &Path, node: String, wanted: Wanted) -> Self {
        let (metadata, uuids, asked, backoff, problem) = Default::default();
        Self {
            kubelet: Kubelet::new(socket, &wanted.resources),
            node,
            wanted,
            metadata,
            uuids,
            due_at: Instant::now(),
            asked,
            backoff,
            problem,
        }
    }

    async fn ask_api(
        &mut self,
        holders: BTreeSet<PodName>,
        has_claims: bool,
    ) -> Result<(), Problem> {
        let client = api::connect().await?;
        if has_claims {
            self.uuids = slices::fetch(&client, &self.node).await?;
        }
        if self.wanted.metadata {
            let mut budget = Budget::new("the memory for the pods' labels", MAX_LABELS_BYTES);
            let keep = move |kept: &mut BTreeMap<PodName, PodMetadata>, pod: PodObject| {
                if !holders.contains(&pod.name()) {
                    return Ok(());
                }
                let labels = pod.metadata.labels.select(MAX_LABELS_OF_POD, |_| true);
                for (key, value) in &labels {
                    budget.spend(footprint(key) + footprint(value))?;
                }
                kept.insert(pod.name(), PodMetadata { uid: Some(pod.metadata.uid), labels });
                Ok(())
            };
            let listed = watch::list(&client, &self.node, keep).await;
            (self.metadata, _) =
                listed.map_err(|error| api::problem("list this node's pods", &error))?;
        }
        Ok(())
    }

    /// With what keeps any of it from being known.
    pub async fn read(&mut self) -> (Vec<Holder>, Option<Problem>) {
        let mut pods = match self.kubelet.list().await {
            Ok(pods) => pods,
            Err(problem) => return (Vec::new(), Some(problem)),
        };
        pods.retain(|own| {
            own.has_gpus() || !own.gpus_by_container(&self.wanted.resources).is_empty()
        });
        let has_claims =
            self.wanted.claims && pods.iter().any(|own| !own.claimed_gpus().is_empty());
        let names: BTreeSet<_> =
            pods.iter().map(|own| (own.namespace.clone(), own.name.clone())).collect();
        let is_new = self.problem.is_none()
            && self
                .asked
                .as_ref()
                .is_none_or(|(at, known)| *known != names && at.elapsed() >= ASK_EVERY.start);
        if (has_claims || self.wanted.metadata) && (is_new || Instant::now() >= self.due_at) {
            self.problem = self.ask_api(names.clone(), has_claims).await.err();
            let wait = if self.problem.is_some() {
                self.backoff.next(ASK_EVERY.end)
            } else {
                ASK_EVERY.end
            };
            (self.due_at, self.asked) = (Instant::now() + wait, Some((Instant::now(), names)));
        }

        let mut holders = Vec::new();
        for pod in &pods {
            let metadata = self
                .metadata
                .get(&(pod.namespace.clone(), pod.name.clone()))
                .cloned()
                .unwrap_or_default();
            let plain = pod
                .gpus_by_container(&self.wanted.resources)
                .into_iter()
                .map(|(container, id)| (container, id, None));
            let claimed = pod.claims_by_container().filter_map(|(container, claim, own)| {
                Some((
                    container,
                    &**self.uuids.get(own)?,
                    Some([claim, &own.driver, &own.pool, &own.name].map(String::from)),
                ))
            });
            holders.extend(plain.chain(claimed).map(|(container, id, claim)| Holder {
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                container: container.into(),
                device: DeviceRef::parse(id),
                id: id.into(),
                claim,
                uid: metadata.uid.clone(),
                labels: metadata.labels.clone(),
            }));
        }
        holders.sort_by(|a, b| {
            (&a.namespace, &a.pod, &a.container, &a.id).cmp(&(
                &b.namespace,
                &b.pod,
                &b.container,
                &b.id,
            ))
        });
        (holders, self.problem.clone())
    }
}
