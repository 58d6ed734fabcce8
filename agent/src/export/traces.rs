//! `/api/v1/traces?since=30s`: every GPU's utilization and power at the full rate, for the live views.

use std::time::Duration;

use gpuwarden_engine::{GpuSnapshot, Snapshot};
use gpuwarden_sampler::Signal;
use hyper::StatusCode;
use serde::Deserialize;

use super::pieces::{self, Pieces};

pub(crate) const ROUTE: &str = "/api/v1/traces";
pub(crate) const MAX_SPAN: Duration = Duration::from_mins(2);
const DEFAULT_SPAN: Duration = Duration::from_secs(30);

/// Each point is a time and a value. Times are in seconds since the agent started.
#[derive(Deserialize)]
pub(crate) struct Timelines {
    pub(crate) seconds: f64,
    /// In the order of the status.
    pub(crate) gpus: Vec<Timeline>,
}

#[derive(Default, Deserialize)]
pub(crate) struct Timeline {
    pub(crate) gpu: u32,
    pub(crate) utilization_ratio: Vec<(f64, f64)>,
    pub(crate) power_watts: Vec<(f64, f64)>,
}

pub(super) fn answer(snapshot: &Snapshot, query: &str) -> Result<Pieces, (StatusCode, String)> {
    let span = match query {
        "" => Some(DEFAULT_SPAN),
        _ => query.strip_prefix("since=").and_then(|text| humantime::parse_duration(text).ok()),
    };
    let span = span.filter(|&own| own <= MAX_SPAN);
    let span = span
        .ok_or((StatusCode::BAD_REQUEST, "expected since= and a duration of up to 2m\n".into()))?;
    let start = snapshot.at.saturating_sub(span);
    let seconds = snapshot.at.as_secs_f64();
    let mut parts = vec![pieces::text(format!(r#"{{"seconds":{seconds:?},"gpus":["#))];
    for (place, gpu) in snapshot.gpus.iter().enumerate() {
        let separator = if place == 0 { "" } else { "," };
        let index = gpu.info.index;
        parts.extend([
            pieces::text(format!(r#"{separator}{{"gpu":{index},"utilization_ratio":["#)),
            points(gpu, start, Signal::Utilization),
            pieces::text(r#"],"power_watts":["#),
            points(gpu, start, Signal::Power),
            pieces::text("]}"),
        ]);
    }
    parts.push(pieces::text("]}"));
    Ok(pieces::concat(parts))
}

fn points(gpu: &GpuSnapshot, start: Duration, signal: Signal) -> Pieces {
    pieces::samples(gpu.history.clone(), start, move |at, readings| {
        Some((at.as_millis() as f64 / 1e3, readings.value(signal)?))
    })
}
