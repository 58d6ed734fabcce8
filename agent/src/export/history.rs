//! `/api/v1/history?gpu=UUID_OR_INDEX&since=60s`.

use std::time::Duration;

use gpuwarden_engine::{GpuSnapshot, Snapshot};
use hyper::StatusCode;

use super::pieces::{self, Pieces};
use crate::recording::{RecordedHistory, RecordedSample};

const DEFAULT_SPAN: Duration = Duration::from_mins(1);

pub(super) fn answer(snapshot: &Snapshot, query: &str) -> Result<Pieces, (StatusCode, String)> {
    let bad = |reason: String| (StatusCode::BAD_REQUEST, reason + "\n");
    let (mut name, mut instance, mut span) = (None, None, DEFAULT_SPAN);
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=') {
            Some(("gpu", text)) => name = Some(text),
            Some(("mig_instance", text)) => instance = Some(text),
            Some(("since", text)) => {
                span = humantime::parse_duration(text)
                    .map_err(|_| bad(format!("since={text} is not a duration like 60s or 5m")))?
            }
            _ => return Err(bad(format!("{pair} is none of gpu=, mig_instance= and since="))),
        }
    }
    let name = name.ok_or_else(|| bad("name a GPU by its index or UUID, as in ?gpu=0".into()))?;
    let boards = snapshot
        .gpus
        .iter()
        .filter(|gpu| gpu.info.uuid == name || gpu.info.index.to_string() == name);
    let found = boards.max_by_key(|gpu| gpu.up).and_then(|board| match instance {
        None => Some(board),
        Some(id) => board
            .instances
            .iter()
            .find(|own| own.mig.as_ref().is_some_and(|mig| mig.id.to_string() == id)),
    });
    let gpu =
        found.ok_or((StatusCode::NOT_FOUND, "this node has no such GPU or instance\n".into()))?;
    let start = snapshot.at.saturating_sub(span);
    Ok(pieces::concat(vec![
        pieces::text(head(snapshot, gpu)),
        pieces::samples(gpu.history.clone(), start, |at, readings| {
            Some(RecordedSample::of(at, readings))
        }),
        pieces::text("]}"),
    ]))
}

/// The JSON up to the first sample.
fn head(snapshot: &Snapshot, gpu: &GpuSnapshot) -> String {
    let empty = RecordedHistory::of(snapshot, gpu, [(); 0]);
    let json = serde_json::to_string(&empty).expect("every key is a string");
    json.strip_suffix("]}").expect("the samples are the last field").into()
}
