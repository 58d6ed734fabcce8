//! Large answers, made piece by piece as the client reads. A client that stops reading holds one
//! piece, and nothing that another client needs.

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
use super::workers::{TimedOut, Workers};

const PIECE_BYTES: usize = 32 * 1024;

/// The parts of an answer in their order, each made when it is asked for.
pub(super) type Pieces = Box<dyn Iterator<Item = Vec<u8>> + Send>;

pub(super) type Frames = LocalBoxStream<'static, Result<Frame<Bytes>, TimedOut>>;

pub(super) fn text(text: impl Into<Vec<u8>>) -> Pieces {
    Box::new(std::iter::once(text.into()))
}

pub(super) fn concat(parts: Vec<Pieces>) -> Pieces {
    Box::new(parts.into_iter().flatten())
}

/// The items of a JSON array, without its brackets: one for each sample from `start` on, unless
/// `item` leaves it out.
pub(super) fn samples<Item: Serialize>(
    tape: SampleHistory,
    start: Duration,
    item: impl Fn(Duration, &Readings) -> Option<Item> + Send + 'static,
) -> Pieces {
    let mut next_start = Some(start);
    let mut separator = "";
    Box::new(std::iter::from_fn(move || {
        let start = next_start.take()?;
        let mut piece = Vec::new();
        let mut latest = start;
        for (at, readings) in tape.since(start) {
            // Samples of the same millisecond stay together, since the next piece starts by time.
            if piece.len() >= PIECE_BYTES && at > latest {
                next_start = Some(at);
                break;
            }
            latest = latest.max(at);
            if let Some(item) = item(at, &readings) {
                piece.extend_from_slice(separator.as_bytes());
                serde_json::to_writer(&mut piece, &item).expect("every key is a string");
                separator = ",";
            }
        }
        Some(piece)
    }))
}

/// Has `workers` make each piece once the client has taken the one before.
pub(super) fn frames(pieces: Pieces, workers: Rc<Workers>, client: Client) -> Frames {
    let next_frame = move |mut pieces: Pieces| {
        let workers = workers.clone();
        async move {
            let (bytes, rest) = workers.run(client, move || (gather(&mut pieces), pieces)).await?;
            Ok((!bytes.is_empty()).then(|| (Frame::data(bytes.into()), rest)))
        }
    };
    stream::try_unfold(pieces, next_frame).boxed_local()
}

/// Joins small pieces. The result is empty at the end of the answer.
fn gather(pieces: &mut Pieces) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < PIECE_BYTES {
        let Some(piece) = pieces.next() else { break };
        bytes.extend(piece);
    }
    bytes
}
