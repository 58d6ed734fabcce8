//! `/api/v1/history?gpu=UUID_OR_INDEX&since=60s`.

use std::time::Duration;

use hyper::StatusCode;

use crate::engine::Snapshot;
use crate::recording;

const DEFAULT_SPAN: Duration = Duration::from_mins(1);

pub(super) fn answer(snapshot: &Snapshot, query: &str) -> Result<Vec<u8>, (StatusCode, String)> {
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
    Ok(serde_json::to_vec(&recording::history(snapshot, gpu, span)).expect("every key is a string"))
}
