//! Warns and evicts pods. They are never deleted, so that disruption budgets hold.

use futures_util::future::LocalBoxFuture;
use gpuwarden_model::allocation::{JobDetails, Problem};
use gpuwarden_model::reaper::{JobReview, LIMIT_ANNOTATION, ReaperObstacle, ReaperReply};
use hyper::StatusCode;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{ListParams, PostParams};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::api::{connect, in_time};
use super::events::{self, EventType, NewEvent};
use super::metadata::Metadata;
use super::pod::PodObject;
use super::pod_state::PodState;
use super::read;
use super::rights::reaper_problem;
use crate::scheduler::{JobNotice, JobQuery, LastCheck, ReapableJob, ReviewedJob};

/// With these the API server says that it has not evicted the pod: the pod has gone, another has its
/// name, or a disruption budget forbids it.
const NOT_EVICTED: [StatusCode; 3] =
    [StatusCode::NOT_FOUND, StatusCode::CONFLICT, StatusCode::TOO_MANY_REQUESTS];

struct RunningPod {
    client: Client,
    node: String,
    namespace: String,
    name: String,
    uid: String,
}

/// What the reaper reads of a `batch/v1` Job.
#[derive(Deserialize)]
struct BatchJob {
    metadata: Metadata,
    spec: BatchJobSpec,
}

#[derive(Deserialize)]
struct BatchJobSpec {
    parallelism: Option<i64>,
}

pub(super) async fn find_pod(query: JobQuery<'_>) -> Result<Option<ReviewedJob>, Problem> {
    let JobQuery { request, config, .. } = query;
    let client = connect().await?;
    let node = config.node_name();
    let namespace = request.details.namespace.clone().unwrap_or_default();
    let uid = request.job.id.to_string();

    let listed = find_running(&client, &node, &namespace, uid.clone())
        .await
        .map_err(|error| reaper_problem("read the pod", &error))?;
    let Some((object, state)) = listed else { return Ok(None) };
    let Some(running_for) = state.running_for() else { return Ok(None) };

    let pod = RunningPod { client, node, namespace, name: state.metadata.name.clone(), uid };
    let details = object.details(&config.owners.team_label);
    let time_left = state.time_left();
    let why_spared = pod.why_spared(&state, &details, &config.reaper.owner_kinds).await?;
    let review = JobReview {
        details,
        running_for: Some(running_for),
        time_left,
        other_nodes: None,
        obstacle: why_spared.map(ReaperObstacle::Spared),
        extend_command: pod.extend_command(),
    };
    Ok(Some(ReviewedJob { job: Box::new(pod), review }))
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
            let state: PodState = serde_json::from_str(json.get())?;
            *found = Some((object, state));
        }
        Ok(())
    };

    let path = format!("/api/v1/namespaces/{namespace}/pods");
    let params =
        ListParams::default().fields(&format!("spec.nodeName={node},status.phase=Running"));
    let (found, _) = read::list(client, &path, &params, None, keep).await?;
    Ok(found)
}

fn kind_not_listed(kind: &str) -> String {
    format!("it belongs to a {kind}, which is not in reaper.owner_kinds")
}

impl RunningPod {
    fn extend_command(&self) -> String {
        let Self { namespace, name, .. } = self;
        format!("kubectl -n {namespace} annotate --overwrite pod {name} {LIMIT_ANNOTATION}=")
    }

    /// Why it must not be evicted: others may depend on it, or its controller would bring it back.
    async fn why_spared(
        &self,
        state: &PodState,
        details: &JobDetails,
        owner_kinds: &[String],
    ) -> Result<Option<String>, Problem> {
        if state.is_grouped() {
            return Ok(Some("it is in a pod group".into()));
        }
        let Some(controller) = state.metadata.controller() else { return Ok(None) };

        let is_listed =
            |kind: &str| owner_kinds.iter().any(|listed| listed.eq_ignore_ascii_case(kind));
        let workload_kind = details.workload_kind.as_deref().unwrap_or(&controller.kind);
        if is_listed(&controller.kind) || is_listed(workload_kind) {
            return Ok(None);
        }
        if controller.kind != "Job" || controller.api_version != "batch/v1" {
            return Ok(Some(kind_not_listed(workload_kind)));
        }

        let job = self.read_job(&controller.name).await?;
        if let Some(owner) = job.metadata.controller()
            && owner.kind != "CronJob"
            && !is_listed(&owner.kind)
        {
            return Ok(Some(kind_not_listed(&owner.kind)));
        }
        if job.spec.parallelism != Some(1) {
            return Ok(Some("its Job runs several pods at once".into()));
        }
        Ok(None)
    }

    async fn read_job(&self, name: &str) -> Result<BatchJob, Problem> {
        let path = format!("/apis/batch/v1/namespaces/{}/jobs", self.namespace);
        let job = read::get(&self.client, &path, name).await;
        job.map_err(|error| reaper_problem("read its Job", &error))
    }

    async fn record_event(&self, event: NewEvent<'_>) -> Result<(), Problem> {
        let subject = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..ObjectReference::default()
        };
        let recorded = events::record(&self.client, &self.node, &subject, event).await;
        recorded.map_err(|error| reaper_problem("record an Event", &error))
    }

    async fn evict(&self) -> kube::Result<()> {
        // A StatefulSet uses its names again, so the UID must match too.
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": self.namespace, "name": self.name},
            "deleteOptions": {"preconditions": {"uid": self.uid}},
        });
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let params = PostParams::default();
        let request =
            pods.create_subresource::<_, Value>("eviction", &self.name, &params, &eviction);
        in_time(request).await?;
        Ok(())
    }
}

fn reply_to_failed_eviction(error: &kube::Error) -> ReaperReply {
    match error {
        kube::Error::Api(status) if NOT_EVICTED.iter().any(|code| *code == status.code) => {
            let problem = Problem::new(status.message.trim_end_matches('.'), "It is tried again");
            ReaperReply::Blocked(problem.to_string())
        }
        _ => ReaperReply::Failed(reaper_problem("evict it", error).to_string()),
    }
}

impl ReapableJob for RunningPod {
    fn notify<'a>(
        &'a self,
        notice: JobNotice,
        message: &'a str,
    ) -> LocalBoxFuture<'a, Result<ReaperReply, Problem>> {
        let event = match notice {
            JobNotice::Warning => {
                NewEvent { event_type: EventType::Warning, reason: "GPUIdle", message }
            }
            JobNotice::Withdrawal => {
                NewEvent { event_type: EventType::Normal, reason: "GPUIdleWithdrawn", message }
            }
        };
        Box::pin(async move {
            self.record_event(event).await?;
            Ok(ReaperReply::Done)
        })
    }

    fn end<'a>(
        &'a self,
        message: &'a str,
        last_check: LastCheck<'a>,
    ) -> LocalBoxFuture<'a, ReaperReply> {
        Box::pin(async move {
            if let Err(reason) = last_check() {
                return ReaperReply::Blocked(reason.to_string());
            }
            if let Err(error) = self.evict().await {
                return reply_to_failed_eviction(&error);
            }

            let event =
                NewEvent { event_type: EventType::Warning, reason: "GPUIdleEvicted", message };
            if let Err(problem) = self.record_event(event).await {
                tracing::warn!("{problem}");
            }
            ReaperReply::Done
        })
    }
}
