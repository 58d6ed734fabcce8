//! `gpuwarden uncordon`, as the agent answers it.

use std::time::{Duration, Instant};

use gpuwarden_model::cordon::{CordonOutcome, DesiredState};
use tokio::sync::oneshot;

use super::engine_channel::{Message, Post};
use crate::export::{ControlReply, SharedSnapshot};

const PATIENCE: Duration = Duration::from_secs(10);

pub(super) async fn uncordon(post: Post, board: SharedSnapshot, accept: bool) -> ControlReply {
    let before = board.load().snapshot.cordon.clone();
    let (taken, shown) = oneshot::channel();
    post.send(Message::Uncordon { accept, taken });
    let _ = shown.await;
    let Some(incident) = before.open_incident() else { return Ok("no incident is open".into()) };
    let closed =
        format!("incident {} is {}", incident.id, if accept { "accepted" } else { "acknowledged" });

    let began = Instant::now();
    loop {
        let now = board.load().snapshot.cordon.clone();
        if let Some(cause) = now.open_incident().and_then(|own| own.causes.first()) {
            let offer = if cause.advice.contains("--accept") {
                ""
            } else {
                ". To return the node although the fault is there, run `gpuwarden uncordon --accept`"
            };
            return Err(format!(
                "{closed}, but a fault is still there, and has opened another: {}: {}. {}{offer}",
                cause.device, cause.evidence, cause.advice
            ));
        }
        if now.desired == DesiredState::Untouched {
            return Ok(match before.outcome {
                Some(CordonOutcome::CordonedByOthers) => {
                    closed + ". The node stays out of service, since that is someone else's doing"
                }
                _ if before.is_cordoned() => closed + ", and our cordon is lifted",
                _ => closed + ". We had not cordoned the node",
            });
        }
        if began.elapsed() > PATIENCE {
            let why = now.obstacle().unwrap_or("the scheduler has not answered");
            return Err(format!(
                "{closed}, but our cordon is not lifted yet, and the agent keeps trying: {why}"
            ));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
