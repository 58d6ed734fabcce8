//! The kubelet's pod-resources socket: one unary gRPC call, with only the fields that we use.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use gpuwarden_model::allocation::Problem;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::pod_resources::{Decoder, FRAME_BYTES};

const PATIENCE: Duration = Duration::from_secs(5);
const FIX: &str = "Run the agent as root, with the folder of host.kubelet_socket mounted";

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PodResources {
    pub(super) name: String,
    pub(super) namespace: String,
    /// Those that have a claim, or a device that may be a GPU.
    pub(super) containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Container {
    pub(super) name: String,
    pub(super) devices: Vec<PluginDevices>,
    pub(super) claims: Vec<Claim>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct PluginDevices {
    pub(super) resource: String,
    pub(super) ids: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Claim {
    pub(super) name: String,
    pub(super) devices: Vec<ClaimedDevice>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClaimedDevice {
    pub(super) driver: String,
    pub(super) pool: String,
    pub(super) name: String,
}

impl PodResources {
    /// Each with its container. Sites rename the resource, and NVIDIA's NICs share its prefix, so the
    /// id counts too. `resources` are further names that mean GPUs.
    pub(super) fn gpus_by_container(&self, resources: &[String]) -> Vec<(&str, &str)> {
        let mut found = Vec::new();
        for Container { name: container, devices, .. } in &self.containers {
            for PluginDevices { resource, ids } in devices {
                let name = resource.strip_prefix("nvidia.com/");
                let is_gpu = resources.contains(resource)
                    || name.is_some_and(|own| {
                        own == "gpu" || own.starts_with("gpu.") || own.starts_with("mig-")
                    });
                let is_wanted = |id: &&String| {
                    is_gpu || (name.is_some() && (id.starts_with("GPU-") || id.starts_with("MIG-")))
                };
                found.extend(ids.iter().filter(is_wanted).map(|id| (&**container, &**id)));
            }
        }
        found
    }

    /// Sorted, since the kubelet's order varies.
    pub(super) fn gpu_ids(&self) -> Vec<&str> {
        let mut ids: Vec<_> = self.gpus_by_container(&[]).into_iter().map(|(_, id)| id).collect();
        ids.sort_unstable();
        ids
    }

    /// Each with its container and its claim.
    pub(super) fn claims_by_container(&self) -> impl Iterator<Item = (&str, &str, &ClaimedDevice)> {
        let claims = self
            .containers
            .iter()
            .flat_map(|own| own.claims.iter().map(|claim| (&*own.name, claim)));
        let all = claims.flat_map(|(container, claim)| {
            claim.devices.iter().map(move |own| (container, &*claim.name, own))
        });
        all.filter(|own| own.2.driver == super::slices::DRIVER)
    }

    pub(super) fn has_claims(&self) -> bool {
        self.containers.iter().any(|own| !own.claims.is_empty())
    }

    pub(super) fn has_gpus(&self) -> bool {
        !self.gpu_ids().is_empty() || !self.claimed_gpus().is_empty()
    }

    pub(super) fn claimed_gpus(&self) -> Vec<&ClaimedDevice> {
        let mut claimed: Vec<_> = self.claims_by_container().map(|own| own.2).collect();
        claimed.sort();
        claimed
    }
}

pub(super) struct Kubelet {
    socket: PathBuf,
    gpu_resources: Vec<String>,
    connection: Option<SendRequest<Full<Bytes>>>,
}

impl Kubelet {
    /// `gpu_resources` are the names of resources that mean GPUs, besides NVIDIA's own.
    pub(super) fn new(socket: &Path, gpu_resources: &[String]) -> Self {
        Self { socket: socket.into(), gpu_resources: gpu_resources.into(), connection: None }
    }

    pub(super) async fn list(&mut self) -> Result<Vec<PodResources>, Problem> {
        let outcome = tokio::time::timeout(PATIENCE, self.call()).await;
        outcome.context("it does not answer").flatten().map_err(|error| {
            Problem::new(
                format!("cannot ask the kubelet at {}: {error}", self.socket.display()),
                FIX,
            )
        })
    }

    /// Keeps the connection only if all goes well.
    async fn call(&mut self) -> anyhow::Result<Vec<PodResources>> {
        let mut sender = match self.connection.take().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let stream = TokioIo::new(tokio::net::UnixStream::connect(&self.socket).await?);
                let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
                tokio::spawn(connection);
                sender
            }
        };
        let request = hyper::Request::post("http://localhost/v1.PodResourcesLister/List")
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(Full::from(&[0; FRAME_BYTES][..]))?;
        let (head, mut body) = sender.send_request(request).await?.into_parts();
        let mut decoder = Decoder::new(&self.gpu_resources);
        // A call that fails at once has its status in the head.
        let mut ending = head.headers;
        while let Some(frame) = body.frame().await {
            match frame?.into_trailers() {
                Ok(trailers) => ending = trailers,
                Err(frame) => decoder.add(&frame.into_data().unwrap_or_default())?,
            }
        }
        let field =
            |name| ending.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        ensure!(field("grpc-status") == "0", "it refuses: {}", field("grpc-message"));
        let pods = decoder.finish()?;
        self.connection = Some(sender);
        Ok(pods)
    }
}

#[cfg(test)]
impl PodResources {
    pub(super) fn with(name: &str, resource: &str, ids: &[&str]) -> Self {
        let ids = ids.iter().map(|&id| id.into()).collect();
        let devices = vec![PluginDevices { resource: resource.into(), ids }];
        let containers = vec![Container { name: "main".into(), devices, claims: Vec::new() }];
        Self { name: name.into(), namespace: "lab".into(), containers }
    }
}
