//! Reads the labels of this node's Node.

use gpuwarden_config::{Config, NodeLabels};
use gpuwarden_model::allocation::Problem;
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use super::api::{connect, in_time, request_problem};

pub(super) async fn read(config: &Config) -> Result<NodeLabels, Problem> {
    let nodes = Api::<Node>::all(connect().await?);
    let node = in_time(nodes.get_metadata(&config.node_name())).await.map_err(|error| {
        let action = "read the node's labels for cost.factor, so nothing has a price";
        request_problem(action, &error, "Let the agent's account get nodes")
    })?;
    Ok(node.metadata.labels.unwrap_or_default())
}
