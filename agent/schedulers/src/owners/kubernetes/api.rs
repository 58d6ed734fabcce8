//! Reaching the API server.

use std::io::{self, ErrorKind};
use std::time::Duration;

use gpuwarden_io::input::too_large;
use gpuwarden_model::allocation::Problem;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::client::Body;
use kube::{Client, Config};
use tower::BoxError;

const PATIENCE: Duration = Duration::from_secs(30);

/// Of an answer that is read whole, such as a Node or a refusal.
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// Marks a request whose answer is parsed as it arrives, under limits of its own.
#[derive(Clone)]
pub(super) struct Streamed;

/// From `KUBECONFIG` or the user's own file, or else the pod's service account.
pub async fn connect() -> Result<Client, Problem> {
    // The client would repeat a refused eviction by itself, long after the pod was last seen idle.
    let config = Config::infer().await.map(|mut own| {
        own.default_retry = false;
        own
    });
    let client = config.map_err(kube::Error::InferConfig).and_then(Client::try_from);
    client.map(with_limit).map_err(|error| {
        Problem::new(
            format!("no credentials for Kubernetes: {error}"),
            "Give the pod a service account, or set KUBECONFIG",
        )
    })
}

/// The client by itself reads an answer of any size.
fn with_limit(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    let send = move |request: hyper::Request<Body>| {
        let client = client.clone();
        async move {
            let is_streamed = request.extensions().get::<Streamed>().is_some();
            let reply = client.send(request).await?;
            let is_exempt = is_streamed && reply.status().is_success();
            let limit = if is_exempt { usize::MAX } else { MAX_ANSWER_BYTES };
            kube::Result::<_>::Ok(reply.map(|body| Limited::new(body, limit).map_err(name_limit)))
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

fn name_limit(error: BoxError) -> BoxError {
    if error.is::<LengthLimitError>() {
        too_large("the answer", MAX_ANSWER_BYTES).into()
    } else {
        error
    }
}

pub(super) fn problem(what: &str, error: &kube::Error) -> Problem {
    refusal(
        what,
        error,
        "Let the agent's account list and watch pods, and for DRA list resourceslices",
    )
}

/// `fix` is for when the agent lacks the right.
pub fn refusal(what: &str, error: &kube::Error, fix: &'static str) -> Problem {
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
            Problem::new(format!("cannot {what}: {}", status.message), fix)
        }
        kube::Error::Service(cause) if is_too_large(cause) => Problem::new(
            format!("cannot {what}: {cause}"),
            "Delete the objects that are no longer needed, such as finished pods",
        ),
        _ => Problem::new(
            format!("cannot {what}: {error}"),
            "See whether the node reaches the API server",
        ),
    }
}

fn is_too_large(error: &BoxError) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::FileTooLarge)
}

/// The client's own time-out is minutes long, for the sake of watches.
pub async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(PATIENCE, request)
        .await
        .map_err(|late| kube::Error::Service(late.into()))?
}
