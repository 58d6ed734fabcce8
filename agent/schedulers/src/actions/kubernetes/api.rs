//! What the cordon and the reaper both ask of the API server.

use gpuwarden_model::allocation::Problem;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Event;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::owners::kubernetes::api::{in_time, refusal};

pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

pub fn object<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("an object of our own making")
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
}

/// `subject` is a reference to the object that it is about.
pub async fn event(
    client: &Client,
    node: &str,
    subject: Value,
    [kind, reason, message]: [&str; 3],
) -> kube::Result<()> {
    // Kubernetes keeps the events of nodes there.
    let api = Api::namespaced(client.clone(), subject["namespace"].as_str().unwrap_or("default"));
    let event: Event = object(json!({
        "metadata": {"generateName": format!("{}.", subject["name"].as_str().unwrap_or_default())},
        "involvedObject": subject,
        "source": {"component": "gpuwarden", "host": node},
        "type": kind, "reason": reason, "message": message,
        "count": 1, "firstTimestamp": now(), "lastTimestamp": now(),
    }));
    in_time(api.create(&PostParams::default(), &event)).await.map(drop)
}

/// Each right is some verbs, a group, a resource and a namespace. The error names those we lack.
pub async fn require(
    client: &Client,
    rights: &[[&str; 4]],
    fix: &'static str,
) -> Result<(), Problem> {
    let mut missing = Vec::new();
    for &[verbs, group, resource, namespace] in rights {
        let (kind, part) = resource.split_once('/').unwrap_or((resource, ""));
        for verb in verbs.split(' ') {
            let attributes = json!({"verb": verb, "group": group, "resource": kind, "subresource": part, "namespace": namespace});
            let review: SelfSubjectAccessReview =
                object(json!({"metadata": {}, "spec": {"resourceAttributes": attributes}}));
            let answer =
                in_time(Api::all(client.clone()).create(&PostParams::default(), &review)).await;
            if !answer
                .map_err(|error| refusal("check our rights", &error, fix))?
                .status
                .is_some_and(|own| own.allowed)
            {
                missing.push(format!("{verb} {resource}"));
            }
        }
    }
    match &*missing {
        [] => Ok(()),
        _ => Err(Problem::new(format!("the agent may not {}", missing.join(", ")), fix)),
    }
}
