//! The kubelet's pod-resources socket, to which the agent makes one unary gRPC call.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use gpuwarden_model::allocation::Problem;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{self, SendRequest};
use hyper::{HeaderMap, Request};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;

use super::kubelet_decoder::{DecodeError, Decoder, FRAME_BYTES};
use super::pod_resources::PodResources;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum KubeletError {
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error(transparent)]
    Http(#[from] hyper::Error),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("it does not answer")]
    TimedOut,
    #[error("it refuses: {message}")]
    Refused { message: String },
}

pub(super) struct Kubelet {
    socket: PathBuf,
    gpu_resources: Vec<String>,
    connection: Option<SendRequest<Full<Bytes>>>,
}

impl Kubelet {
    /// `gpu_resources` are the names of resources that mean GPUs, besides NVIDIA's.
    pub(super) fn new(socket: &Path, gpu_resources: &[String]) -> Self {
        Self { socket: socket.into(), gpu_resources: gpu_resources.into(), connection: None }
    }

    pub(super) async fn list(&mut self) -> Result<Vec<PodResources>, Problem> {
        let outcome = tokio::time::timeout(TIMEOUT, self.call()).await;
        outcome.unwrap_or(Err(KubeletError::TimedOut)).map_err(|error| {
            Problem::new(
                format!("cannot ask the kubelet at {}: {error}", self.socket.display()),
                "Run the agent as root, with the folder of host.kubelet_socket mounted",
            )
        })
    }

    /// Keeps the connection only if all goes well.
    async fn call(&mut self) -> Result<Vec<PodResources>, KubeletError> {
        let mut connection = match self.connection.take() {
            Some(connection) if !connection.is_closed() => connection,
            _ => connect(&self.socket).await?,
        };
        let (head, mut body) = connection.send_request(list_request()).await?.into_parts();

        // A call that fails at once has its status in the head, and any other in the trailers.
        let mut status_headers = head.headers;
        let mut decoder = Decoder::new(&self.gpu_resources);
        while let Some(frame) = body.frame().await {
            match frame?.into_trailers() {
                Ok(trailers) => status_headers = trailers,
                Err(frame) => decoder.add(&frame.into_data().unwrap_or_default())?,
            }
        }
        check_status(&status_headers)?;

        let pods = decoder.finish()?;
        self.connection = Some(connection);
        Ok(pods)
    }
}

async fn connect(socket: &Path) -> Result<SendRequest<Full<Bytes>>, KubeletError> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);
    Ok(sender)
}

/// Its message is empty.
fn list_request() -> Request<Full<Bytes>> {
    Request::post("http://localhost/v1.PodResourcesLister/List")
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(Full::from(&[0; FRAME_BYTES][..]))
        .expect("its parts are constants")
}

fn check_status(headers: &HeaderMap) -> Result<(), KubeletError> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if header("grpc-status") == "0" {
        return Ok(());
    }
    Err(KubeletError::Refused { message: header("grpc-message").into() })
}
