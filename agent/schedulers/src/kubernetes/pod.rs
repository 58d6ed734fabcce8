//! The little that we keep of a pod.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use gpuwarden_io::input::{MAP_NODE_BYTES, footprint};
use gpuwarden_model::allocation::{JobDetails, label};
use gpuwarden_model::time::UnixTime;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::metadata::Metadata;

const OUR_ANNOTATIONS: &str = "gpuwarden/";
const MAX_ANNOTATIONS: usize = 8;

/// As the API server sends it. Its commands and environment are never read.
#[derive(Debug, Deserialize)]
pub(super) struct PodObject {
    pub(super) metadata: Metadata,
    #[serde(default)]
    status: PodStatus,
    #[serde(default)]
    spec: PodSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    init_containers: Vec<InitContainer>,
    resource_claims: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct InitContainer {
    resources: ResourceLimits,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ResourceLimits {
    limits: BTreeMap<String, String>,
}

impl InitContainer {
    fn gpus(&self) -> usize {
        let limits = self.resources.limits.iter();
        let nvidia_limits = limits.filter(|(name, _)| name.starts_with("nvidia.com/"));
        let counts = nvidia_limits.filter_map(|(_, count)| count.parse().ok());
        counts.fold(0, usize::saturating_add)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    /// When the kubelet admitted the pod, and gave it its devices.
    start_time: Option<String>,
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Deserialize)]
struct ContainerStatus {
    #[serde(rename = "containerID")]
    id: Option<String>,
}

/// All by which the kubelet identifies a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PodName {
    pub(super) namespace: String,
    pub(super) name: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Pod {
    pub(super) uid: String,
    pub(super) aliases: Vec<String>,
    /// Before 1.34, the kubelet goes on listing its devices.
    pub(super) has_ended: bool,
    pub(super) has_started: bool,
    /// The kubelet never lists what only an init container has. Zero once those are done.
    pub(super) init_gpus: usize,
    /// Before 1.34, it lists claims only behind a feature gate.
    pub(super) has_claims: bool,
    pub(super) details: Arc<JobDetails>,
}

impl Pod {
    /// About how much memory it takes, with its name and its allocation.
    pub(super) fn footprint(&self, pod_name: &PodName) -> usize {
        let names =
            [&pod_name.namespace, &pod_name.name, &self.uid].into_iter().chain(&self.aliases);
        let name_bytes: usize = names.map(|text| footprint(text)).sum();
        if self.has_ended {
            return size_of::<Self>() + name_bytes;
        }

        let JobDetails { team_label, workload, workload_kind, annotations, .. } = &*self.details;
        let labels = [team_label, workload, workload_kind].into_iter().flatten();
        let texts = labels.chain(annotations.keys()).chain(annotations.values());
        let text_bytes: usize = texts.map(|text| footprint(text)).sum();
        let map_bytes = if annotations.is_empty() { 0 } else { MAP_NODE_BYTES };
        size_of::<Self>() + size_of::<JobDetails>() + map_bytes + 2 * name_bytes + text_bytes
    }
}

/// The controller that a person made.
struct PodWorkload<'a> {
    kind: &'a str,
    name: &'a str,
}

fn parse_time(timestamp: &str) -> Option<UnixTime> {
    let timestamp: jiff::Timestamp = timestamp.parse().ok()?;
    Some(UnixTime::from_seconds(timestamp.as_second() as f64))
}

impl PodObject {
    pub(super) fn name(&self) -> PodName {
        PodName { namespace: self.metadata.namespace.clone(), name: self.metadata.name.clone() }
    }

    pub(super) fn summarize(&self, team_label: &str) -> Pod {
        let uid = self.metadata.uid.clone();
        // A node can have thousands of these, and they hold nothing.
        if self.has_ended() {
            static NO_DETAILS: LazyLock<Arc<JobDetails>> = LazyLock::new(Arc::default);
            return Pod { uid, has_ended: true, details: NO_DETAILS.clone(), ..Pod::default() };
        }

        let container_ids = self.container_ids();
        Pod {
            uid,
            has_ended: false,
            has_started: !container_ids.is_empty(),
            aliases: self.static_pod_hash().into_iter().chain(container_ids).collect(),
            init_gpus: self.init_gpus(),
            has_claims: !self.spec.resource_claims.is_empty(),
            details: self.details(team_label).into(),
        }
    }

    pub(super) fn details(&self, team_label: &str) -> JobDetails {
        let Metadata { namespace, name, labels, annotations, .. } = &self.metadata;
        let workload = self.workload();
        let for_us = annotations.select(MAX_ANNOTATIONS, |key| key.starts_with(OUR_ANNOTATIONS));
        let for_us = for_us.iter().filter_map(|(key, value)| label(key).zip(label(value)));

        JobDetails {
            namespace: label(namespace),
            pod_name: label(name),
            team_label: labels.get(team_label).and_then(|team| label(&team)),
            annotations: for_us.collect(),
            workload: workload.as_ref().and_then(|workload| label(workload.name)),
            workload_kind: workload.and_then(|workload| label(workload.kind)),
            started_at: self.status.start_time.as_deref().and_then(parse_time),
            ..JobDetails::default()
        }
    }

    fn has_ended(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    fn is_static(&self) -> bool {
        self.metadata.controller().is_some_and(|controller| controller.kind == "Node")
    }

    /// Only the kubelet may make a mirror pod, so nobody else can claim another's hash.
    fn static_pod_hash(&self) -> Option<String> {
        if !self.is_static() {
            return None;
        }
        self.metadata.annotations.get("kubernetes.io/config.mirror")
    }

    fn container_ids(&self) -> Vec<String> {
        let status = &self.status;
        let containers = status.container_statuses.iter().chain(&status.init_container_statuses);
        containers
            .filter_map(|container| container.id.as_ref()?.split_once("://"))
            .map(|(_runtime, id)| id.to_owned())
            .collect()
    }

    /// Init containers run one at a time, and only while the pod is pending.
    fn init_gpus(&self) -> usize {
        if self.status.phase != "Pending" {
            return 0;
        }
        self.spec.init_containers.iter().map(InitContainer::gpus).max().unwrap_or(0)
    }

    fn workload(&self) -> Option<PodWorkload<'_>> {
        if self.is_static() {
            return None;
        }
        let controller = self.metadata.controller()?;

        // A Deployment names each of its ReplicaSets after itself and the template's hash.
        if controller.kind == "ReplicaSet"
            && let Some(hash) = self.metadata.labels.get("pod-template-hash")
            && let Some(name) = controller.name.strip_suffix(&format!("-{hash}"))
        {
            return Some(PodWorkload { kind: "Deployment", name });
        }
        Some(PodWorkload { kind: &controller.kind, name: &controller.name })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn owned_by(kind: &str, name: &str) -> Pod {
        let object = json!({
            "metadata": {
                "labels": {"pod-template-hash": "5d9c"},
                "annotations": {"kubernetes.io/config.mirror": "ab12", "gpuwarden/idle-after": "3h"},
                "ownerReferences": [{"apiVersion": "v1", "uid": "", "kind": kind, "name": name, "controller": true}],
            },
            "status": {"containerStatuses": [{"containerID": "containerd://c0de"}, {}]},
        });
        serde_json::from_value::<PodObject>(object).unwrap().summarize("team")
    }

    #[test]
    fn the_workload_is_the_controller_that_a_person_made() {
        let workload = |kind, name| {
            let details = owned_by(kind, name).details;
            Some(format!("{} {}", details.workload_kind.as_ref()?, details.workload.as_ref()?))
        };
        assert_eq!(workload("ReplicaSet", "web-5d9c").unwrap(), "Deployment web");
        assert_eq!(workload("ReplicaSet", "bare").unwrap(), "ReplicaSet bare");
        assert_eq!(workload("Job", "train-5d9c").unwrap(), "Job train-5d9c");
        assert_eq!(workload("Node", "n1"), None);
    }

    #[test]
    fn only_a_static_pod_goes_by_its_hash() {
        assert_eq!(owned_by("Node", "n1").aliases, ["ab12", "c0de"]);
        assert_eq!(owned_by("Job", "train").aliases, ["c0de"]);
    }

    #[test]
    fn only_our_annotations_are_kept() {
        let pod = owned_by("Job", "train");
        assert_eq!(pod.details.annotations.keys().collect::<Vec<_>>(), ["gpuwarden/idle-after"]);
    }
}
