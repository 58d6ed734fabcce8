//! The routes that change something. Only the control socket has them.

use std::time::Duration;

use hyper::{Method, Request};
use tokio::sync::{mpsc, oneshot};

use super::query::QueryString;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ControlRequest {
    Pause(Option<Duration>),
    Resume,
    Uncordon { accept: bool },
}

/// A sentence for the operator that says what was done, or why it was not.
pub(crate) type ControlReply = Result<String, String>;

pub(crate) type ControlSender =
    mpsc::UnboundedSender<(ControlRequest, oneshot::Sender<ControlReply>)>;

impl ControlRequest {
    /// The path and query to POST to.
    pub(crate) fn route(self) -> String {
        match self {
            Self::Pause(None) => "/control/pause".into(),
            Self::Pause(Some(span)) => format!("/control/pause?seconds={}", span.as_secs_f64()),
            Self::Resume => "/control/resume".into(),
            Self::Uncordon { accept } => format!("/control/uncordon?accept={accept}"),
        }
    }

    pub(super) fn parse<Body>(request: &Request<Body>) -> Option<Self> {
        if request.method() != Method::POST {
            return None;
        }
        let query = QueryString::of(request.uri());
        match request.uri().path() {
            "/control/pause" if query.is_empty() => Some(Self::Pause(None)),
            "/control/pause" => {
                let seconds = query.only("seconds")?.parse().ok()?;
                Some(Self::Pause(Some(Duration::try_from_secs_f64(seconds).ok()?)))
            }
            "/control/resume" if query.is_empty() => Some(Self::Resume),
            "/control/uncordon" => {
                Some(Self::Uncordon { accept: query.only("accept")?.parse().ok()? })
            }
            _ => None,
        }
    }

    pub(super) async fn send(self, daemon: &ControlSender) -> ControlReply {
        let (reply, outcome) = oneshot::channel();
        // If the daemon has stopped listening, `reply` is dropped, which ends the wait below.
        let _ = daemon.send((self, reply));
        outcome.await.unwrap_or_else(|_| Err("the agent is stopping".into()))
    }
}
