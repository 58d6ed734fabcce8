//! Connects to the API server, limits its answers, and explains its errors.

use std::io::{self, ErrorKind};
use std::time::Duration;

use gpuwarden_io::input::too_large;
use gpuwarden_model::allocation::Problem;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::StatusCode;
use kube::client::Body;
use kube::{Client, Config};
use serde::de::DeserializeOwned;
use tower::BoxError;

/// The name under which the API server records the fields that the agent has set.
pub(super) const FIELD_MANAGER: &str = "gpuwarden";

const TIMEOUT: Duration = Duration::from_secs(30);

/// Of an answer that is read whole, such as a Node or a refusal.
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// Marks a request whose answer is parsed as it arrives, under limits of its own.
#[derive(Clone)]
pub(super) struct Streamed;

/// From `KUBECONFIG` or the user's kubeconfig file, or else the pod's service account.
pub async fn connect() -> Result<Client, Problem> {
    let client = new_client().await.map_err(|error| {
        Problem::new(
            format!("no credentials for Kubernetes: {error}"),
            "Give the pod a service account, or set KUBECONFIG",
        )
    })?;
    Ok(with_limit(client))
}

async fn new_client() -> kube::Result<Client> {
    let mut config = Config::infer().await.map_err(kube::Error::InferConfig)?;
    // The client would repeat a refused eviction by itself, long after the pod was last seen idle.
    config.default_retry = false;
    Client::try_from(config)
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
            kube::Result::<_>::Ok(
                reply.map(|body| Limited::new(body, limit).map_err(explain_limit)),
            )
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

fn explain_limit(error: BoxError) -> BoxError {
    if error.is::<LengthLimitError>() {
        too_large("the answer", MAX_ANSWER_BYTES).into()
    } else {
        error
    }
}

pub(super) fn object_from_json<T: DeserializeOwned>(json: serde_json::Value) -> T {
    serde_json::from_value(json).expect("the agent's JSON has the object's form")
}

pub(super) fn has_status(error: &kube::Error, code: StatusCode) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// Whether the agent lacks the right to make the request.
pub(super) fn is_denied(error: &kube::Error) -> bool {
    has_status(error, StatusCode::UNAUTHORIZED) || has_status(error, StatusCode::FORBIDDEN)
}

/// Says "cannot" and the action, with the cause. `rights_fix` is for when the request was denied.
pub(super) fn request_problem(
    action: &str,
    error: &kube::Error,
    rights_fix: &'static str,
) -> Problem {
    match error {
        kube::Error::Api(status) if is_denied(error) => {
            Problem::new(format!("cannot {action}: {}", status.message), rights_fix)
        }
        kube::Error::Service(cause) if is_too_large(cause) => Problem::new(
            format!("cannot {action}: {cause}"),
            "Delete the objects that are no longer needed, such as finished pods",
        ),
        _ => Problem::new(
            format!("cannot {action}: {error}"),
            "See whether the node reaches the API server",
        ),
    }
}

fn is_too_large(error: &BoxError) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::FileTooLarge)
}

/// Gives the request a time-out. The client's is minutes long, for the sake of watches.
pub async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(TIMEOUT, request)
        .await
        .map_err(|elapsed| kube::Error::Service(elapsed.into()))?
}
