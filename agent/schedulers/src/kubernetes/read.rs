//! Lists, watches and single objects of the API server, read into only the fields that we use.

use std::io;

use bytes::{Buf, Bytes};
use gpuwarden_io::input::too_large;
use gpuwarden_net::json_list::{self, Layout};
use http_body_util::BodyExt;
use kube::Client;
use kube::api::{GetParams, ListParams, Request, WatchParams};
use kube::client::Body;
use kube::core::Status;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::api::{Streamed, in_time};

/// etcd stores 1.5 MiB of an object by default, and JSON can take six bytes for one. A lower limit
/// would let one user's pod hide all the others.
const MAX_OBJECT_BYTES: usize = 16 << 20;

const LIST: Layout = Layout {
    path: &["items"],
    summary_key: "metadata",
    max_item_bytes: MAX_OBJECT_BYTES,
    max_bytes: 1 << 30,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ListMetadata {
    pub(super) resource_version: String,
    /// Empty on the last page.
    #[serde(rename = "continue")]
    pub(super) next_page: String,
}

/// For an answer that is too large or has another form.
pub(super) fn unreadable(error: io::Error) -> kube::Error {
    kube::Error::Service(error.into())
}

async fn open(
    client: &Client,
    request: Result<hyper::Request<Vec<u8>>, kube::core::request::Error>,
) -> kube::Result<Body> {
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    request.extensions_mut().insert(Streamed);
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }

    let body = body.collect().await?.to_bytes();
    // A proxy's refusal is no Status.
    let status = serde_json::from_slice(&body)
        .unwrap_or_else(|_| Status::failure(String::from_utf8_lossy(&body).trim(), ""));
    Err(kube::Error::Api(status.with_code(head.status.as_u16()).boxed()))
}

/// Gives each object under `path` to `keep`, which puts what it wants of it into `kept`.
pub(super) async fn list<Object: DeserializeOwned, Kept: Send + 'static>(
    client: &Client,
    path: &str,
    params: &ListParams,
    kept: Kept,
    keep: impl FnMut(&mut Kept, Object) -> io::Result<()> + Send + 'static,
) -> kube::Result<(Kept, ListMetadata)> {
    in_time(async {
        let body = open(client, Request::new(path).list(params)).await?;
        json_list::read(body, LIST, kept, keep).await.map_err(unreadable)
    })
    .await
}

pub(super) async fn get<Object: DeserializeOwned>(
    client: &Client,
    path: &str,
    name: &str,
) -> kube::Result<Object> {
    in_time(async {
        let mut body = open(client, Request::new(path).get(name, &GetParams::default())).await?;
        let mut json = Vec::new();
        while let Some(chunk) = next_chunk(&mut body).await? {
            append(&mut json, &chunk)?;
        }
        serde_json::from_slice(&json).map_err(kube::Error::SerdeError)
    })
    .await
}

async fn next_chunk(body: &mut Body) -> kube::Result<Option<Bytes>> {
    let frame = body.frame().await.transpose()?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn append(object: &mut Vec<u8>, more: &[u8]) -> kube::Result<()> {
    if object.len() + more.len() > MAX_OBJECT_BYTES {
        return Err(unreadable(too_large("one object", MAX_OBJECT_BYTES)));
    }
    object.extend_from_slice(more);
    Ok(())
}

pub(super) enum WatchUpdate<Object> {
    Changed(Object),
    Deleted(Object),
    /// An object that has nothing but a version to go on from.
    Bookmark(Object),
    Error(Box<Status>),
}

/// A watch, which has an event on each line.
pub(super) struct EventStream {
    body: Body,
    unread: Bytes,
    line: Vec<u8>,
}

impl EventStream {
    pub(super) async fn open(
        client: &Client,
        path: &str,
        params: &WatchParams,
        since: &str,
    ) -> kube::Result<Self> {
        let body = in_time(open(client, Request::new(path).watch(params, since))).await?;
        Ok(Self { body, unread: Bytes::new(), line: Vec::new() })
    }

    /// `None` when the watch has ended. Nothing is lost if the call is given up.
    pub(super) async fn next<Object: DeserializeOwned>(
        &mut self,
    ) -> kube::Result<Option<WatchUpdate<Object>>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                append(&mut self.line, &self.unread[..end])?;
                self.unread.advance(end + 1);
                let line = std::mem::take(&mut self.line);
                return parse_event(&line).map(Some).map_err(kube::Error::SerdeError);
            }
            append(&mut self.line, &self.unread)?;
            self.unread = Bytes::new();

            // Proxies cut long watches. Whether the server has gone shows when the next one is opened.
            let Ok(Some(chunk)) = next_chunk(&mut self.body).await else { return Ok(None) };
            self.unread = chunk;
        }
    }
}

fn parse_event<Object: DeserializeOwned>(line: &[u8]) -> serde_json::Result<WatchUpdate<Object>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "UPPERCASE")]
    enum EventKind {
        Added,
        Modified,
        Deleted,
        Bookmark,
        Error,
    }
    #[derive(Deserialize)]
    struct EventLine<'a> {
        #[serde(rename = "type")]
        kind: EventKind,
        #[serde(borrow)]
        object: &'a RawValue,
    }

    let EventLine { kind, object } = serde_json::from_slice(line)?;
    match kind {
        EventKind::Added | EventKind::Modified => {
            serde_json::from_str(object.get()).map(WatchUpdate::Changed)
        }
        EventKind::Deleted => serde_json::from_str(object.get()).map(WatchUpdate::Deleted),
        EventKind::Bookmark => serde_json::from_str(object.get()).map(WatchUpdate::Bookmark),
        EventKind::Error => serde_json::from_str(object.get()).map(WatchUpdate::Error),
    }
}
