//! The team that a Namespace's label names.

use gpuwarden_model::allocation::{Problem, label};
use kube::Client;
use serde::Deserialize;

use super::metadata::Metadata;
use super::read;
use super::rights::pods_problem;

#[derive(Deserialize)]
struct NamespaceObject {
    metadata: Metadata,
}

pub(super) async fn team(
    client: &Client,
    namespace: &str,
    team_label: &str,
) -> Result<Option<String>, Problem> {
    let object: NamespaceObject = read::get(client, "/api/v1/namespaces", namespace)
        .await
        .map_err(|error| pods_problem("read a pod's Namespace for its team", &error))?;
    Ok(object.metadata.labels.get(team_label).and_then(|team| label(&team)))
}
