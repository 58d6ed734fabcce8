//! One HTTP request, on a connection of its own.

use anyhow::anyhow;
use bytes::Bytes;
use gpuwarden_io::input::Budget;
use gpuwarden_model::text::plain;
use http_body_util::{BodyExt, Full};
use hyper::Response;
use hyper::body::Incoming;
use hyper::http::request::Builder;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

const MAX_BODY_BYTES: usize = 64 << 20;

/// Only the start of a failure's text is shown.
const FAILURE_BYTES: usize = 1024;

/// The answer's body is left to be read.
pub async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Builder,
    body: Bytes,
) -> anyhow::Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request.body(Full::new(body))?).await?)
}

pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Builder,
    body: Bytes,
) -> anyhow::Result<Response<Bytes>> {
    let (head, body) = send(stream, request, body).await?.into_parts();
    Ok(Response::from_parts(head, collect(body).await?))
}

pub async fn collect(mut body: Incoming) -> anyhow::Result<Bytes> {
    let mut budget = Budget::new("the answer", MAX_BODY_BYTES);
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        if let Some(chunk) = frame?.data_ref() {
            budget.spend(chunk.len())?;
            bytes.extend_from_slice(chunk);
        }
    }
    Ok(bytes.into())
}

/// The body of a success. Otherwise the error has the status, and the start of what was said.
pub fn success(reply: Response<Bytes>) -> anyhow::Result<Bytes> {
    if reply.status().is_success() {
        return Ok(reply.into_body());
    }
    Err(failure(reply.status(), reply.body()))
}

/// As `success`, for a body that has yet to be read.
pub async fn streamed_success(reply: Response<Incoming>) -> anyhow::Result<Incoming> {
    let (head, mut body) = reply.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let mut said = Vec::new();
    while said.len() < FAILURE_BYTES
        && let Some(Ok(frame)) = body.frame().await
    {
        said.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    Err(failure(head.status, &said))
}

fn failure(status: hyper::StatusCode, said: &[u8]) -> anyhow::Error {
    let said = String::from_utf8_lossy(&said[..said.len().min(FAILURE_BYTES)]);
    let start: String = said.lines().next().unwrap_or_default().chars().take(200).collect();
    anyhow!("{status}: {}", plain(&start))
}
