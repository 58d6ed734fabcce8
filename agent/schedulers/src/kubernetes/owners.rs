//! Follows a pod's controllers up to the topmost, which is the object that a person made.

use gpuwarden_model::allocation::{JobDetails, label};
use hyper::StatusCode;
use kube::Client;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::api::{has_status, is_denied};
use super::metadata::{Metadata, OwnerReference};
use super::read;

/// Owners can name each other in a circle.
const MAX_OWNERS: usize = 8;

pub(super) struct PodOwner {
    pub(super) reference: OwnerReference,
    /// `None` if it has gone, or the agent may not read it.
    pub(super) object: Option<OwnerObject>,
}

#[derive(Deserialize)]
pub(super) struct OwnerObject {
    pub(super) metadata: Metadata,
    /// Its form depends on the kind.
    pub(super) spec: Option<Box<RawValue>>,
}

/// The path of the objects of that kind in the namespace.
pub(super) fn collection_path(owner: &OwnerReference, namespace: &str) -> String {
    let root = if owner.api_version.contains('/') { "apis" } else { "api" };
    let plural = owner.kind.to_lowercase() + "s";
    format!("/{root}/{}/namespaces/{namespace}/{plural}", owner.api_version)
}

/// A pod's maker writes the reference, and it goes into a URL.
fn is_plain(owner: &OwnerReference) -> bool {
    let is_name = |text: &str| {
        text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
    };
    is_name(&owner.kind) && is_name(&owner.name) && owner.api_version.splitn(2, '/').all(is_name)
}

async fn get(
    client: &Client,
    namespace: &str,
    owner: &OwnerReference,
) -> kube::Result<Option<OwnerObject>> {
    if !is_plain(owner) {
        return Ok(None);
    }
    match read::get::<OwnerObject>(client, &collection_path(owner, namespace), &owner.name).await {
        Ok(object) => Ok((object.metadata.uid == owner.uid).then_some(object)),
        Err(error) if is_denied(&error) || has_status(&error, StatusCode::NOT_FOUND) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The pod's controller comes first. The list ends early, with an owner that cannot be read.
pub(super) async fn chain(
    client: &Client,
    namespace: &str,
    controller: Option<&OwnerReference>,
) -> kube::Result<Vec<PodOwner>> {
    let mut owners = Vec::new();
    let mut next = controller.cloned();
    while let Some(reference) = next.filter(|_| owners.len() < MAX_OWNERS) {
        let object = get(client, namespace, &reference).await?;
        next = object.as_ref().and_then(|object| object.metadata.controller()).cloned();
        owners.push(PodOwner { reference, object });
    }
    Ok(owners)
}

/// `None` if the owners say no more than the pod itself does.
pub(super) fn topmost(owners: &[PodOwner]) -> Option<&OwnerReference> {
    let has_read_any = owners.first()?.object.is_some();
    Some(&owners.last()?.reference).filter(|_| has_read_any)
}

pub(super) fn set_workload(details: &mut JobDetails, topmost: Option<&OwnerReference>) {
    if let Some(owner) = topmost {
        details.workload = label(&owner.name);
        details.workload_kind = label(&owner.kind);
    }
}
