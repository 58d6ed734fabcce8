//! Pods. They are evicted and never deleted, so that disruption budgets hold.

use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_model::allocation::{JobDetails, Problem};
use gpuwarden_model::reaper::{
    JobReview, LIMIT_ANNOTATION, ReaperObstacle, ReaperReply, ReaperRequest,
};
use k8s_openapi::api::core::v1::Pod as ApiPod;
use kube::api::{ListParams, PostParams};
use kube::{Api, Client};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Found, since};
use crate::actions::kubernetes::api::{event, require};
use crate::owners::kubernetes::api::{connect, in_time, refusal};
use crate::owners::kubernetes::metadata::Metadata;
use crate::owners::kubernetes::{PodObject, read};

const RIGHTS: &str = "Give the agent's account the rights that the manual lists under Reaper";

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

pub(super) struct Pod {
    client: Client,
    node: String,
    namespace: String,
    name: String,
    uid: String,
}

/// What only the reaper reads of a pod.
#[derive(Default, Deserialize)]
#[serde(default)]
struct PodState {
    metadata: Metadata,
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
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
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
    running: Option<Running>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Running {
    started_at: Option<String>,
}

#[derive(Deserialize)]
struct Job {
    metadata: Metadata,
    spec: JobSpec,
}

#[derive(Deserialize)]
struct JobSpec {
    parallelism: Option<i64>,
}

fn age(time: &Option<String>) -> Option<Duration> {
    let second = time.as_ref()?.parse::<jiff::Timestamp>().ok()?.as_second();
    Some(since(second.try_into().ok()?))
}

impl PodState {
    /// Time in init containers and image pulls does not count. A container's restart does.
    fn running_for(&self) -> Option<Duration> {
        let PodStatus { phase, conditions, container_statuses, .. } = &self.status;
        let initialized = conditions.iter().find(|condition| condition.kind == "Initialized")?;
        let first_runs = container_statuses.iter().filter(|status| status.restart_count == 0);
        let ages = first_runs.filter_map(|status| age(&status.state.running.as_ref()?.started_at));
        let is_running = phase == "Running" && self.metadata.deletion_timestamp.is_none();
        is_running.then_some(ages.fold(age(&initialized.last_transition_time)?, Duration::min))
    }

    fn is_grouped(&self) -> bool {
        let marks = [&self.metadata.labels, &self.metadata.annotations];
        marks.iter().any(|marks| !marks.select(1, |key| GROUP_KEYS.contains(&key)).is_empty())
            || self.spec.workload_ref.is_some()
            || self.spec.scheduling_group.is_some()
    }
}

/// A list needs no further right, and finds a pod whose name is too long for a label.
async fn find_running(
    client: &Client,
    node: &str,
    namespace: &str,
    uid: String,
) -> kube::Result<Option<(PodObject, PodState)>> {
    let keep = move |found: &mut Option<_>, json: Box<RawValue>| {
        let object: PodObject = serde_json::from_str(json.get())?;
        if object.metadata.uid == uid {
            *found = Some((object, serde_json::from_str(json.get())?));
        }
        Ok(())
    };
    let path = format!("/api/v1/namespaces/{namespace}/pods");
    let params =
        ListParams::default().fields(&format!("spec.nodeName={node},status.phase=Running"));
    let (found, _) = read::list(client, &path, &params, None, keep).await?;
    Ok(found)
}

impl Pod {
    /// Why it must not be evicted: others may depend on it, or its controller would bring it back.
    async fn why_spared(
        &self,
        pod: &PodState,
        details: &JobDetails,
        kinds: &[String],
    ) -> Result<Option<String>, Problem> {
        if pod.is_grouped() {
            return Ok(Some("it is in a pod group".into()));
        }
        let Some(controller) = pod.metadata.controller() else { return Ok(None) };
        let kind = controller.kind.as_str();
        let workload = details.workload_kind.as_deref().unwrap_or(kind);
        let is_allowed = |kind: &str| kinds.iter().any(|own| own.eq_ignore_ascii_case(kind));
        let not_listed =
            |kind| format!("it belongs to a {kind}, which is not in reaper.owner_kinds");
        if is_allowed(kind) || is_allowed(workload) {
            return Ok(None);
        } else if kind != "Job" || controller.api_version != "batch/v1" {
            return Ok(Some(not_listed(workload)));
        }
        let path = format!("/apis/batch/v1/namespaces/{}/jobs", self.namespace);
        let job = read::get(&self.client, &path, &controller.name).await;
        let Job { metadata, spec } =
            job.map_err(|error| refusal("read its Job", &error, RIGHTS))?;
        let above = metadata.controller();
        Ok(match above.filter(|own| own.kind != "CronJob" && !is_allowed(&own.kind)) {
            Some(above) => Some(not_listed(&above.kind)),
            None => {
                (spec.parallelism != Some(1)).then(|| "its Job runs several pods at once".into())
            }
        })
    }

    async fn event(&self, event_of: [&str; 3]) -> Result<(), Problem> {
        let Self { client, node, namespace, name, uid } = self;
        let subject = json!({"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid});
        event(client, node, subject, event_of)
            .await
            .map_err(|error| refusal("record an Event", &error, RIGHTS))
    }
}

impl Found for Pod {
    async fn read(
        intent: &ReaperRequest,
        config: &Config,
    ) -> Result<Option<(Self, JobReview)>, Problem> {
        let (client, node, uid) = (connect().await?, config.node_name(), intent.job.id.to_string());
        let namespace = intent.details.namespace.clone().unwrap_or_default();
        let found = find_running(&client, &node, &namespace, uid.clone()).await;
        let found = found.map_err(|error| refusal("read the pod", &error, RIGHTS))?;
        let Some((object, pod)) = found else { return Ok(None) };
        let Some(running_for) = pod.running_for() else { return Ok(None) };

        let name = pod.metadata.name.clone();
        let extend_command =
            format!("kubectl -n {namespace} annotate --overwrite pod {name} {LIMIT_ANNOTATION}=");
        let deadline = pod.spec.active_deadline_seconds.map(Duration::from_secs);
        let (own, details) = (
            Self { client, node, namespace, name, uid },
            object.details(&config.owners.team_label),
        );
        let review = JobReview {
            running_for: Some(running_for),
            time_left: deadline
                .zip(age(&pod.status.start_time))
                .map(|(all, gone)| all.saturating_sub(gone)),
            other_nodes: None,
            obstacle: own
                .why_spared(&pod, &details, &config.reaper.owner_kinds)
                .await?
                .map(ReaperObstacle::Spared),
            details,
            extend_command,
        };
        Ok(Some((own, review)))
    }

    async fn tell(&self, text: &str, is_warning: bool) -> Result<ReaperReply, Problem> {
        self.event(if is_warning {
            ["Warning", "GPUIdle", text]
        } else {
            ["Normal", "GPUIdleWithdrawn", text]
        })
        .await
        .map(|()| ReaperReply::Done)
    }

    async fn end(&self, reason: &str, check: impl Fn() -> Result<(), String>) -> ReaperReply {
        let Self { client, namespace, name, uid, .. } = self;
        // A StatefulSet uses its names again.
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        if let Err(why) = check() {
            return ReaperReply::Blocked(why);
        }
        let (api, params) =
            (Api::<ApiPod>::namespaced(client.clone(), namespace), PostParams::default());
        match in_time(api.create_subresource::<_, Value>("eviction", name, &params, &eviction))
            .await
        {
            Ok(_) => {
                let told = self.event(["Warning", "GPUIdleEvicted", reason]).await;
                told.unwrap_or_else(|problem| tracing::warn!("{problem}"));
                ReaperReply::Done
            }
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409 | 429) => {
                ReaperReply::Blocked(
                    Problem::new(status.message.trim_end_matches('.'), "It is tried again")
                        .to_string(),
                )
            }
            Err(error) => ReaperReply::Failed(refusal("evict it", &error, RIGHTS).to_string()),
        }
    }
}

pub(super) async fn examine() -> Result<String, Problem> {
    let rights = [
        ["get", "batch", "jobs", ""],
        ["create", "", "events", ""],
        ["create", "", "pods/eviction", ""],
    ];
    require(&connect().await?, &rights, RIGHTS).await?;
    Ok("the agent can evict idle pods".into())
}
