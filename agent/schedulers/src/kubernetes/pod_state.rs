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
    active_deadline_seconds: Option<u64>,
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

    /// `None` if it has no deadline.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let deadline = Duration::from_secs(self.spec.active_deadline_seconds?);
        Some(deadline.saturating_sub(age(self.status.start_time.as_deref())?))
    }

    pub(super) fn is_grouped(&self) -> bool {
        let has_group_key =
            |map: &StringMap| !map.select(1, |key| GROUP_KEYS.contains(&key)).is_empty();
        has_group_key(&self.metadata.labels)
            || has_group_key(&self.metadata.annotations)
            || self.spec.workload_ref.is_some()
            || self.spec.scheduling_group.is_some()
    }
}
