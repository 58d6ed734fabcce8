//! The routes that change something. Only the control socket has them.

use std::time::Duration;

use hyper::{Method, Request};
use tokio::sync::{mpsc, oneshot};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ControlRequest {
    Pause(Option<Duration>),
    Resume,
    Uncordon { accept: bool },
}

/// Either way, a sentence for the operator.
pub(crate) type ControlReply = Result<String, String>;

pub(crate) type ControlSender =
    mpsc::UnboundedSender<(ControlRequest, oneshot::Sender<ControlReply>)>;

impl ControlRequest {
    /// What to POST.
    pub(crate) fn route(self) -> String {
        match self {
            Self::Pause(None) => "/control/pause".into(),
            Self::Pause(Some(span)) => format!("/control/pause?seconds={}", span.as_secs_f64()),
            Self::Resume => "/control/resume".into(),
            Self::Uncordon { accept } => format!("/control/uncordon?accept={accept}"),
        }
    }

    pub(super) fn of<Body>(request: &Request<Body>) -> Option<Self> {
        match (request.method(), request.uri().path(), request.uri().query()) {
            (&Method::POST, "/control/pause", None) => Some(Self::Pause(None)),
            (&Method::POST, "/control/pause", Some(query)) => {
                let seconds = query.strip_prefix("seconds=")?.parse().ok()?;
                Some(Self::Pause(Some(Duration::try_from_secs_f64(seconds).ok()?)))
            }
            (&Method::POST, "/control/resume", None) => Some(Self::Resume),
            (&Method::POST, "/control/uncordon", Some(query)) => {
                Some(Self::Uncordon { accept: query.strip_prefix("accept=")?.parse().ok()? })
            }
            _ => None,
        }
    }

    pub(super) async fn give(self, orders: &ControlSender) -> ControlReply {
        let (reply, outcome) = oneshot::channel();
        // If nobody takes it, the reply is dropped with it.
        let _ = orders.send((self, reply));
        outcome.await.unwrap_or_else(|_| Err("the agent is stopping".into()))
    }
}
