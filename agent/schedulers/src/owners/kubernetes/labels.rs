//! The node's labels, on which its price may depend.

use std::time::Duration;

use gpuwarden_config::{Config, NodeLabels, SourceName};
use gpuwarden_model::allocation::{AllocationSource, Problem};
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use super::api::{connect, in_time, refusal};
use crate::owners::{Backoff, jittered, scheduler};

const READ_EVERY: Duration = Duration::from_mins(10);

pub async fn read(config: &Config) -> Result<NodeLabels, Problem> {
    if config.sampling.source == SourceName::Sim
        || scheduler(config) != Some(AllocationSource::Kubernetes)
    {
        return Ok(NodeLabels::new());
    }
    let node = in_time(Api::<Node>::all(connect().await?).get_metadata(&config.node_name())).await;
    let what = "read the node's labels for cost.factor, so nothing has a price";
    let node = node.map_err(|error| refusal(what, &error, "Let the agent's account get nodes"))?;
    Ok(node.metadata.labels.unwrap_or_default())
}

/// Calls `tell` each time that they have been read.
pub fn follow(config: &Config, tell: impl Fn(NodeLabels) + Send + 'static) -> std::io::Result<()> {
    let (config, runtime) = (config.clone(), gpuwarden_net::runtime()?);
    let follow = async move {
        let (mut backoff, mut has_spoken) = (Backoff::default(), false);
        loop {
            let wait = match read(&config).await.map(&tell) {
                Ok(()) => jittered(READ_EVERY),
                Err(problem) => {
                    if !has_spoken {
                        tracing::warn!("{problem}");
                    }
                    backoff.next(READ_EVERY)
                }
            };
            has_spoken = true;
            tokio::time::sleep(wait).await;
        }
    };
    std::thread::Builder::new()
        .name("labels".into())
        .spawn(move || runtime.block_on(follow))
        .map(drop)
}
