//! The little that we keep of a pod.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use gpuwarden_io::input::{MAP_NODE_BYTES, footprint};
use gpuwarden_model::allocation::{JobDetails, label};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::metadata::Metadata;

const OUR_ANNOTATIONS: &str = "gpuwarden/";
const MAX_ANNOTATIONS: usize = 8;

/// As the API server sends it. Its commands and environment are never read.
#[derive(Debug, Deserialize)]
pub struct PodObject {
    pub metadata: Metadata,
    #[serde(default)]
    status: Status,
    #[serde(default)]
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    init_containers: Vec<Container>,
    resource_claims: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    resources: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

impl Container {
    fn gpus(&self) -> usize {
        let own = self.resources.limits.iter().filter(|(name, _)| name.starts_with("nvidia.com/"));
        own.filter_map(|(_, count)| count.parse::<usize>().ok()).fold(0, usize::saturating_add)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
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

/// Namespace and name, which is all that the kubelet tells.
pub(super) type PodName = (String, String);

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
    pub(super) fn footprint(&self, (namespace, name): &PodName) -> usize {
        let JobDetails { team_label, workload, workload_kind, annotations, .. } = &*self.details;
        let names = [namespace, name, &self.uid].into_iter().chain(&self.aliases);
        let labels = [team_label, workload, workload_kind].into_iter().flatten();
        let map_bytes = if annotations.is_empty() { 0 } else { MAP_NODE_BYTES };
        let annotations = annotations.iter().flat_map(|(key, value)| [key, value]);
        let names: usize = names.map(|text| footprint(text)).sum();
        if self.has_ended {
            return size_of::<Self>() + names;
        }
        let others: usize = labels.chain(annotations).map(|text| footprint(text)).sum();
        size_of::<Self>() + size_of::<JobDetails>() + map_bytes + 2 * names + others
    }
}

fn unix_seconds(time: &str) -> Option<f64> {
    Some(time.parse::<jiff::Timestamp>().ok()?.as_second() as f64)
}

impl PodObject {
    pub fn details(&self, team_label: &str) -> JobDetails {
        Arc::unwrap_or_clone(self.reduce(team_label).1.details)
    }

    pub(super) fn name(&self) -> PodName {
        (self.metadata.namespace.clone(), self.metadata.name.clone())
    }

    pub(super) fn reduce(&self, team_label: &str) -> (PodName, Pod) {
        let Self { metadata, status, spec } = self;
        let Metadata { labels, annotations, .. } = metadata;
        let name = self.name();
        let uid = metadata.uid.clone();
        // A node can have thousands of these, and they hold nothing.
        if matches!(&*status.phase, "Succeeded" | "Failed") {
            static NO_DETAILS: LazyLock<Arc<JobDetails>> = LazyLock::new(Arc::default);
            let details = NO_DETAILS.clone();
            return (name, Pod { uid, has_ended: true, details, ..Pod::default() });
        }

        let controller = metadata.controller();
        // Only the kubelet may make a mirror pod, so nobody else can claim another's hash.
        let is_static = controller.as_ref().is_some_and(|own| own.kind == "Node");
        let hash = annotations.get("kubernetes.io/config.mirror").filter(|_| is_static);
        let containers = status.container_statuses.iter().chain(&status.init_container_statuses);
        let container_ids =
            containers.filter_map(|own| Some(own.id.as_ref()?.split_once("://")?.1.to_owned()));

        // A Deployment names each of its ReplicaSets after itself and the template's hash.
        let workload = controller.as_ref().filter(|_| !is_static).map(|owner| {
            let template = labels.get("pod-template-hash").filter(|_| owner.kind == "ReplicaSet");
            let deployment =
                template.and_then(|hash| owner.name.strip_suffix(&hash)?.strip_suffix('-'));
            deployment.map_or((&*owner.kind, &*owner.name), |name| ("Deployment", name))
        });
        let ours = annotations.select(MAX_ANNOTATIONS, |key| key.starts_with(OUR_ANNOTATIONS));
        let details = JobDetails {
            namespace: label(&name.0),
            pod_name: label(&name.1),
            team_label: labels.get(team_label).and_then(|team| label(&team)),
            annotations: ours
                .iter()
                .filter_map(|(key, value)| label(key).zip(label(value)))
                .collect(),
            workload: workload.and_then(|(_, name)| label(name)),
            workload_kind: workload.and_then(|(kind, _)| label(kind)),
            started_at: status.start_time.as_deref().and_then(unix_seconds),
            ..JobDetails::default()
        };
        let pod = Pod {
            uid,
            has_started: container_ids.clone().count() > 0,
            init_gpus: spec
                .init_containers
                .iter()
                .map(Container::gpus)
                .max()
                .filter(|_| status.phase == "Pending")
                .unwrap_or(0),
            has_claims: !spec.resource_claims.is_empty(),
            aliases: hash.into_iter().chain(container_ids).collect(),
            has_ended: false,
            details: details.into(),
        };
        (name, pod)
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
        serde_json::from_value::<PodObject>(object).unwrap().reduce("team").1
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
    fn only_a_static_pod_goes_by_its_hash_and_only_our_annotations_are_kept() {
        assert_eq!(owned_by("Node", "n1").aliases, ["ab12", "c0de"]);
        let pod = owned_by("Job", "train");
        assert_eq!(pod.aliases, ["c0de"]);
        assert_eq!(pod.details.annotations.keys().collect::<Vec<_>>(), ["gpuwarden/idle-after"]);
    }
}
