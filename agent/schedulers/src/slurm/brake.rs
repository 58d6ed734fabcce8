//! Counts gpuwarden's drains in the whole cluster, to keep to `cordon.max_nodes`.
//!
//! A count fetches the node table, which holds up the controller. So a node that the limit holds back
//! remembers the drained nodes, asks about a few of them at each try, and counts again only once one
//! of them is back.

use std::collections::VecDeque;

use gpuwarden_config::MaxNodes;
use gpuwarden_model::allocation::Problem;

use super::node::{self, NodeRecord};
use crate::scheduler::CordonError;

const NODES_ASKED_AT_EACH_TRY: usize = 8;

#[derive(Default)]
pub(super) struct Brake {
    /// The count that last held this node back.
    held_back_by: Option<DrainCount>,
}

#[derive(Default)]
pub(super) struct DrainCount {
    drained_by_us: VecDeque<String>,
    /// Those that are powered down are among them, since Slurm starts them when they are needed.
    gpu_nodes: usize,
}

/// A node that is powered down has no failing GPU any more, although it keeps our drain.
fn takes_a_place(node: &NodeRecord) -> bool {
    node.is_drained_by_us() && !node.is_powered_down
}

impl DrainCount {
    pub(super) async fn take() -> Result<Self, Problem> {
        let mut drained = Vec::new();
        let mut gpu_nodes = 0;
        let count = |node: NodeRecord| {
            gpu_nodes += usize::from(node.has_gpus());
            if takes_a_place(&node) {
                drained.push(node.name);
            }
        };
        node::stream_table(None, count).await?;

        // So that the nodes that are held back do not all ask about the same few.
        fastrand::shuffle(&mut drained);
        Ok(Self { drained_by_us: drained.into(), gpu_nodes })
    }

    /// Whether this node may be drained, apart from the `own` drains in the count that are its own.
    pub(super) fn check(&self, max_nodes: MaxNodes, own: usize) -> Result<(), CordonError> {
        let cordoned = self.drained_by_us.len().saturating_sub(own);
        let limit = max_nodes.of(self.gpu_nodes);
        if cordoned < limit { Ok(()) } else { Err(CordonError::LimitReached { cordoned, limit }) }
    }

    async fn seems_to_hold(&mut self) -> Result<bool, Problem> {
        for _ in 0..NODES_ASKED_AT_EACH_TRY.min(self.drained_by_us.len()) {
            let node = node::read(&self.drained_by_us[0]).await?;
            if !node.is_some_and(|node| takes_a_place(&node)) {
                return Ok(false);
            }
            self.drained_by_us.rotate_left(1);
        }
        Ok(true)
    }
}

impl Brake {
    /// Fails unless there is room for one more drain.
    pub(super) async fn require_room(&mut self, max_nodes: MaxNodes) -> Result<(), CordonError> {
        if let Some(count) = &mut self.held_back_by
            && let Err(limit_reached) = count.check(max_nodes, 0)
            && count.seems_to_hold().await?
        {
            return Err(limit_reached);
        }

        let count = DrainCount::take().await?;
        let outcome = count.check(max_nodes, 0);
        self.held_back_by = outcome.is_err().then_some(count);
        outcome
    }
}
