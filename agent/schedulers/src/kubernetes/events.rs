//! Records Events about the node and its pods.

use std::time::SystemTime;

use k8s_openapi::api::core::v1::{Event, ObjectReference};
use kube::api::PostParams;
use kube::{Api, Client};
use serde::Serialize;
use serde_json::json;

use super::api::{in_time, object_from_json};

/// Kubernetes keeps the Events of nodes there.
pub(super) const NODE_EVENTS_NAMESPACE: &str = "default";

#[derive(Clone, Copy, Serialize)]
pub(super) enum EventType {
    Normal,
    Warning,
}

pub(super) struct NewEvent<'a> {
    pub(super) event_type: EventType,
    pub(super) reason: &'a str,
    pub(super) message: &'a str,
}

/// The time, as the API server takes it.
pub(super) fn timestamp_now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// `node` is where the agent runs, and `subject` is what the Event is about.
pub(super) async fn record(
    client: &Client,
    node: &str,
    subject: &ObjectReference,
    event: NewEvent<'_>,
) -> kube::Result<()> {
    let name = subject.name.as_deref().unwrap_or_default();
    let namespace = subject.namespace.as_deref().unwrap_or(NODE_EVENTS_NAMESPACE);
    let now = timestamp_now();
    let event: Event = object_from_json(json!({
        "metadata": {"generateName": format!("{name}.")},
        "involvedObject": subject,
        "source": {"component": "gpuwarden", "host": node},
        "type": event.event_type,
        "reason": event.reason,
        "message": event.message,
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }));

    let events = Api::namespaced(client.clone(), namespace);
    in_time(events.create(&PostParams::default(), &event)).await?;
    Ok(())
}
