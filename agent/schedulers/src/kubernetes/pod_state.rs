//! What only the reaper reads of a pod.

use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::metadata::{Metadata, StringMap};
use crate::scheduler::time_since;

/// The labels and annotations by which gang schedulers and their operators group pods.
const GROUP_KEYS: [&str; 11] = [
    "scheduling.x-k8s.io/pod-group",
    "pod-group.scheduling.sigs.k8s.io",
    "pod-group.scheduling.sigs.k8s.io/name",
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/group-name",
    "kueue.x-k8s.io/pod-group-name",
    "pod-group-name",
    "gang.scheduling.koordinator.sh/name",
    "yunikorn.apache.org/task-group-name",
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/name",
];

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const PREFER_NO_EVICTION: &str = "descheduler.alpha.kubernetes.io/prefer-no-eviction";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PodState {
    pub(super) metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    workload_ref: Option<IgnoredAny>,
    scheduling_group: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    start_time: Option<String>,
    conditions: Vec<PodCondition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodCondition {
    #[serde(rename = "type")]
    kind: String,
    last_transition_time: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: u32,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    running: Option<RunningState>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RunningState {
    started_at: Option<String>,
}

fn age(timestamp: Option<&str>) -> Option<Duration> {
    let timestamp: jiff::Timestamp = timestamp?.parse().ok()?;
    let unix_seconds = timestamp.as_second().try_into().ok()?;
    Some(time_since(unix_seconds))
}

impl PodState {
    /// `None` unless it is running. Time in init containers and image pulls does not count, and a
    /// container's restart does not start the count again.
    pub(super) fn running_for(&self) -> Option<Duration> {
        let PodStatus { phase, conditions, container_statuses, .. } = &self.status;
        if phase != "Running" || self.metadata.deletion_timestamp.is_some() {
            return None;
        }

        let initialized = conditions.iter().find(|condition| condition.kind == "Initialized")?;
        let since_initialized = age(initialized.last_transition_time.as_deref())?;
        let first_runs = container_statuses.iter().filter(|status| status.restart_count == 0);
        let container_ages = first_runs
            .filter_map(|status| age(status.state.running.as_ref()?.started_at.as_deref()));
        Some(container_ages.fold(since_initialized, Duration::min))
    }

    /// KAI and Volcano put every pod into a group. One that is named after the pod or one of its owners,
    /// whose UIDs these are, ties it to nothing else.
    pub(super) fn is_grouped(&self, own_uids: &[&str]) -> bool {
        let names_group = |map: &StringMap| {
            let groups = map.select(GROUP_KEYS.len(), |key| GROUP_KEYS.contains(&key));
            groups.values().any(|group| !own_uids.iter().any(|uid| group.ends_with(uid)))
        };
        names_group(&self.metadata.labels)
            || names_group(&self.metadata.annotations)
            || self.spec.workload_ref.is_some()
            || self.spec.scheduling_group.is_some()
    }

    /// The annotation with which it asks an autoscaler or the descheduler not to disrupt it.
    pub(super) fn protection(&self) -> Option<&'static str> {
        let value = |key| self.metadata.annotations.get(key);
        // Karpenter also takes a time, which counts from the pod's start.
        let is_kept_by_karpenter = value(DO_NOT_DISRUPT).is_some_and(|value| {
            let age = age(self.status.start_time.as_deref());
            value == "true" || humantime::parse_duration(&value).is_ok_and(|time| age < Some(time))
        });

        if is_kept_by_karpenter {
            Some(DO_NOT_DISRUPT)
        } else if value(SAFE_TO_EVICT).as_deref() == Some("false") {
            Some(SAFE_TO_EVICT)
        } else {
            value(PREFER_NO_EVICTION).map(|_| PREFER_NO_EVICTION)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn annotated(key: &str, value: &str) -> PodState {
        let pod = json!({
            "metadata": {"annotations": {key: value}},
            "status": {"startTime": "2020-01-01T00:00:00Z"},
        });
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn a_pod_is_protected_for_as_long_as_it_asks_to_be() {
        for (key, value, is_protected) in [
            (DO_NOT_DISRUPT, "true", true),
            (DO_NOT_DISRUPT, "900000h", true),
            (DO_NOT_DISRUPT, "5m", false),
            (DO_NOT_DISRUPT, "false", false),
            (SAFE_TO_EVICT, "false", true),
            (SAFE_TO_EVICT, "true", false),
            (PREFER_NO_EVICTION, "", true),
        ] {
            assert_eq!(annotated(key, value).protection().is_some(), is_protected, "{key}={value}");
        }
    }

    #[test]
    fn a_group_that_is_named_after_the_pods_owner_is_no_gang() {
        assert!(!annotated("pod-group-name", "pg-notebook-1234").is_grouped(&["99", "1234"]));
        assert!(annotated("pod-group-name", "training").is_grouped(&["99", "1234"]));
    }
}
