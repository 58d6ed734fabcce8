//! Cordoning in Kubernetes. The cordon and the annotation that marks it as ours change together.

pub(super) mod api;
mod leases;

use std::time::Duration;

use futures_util::TryStreamExt;
use gpuwarden_config::{Config, MaxNodes};
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::cordon::{CordonMark, NodeState};
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::api::{Patch, PatchParams, WatchEvent, WatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use self::api::{has_code, now, object};
use self::leases::Leases;
use super::{Scheduler, Setback};
use crate::owners::jittered;
use crate::owners::kubernetes::api::{connect, in_time, refusal};

/// Both the annotation's key, and that of the label that exempts a node.
const KEY: &str = "gpuwarden/cordon";
const CONDITION: &str = "GPUUnhealthy";
const RIGHTS: &str = "Give the agent's account the rights that the manual lists under Cordon";

/// A watch that has silently died delays nothing by more than this.
const LONGEST_WATCH: Duration = Duration::from_mins(2);

pub(super) struct Kubernetes {
    name: String,
    seen: Option<(Client, Node)>,
    leases: Leases,
}

fn problem(what: &str, error: &kube::Error) -> Problem {
    match error {
        kube::Error::Api(status) if status.code == 404 => Problem::new(
            format!("cannot {what}: {}", status.message),
            "Set NODE_NAME or host.node_name to the Node's name, and see that the agent's namespace exists",
        ),
        _ => refusal(what, error, RIGHTS),
    }
}

fn condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|own| own.type_ == CONDITION)
}

fn view(node: &Node) -> NodeState {
    NodeState {
        is_overwritten: false,
        is_blank: !node.annotations().contains_key(KEY) && condition(node).is_none(),
        is_out: node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true),
        mark: node.annotations().get(KEY).and_then(|text| CordonMark::parse(text)),
        is_exempt: node.labels().get(KEY).is_some_and(|own| own == "never"),
    }
}

impl Kubernetes {
    pub(super) fn new(config: &Config) -> Self {
        Self { name: config.node_name(), seen: None, leases: Leases::default() }
    }

    fn seen(&self) -> &(Client, Node) {
        self.seen.as_ref().expect("a look comes first")
    }

    /// Fails with a conflict if anyone has changed the node since we looked.
    async fn write(&mut self, mark: Option<&CordonMark>, is_out: bool) -> Result<(), Setback> {
        let (client, node) = self.seen().clone();
        let before = view(&node);
        if (before.mark.as_ref(), before.is_out) == (mark, is_out) {
            return Ok(());
        }
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": node.resource_version(), "annotations": {KEY: mark.map(CordonMark::to_string)}},
            "spec": {"unschedulable": is_out.then_some(true)},
        }));
        let params =
            PatchParams { field_manager: Some("gpuwarden".into()), ..PatchParams::default() };
        match in_time(Api::all(client.clone()).patch(&self.name, &params, &patch)).await {
            Ok(node) => self.seen = Some((client, node)),
            Err(error) if has_code(&error, 409) => return Err(Setback::Conflict),
            Err(error) => return Err(problem("change the node", &error).into()),
        }
        match mark {
            Some(mark) => self.event("Warning", CONDITION, &mark.to_string()).await,
            None if before.is_out && !is_out => {
                self.event("Normal", "GPUCordonLifted", "gpuwarden has lifted its cordon").await
            }
            None => {}
        }
        Ok(())
    }

    async fn event(&self, kind: &str, reason: &str, message: &str) {
        let (client, node) = self.seen();
        let subject =
            json!({"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": node.uid()});
        if let Err(error) = api::event(client, &self.name, subject, [kind, reason, message]).await {
            tracing::warn!("{}", problem("record an Event", &error));
        }
    }

    pub(super) async fn examine(mut self) -> Result<String, Problem> {
        self.look().await?;
        let (client, _) = self.seen();
        let (leases, namespace) = ("coordination.k8s.io", client.default_namespace());
        let rights = [
            ["list watch patch", "", "nodes", ""],
            ["patch", "", "nodes/status", ""],
            ["create", "", "events", "default"],
            ["list create delete", leases, "leases", namespace],
        ];
        api::require(client, &rights, RIGHTS).await?;
        Ok(format!("the agent can cordon {}, with Leases in {namespace}", self.name))
    }
}

impl Scheduler for Kubernetes {
    /// Connecting anew picks up a token that has been rotated.
    async fn look(&mut self) -> Result<NodeState, Problem> {
        let client = connect().await?;
        let node = in_time(Api::all(client.clone()).get(&self.name))
            .await
            .map_err(|error| problem("read the node", &error))?;
        Ok(view(&self.seen.insert((client, node)).1))
    }

    async fn cordon(&mut self, mark: &CordonMark, limit: MaxNodes) -> Result<(), Setback> {
        let (client, node) = self.seen().clone();
        let before = view(&node);
        match self.leases.take(&client, &node, mark.incident, limit).await {
            // It is out already, and only its Lease has been lost.
            Err(Setback::Brake(_)) if before.is_out => {}
            taken => taken?,
        }
        let written = self.write(Some(mark), true).await;
        // A place that we cannot use must not be kept from others.
        if matches!(&written, Err(Setback::Failed(problem)) if problem.fix == RIGHTS)
            && !before.is_out
        {
            leases::give_up(&client, &self.name).await?;
        }
        written
    }

    async fn keep(&mut self, mark: &CordonMark, limit: MaxNodes) -> Result<(), Setback> {
        self.cordon(mark, limit).await
    }

    async fn release(&mut self) -> Result<(), Setback> {
        let before = view(&self.seen().1);
        self.write(None, before.is_out && before.mark.is_none()).await?;
        Ok(leases::give_up(&self.seen().0, &self.name).await?)
    }

    async fn announce(&mut self, incident: Option<&CordonMark>) -> Result<(), Problem> {
        let (client, node) = self.seen().clone();
        let shown = condition(&node)
            .filter(|own| own.status == "True")
            .map(|own| own.message.clone().unwrap_or_default());
        let message = incident.map(CordonMark::to_string);
        if shown == message {
            return Ok(());
        }
        let (status, reason) =
            if incident.is_some() { ("True", "IncidentOpen") } else { ("False", "NoIncident") };
        let condition = json!({"type": CONDITION, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": now(), "lastTransitionTime": now()});
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        let patched = in_time(Api::<Node>::all(client).patch_status(
            &self.name,
            &PatchParams::default(),
            &patch,
        ))
        .await;
        patched.map(drop).map_err(|error| problem("set the node's condition", &error))
    }

    async fn changed(&mut self) {
        let (client, node) = self.seen();
        let (api, before, span) =
            (Api::<Node>::all(client.clone()), view(node), jittered(LONGEST_WATCH));
        let params = WatchParams::default()
            .fields(&format!("metadata.name={}", self.name))
            .disable_bookmarks();
        let watch = async {
            // With no version, the first event is the node as it is now.
            let mut events = std::pin::pin!(api.watch(&params, "").await.ok()?);
            loop {
                match events.try_next().await.ok()?? {
                    WatchEvent::Added(node) | WatchEvent::Modified(node)
                        if view(&node) == before => {}
                    WatchEvent::Error(_) => return None,
                    _ => return Some(()),
                }
            }
        };
        if tokio::time::timeout(span, watch).await == Ok(None) {
            tokio::time::sleep(jittered(super::LONGEST_WAIT)).await;
        }
    }
}
