//! Follows the node's labels in its scheduler, on which its price may depend.

use std::io;
use std::time::Duration;

use gpuwarden_config::{Config, NodeLabels};
use gpuwarden_model::allocation::Problem;
use gpuwarden_net::runtime;

use crate::backoff::{Backoff, jittered};
use crate::registry;

const READ_EVERY: Duration = Duration::from_mins(10);

/// There are none unless the scheduler gives nodes labels.
pub async fn read(config: &Config) -> Result<NodeLabels, Problem> {
    registry::for_labels(config).node_labels(config).await
}

/// Calls `notify` each time that they have been read.
pub fn follow(config: &Config, notify: impl Fn(NodeLabels) + Send + 'static) -> io::Result<()> {
    let config = config.clone();
    let runtime = runtime()?;
    std::thread::Builder::new()
        .name("labels".into())
        .spawn(move || runtime.block_on(keep_reading(&config, notify)))?;
    Ok(())
}

async fn keep_reading(config: &Config, notify: impl Fn(NodeLabels)) {
    let mut backoff = Backoff::default();
    let mut is_first_read = true;
    loop {
        let wait = match read(config).await {
            Ok(labels) => {
                notify(labels);
                jittered(READ_EVERY)
            }
            Err(problem) => {
                if is_first_read {
                    tracing::warn!("{problem}");
                }
                backoff.next(READ_EVERY)
            }
        };
        is_first_read = false;
        tokio::time::sleep(wait).await;
    }
}
