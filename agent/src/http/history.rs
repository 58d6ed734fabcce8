//! `/api/v1/history?gpu=UUID_OR_INDEX&since=60s`: every recent sample of one GPU or MIG instance.

use std::time::Duration;

use gpuwarden_engine::{GpuSnapshot, Snapshot};

use super::query::QueryString;
use super::response::Rejection;
use super::streaming::{self, BodyChunks};
use crate::recording::{RecordedHistory, RecordedSample};

const DEFAULT_SPAN: Duration = Duration::from_mins(1);

struct HistoryRequest<'a> {
    /// An index or a UUID.
    gpu: &'a str,
    mig_instance: Option<&'a str>,
    span: Duration,
}

impl<'a> HistoryRequest<'a> {
    /// If a key is repeated, its last value counts.
    fn parse(query: &'a QueryString) -> Result<Self, Rejection> {
        let mut gpu = None;
        let mut mig_instance = None;
        let mut span = DEFAULT_SPAN;
        for (key, value) in query.pairs() {
            match key {
                "gpu" => gpu = Some(value),
                "mig_instance" => mig_instance = Some(value),
                "since" => {
                    let reason = format!("since={value} is not a duration like 60s or 5m");
                    span = humantime::parse_duration(value)
                        .map_err(|_| Rejection::bad_request(reason))?;
                }
                _ => {
                    let reason = format!("{key}={value} is none of gpu=, mig_instance= and since=");
                    return Err(Rejection::bad_request(reason));
                }
            }
        }
        let gpu = gpu.ok_or_else(|| {
            Rejection::bad_request("name a GPU by its index or UUID, as in ?gpu=0")
        })?;
        Ok(Self { gpu, mig_instance, span })
    }

    fn find<'s>(&self, snapshot: &'s Snapshot) -> Option<&'s GpuSnapshot> {
        let is_named = |gpu: &&GpuSnapshot| {
            gpu.info.uuid == self.gpu || gpu.info.index.to_string() == self.gpu
        };
        // A GPU that has gone can have the same index as one that is up.
        let gpu = snapshot.gpus.iter().filter(is_named).max_by_key(|gpu| gpu.up)?;
        let Some(id) = self.mig_instance else { return Some(gpu) };
        gpu.instances
            .iter()
            .find(|instance| instance.mig.as_ref().is_some_and(|mig| mig.id.to_string() == id))
    }
}

pub(super) fn json(snapshot: &Snapshot, query: &QueryString) -> Result<BodyChunks, Rejection> {
    let request = HistoryRequest::parse(query)?;
    let gpu = request
        .find(snapshot)
        .ok_or_else(|| Rejection::not_found("this node has no such GPU or instance"))?;

    let start = snapshot.at.saturating_sub(request.span);
    let samples = streaming::samples(gpu.history.clone(), start, |at, readings| {
        Some(RecordedSample::of(at, readings))
    });
    Ok(streaming::concat(vec![
        streaming::text(head(snapshot, gpu)),
        samples,
        streaming::text("]}"),
    ]))
}

/// The JSON up to the first sample.
fn head(snapshot: &Snapshot, gpu: &GpuSnapshot) -> String {
    let empty = RecordedHistory::of(snapshot, gpu, [(); 0]);
    let json = serde_json::to_string(&empty).expect("every key is a string");
    json.strip_suffix("]}").expect("the samples are the last field").into()
}
