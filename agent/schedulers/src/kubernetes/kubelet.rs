//! The kubelet's pod-resources socket, to which the agent makes two kinds of unary gRPC call.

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

use super::kubelet_decoder::{Decoder, add_to_offer};
use super::offer::Offer;
use super::pod_resources::PodResources;
use super::protobuf::{DecodeError, FRAME_BYTES, ItemStream};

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
        let gpu_resources = self.gpu_resources.clone();
        let mut decoder = Decoder::new(&gpu_resources);
        self.ask("List", |pod| decoder.add_pod(pod)).await?;
        Ok(decoder.pods)
    }

    pub(super) async fn offer(&mut self) -> Result<Offer, Problem> {
        let mut offer = Offer::default();
        self.ask("GetAllocatableResources", |devices| add_to_offer(&mut offer, devices)).await?;
        Ok(offer)
    }

    async fn ask(
        &mut self,
        method: &str,
        on_item: impl FnMut(&[u8]) -> Result<(), DecodeError>,
    ) -> Result<(), Problem> {
        let outcome = tokio::time::timeout(TIMEOUT, self.call(method, on_item)).await;
        outcome.unwrap_or(Err(KubeletError::TimedOut)).map_err(|error| {
            Problem::new(
                format!("cannot ask the kubelet at {}: {error}", self.socket.display()),
                "Run the agent as root, with the folder of host.kubelet_socket mounted",
            )
        })
    }

    /// Keeps the connection only if all goes well.
    async fn call(
        &mut self,
        method: &str,
        mut on_item: impl FnMut(&[u8]) -> Result<(), DecodeError>,
    ) -> Result<(), KubeletError> {
        let mut connection = match self.connection.take() {
            Some(connection) if !connection.is_closed() => connection,
            _ => connect(&self.socket).await?,
        };
        let (head, mut body) = connection.send_request(request(method)).await?.into_parts();

        // A call that fails at once has its status in the head, and any other in the trailers.
        let mut status_headers = head.headers;
        let mut items = ItemStream::new();
        while let Some(frame) = body.frame().await {
            match frame?.into_trailers() {
                Ok(trailers) => status_headers = trailers,
                Err(frame) => items.add(&frame.into_data().unwrap_or_default(), &mut on_item)?,
            }
        }
        check_status(&status_headers)?;

        items.finish()?;
        self.connection = Some(connection);
        Ok(())
    }
}

async fn connect(socket: &Path) -> Result<SendRequest<Full<Bytes>>, KubeletError> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);
    Ok(sender)
}

/// Its message is empty.
fn request(method: &str) -> Request<Full<Bytes>> {
    Request::post(format!("http://localhost/v1.PodResourcesLister/{method}"))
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
