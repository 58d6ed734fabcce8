//! Large responses, made chunk by chunk as the client reads. A client that stops reading holds one
//! chunk, and nothing that another client needs.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use gpuwarden_engine::SampleHistory;
use gpuwarden_sampler::Readings;
use hyper::body::Frame;
use serde::Serialize;

use super::client::Client;
use super::thread_pool::{ThreadPool, TimedOut};

const CHUNK_BYTES: usize = 32 * 1024;

/// The parts of a response in their order, each made when it is asked for.
pub(super) type BodyChunks = Box<dyn Iterator<Item = Vec<u8>> + Send>;

pub(super) type Frames = LocalBoxStream<'static, Result<Frame<Bytes>, TimedOut>>;

pub(super) fn text(text: impl Into<Vec<u8>>) -> BodyChunks {
    Box::new(std::iter::once(text.into()))
}

pub(super) fn concat(parts: Vec<BodyChunks>) -> BodyChunks {
    Box::new(parts.into_iter().flatten())
}

/// The items of a JSON array, without its brackets: one for each sample from `start` on, unless
/// `item` leaves it out.
pub(super) fn samples<Item: Serialize>(
    history: SampleHistory,
    start: Duration,
    item: impl Fn(Duration, &Readings) -> Option<Item> + Send + 'static,
) -> BodyChunks {
    let mut next_start = Some(start);
    let mut separator = "";
    Box::new(std::iter::from_fn(move || {
        let start = next_start?;
        next_start = None;
        let mut chunk = Vec::new();
        let mut latest = start;
        for (at, readings) in history.since(start) {
            // Samples of the same millisecond stay together, since the next chunk starts by time.
            if chunk.len() >= CHUNK_BYTES && at > latest {
                next_start = Some(at);
                break;
            }
            latest = latest.max(at);
            if let Some(item) = item(at, &readings) {
                chunk.extend_from_slice(separator.as_bytes());
                serde_json::to_writer(&mut chunk, &item).expect("every key is a string");
                separator = ",";
            }
        }
        Some(chunk)
    }))
}

/// Has `pool` make each chunk once the client has taken the one before.
pub(super) fn frames(chunks: BodyChunks, pool: Rc<ThreadPool>, client: Client) -> Frames {
    let next_frame = move |mut chunks: BodyChunks| {
        let pool = pool.clone();
        async move {
            let (bytes, rest) =
                pool.run(client, move || (next_frame_bytes(&mut chunks), chunks)).await?;
            Ok((!bytes.is_empty()).then(|| (Frame::data(bytes.into()), rest)))
        }
    };
    stream::try_unfold(chunks, next_frame).boxed_local()
}

/// Joins small chunks. The result is empty at the end of the response.
fn next_frame_bytes(chunks: &mut BodyChunks) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < CHUNK_BYTES {
        let Some(chunk) = chunks.next() else { break };
        bytes.extend(chunk);
    }
    bytes
}
