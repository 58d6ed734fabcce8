//! Runs a trace through the engine on the trace's own clock, and sums it up.

use std::io::Read;
use std::time::Duration;

use gpuwarden_sampler::{GpuInfo, Pace, Signal, Trace, TraceError};
use serde::Serialize;

use crate::config::Config;
use crate::engine::{Distribution, Engine, Input, Severity, Stats, Tally, reach};
use crate::samplers::Role;

/// The JSON of `replay --json`. What the trace lacks is `null`.
#[derive(Serialize)]
pub(crate) struct Summary {
    pub(crate) gpus: Vec<GpuSummary>,
    pub(crate) events: Vec<TraceEvent>,
}

#[derive(Serialize)]
pub(crate) struct GpuSummary {
    pub(crate) gpu: u32,
    pub(crate) uuid: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) samples: u64,
    pub(crate) seconds: f64,
    pub(crate) gap_seconds: f64,
    pub(crate) energy_joules: Option<f64>,
    pub(crate) busy_seconds: Option<f64>,
    pub(crate) longest_inactive_seconds: Option<f64>,
    pub(crate) power_watts: Option<Stats>,
    pub(crate) utilization_ratio: Option<Stats>,
}

#[derive(Serialize)]
pub(crate) struct TraceEvent {
    /// Since the start of the trace.
    pub(crate) seconds: f64,
    /// As the trace has it.
    pub(crate) timestamp: String,
    pub(crate) line: u64,
    pub(crate) gpu: u32,
    pub(crate) kind: &'static str,
    pub(crate) severity: Option<&'static str>,
    pub(crate) state: &'static str,
    pub(crate) evidence: String,
}

/// Every row of one GPU.
struct Rows {
    /// What the engine knows the GPU by. A trace's UUIDs may be missing, or blanked to one value.
    key: String,
    count: u64,
    first: Duration,
    last: Duration,
    gaps: Duration,
    power: Distribution,
    utilization: Distribution,
}

pub(crate) fn replay(
    trace: &mut Trace<impl Read>,
    mut config: Config,
) -> Result<Summary, TraceError> {
    // Rounding can lengthen a step by as much as the timestamps' last digit.
    config.sampling.interval = trace.interval() + trace.resolution();
    let reach = reach(config.sampling.interval);
    let pace = Pace::every(config.sampling.interval);
    let mut engine = Engine::new(config);
    let (mut all_rows, mut events) = (Vec::<Rows>::new(), Vec::new());

    while let Some(mut row) = trace.next().transpose()? {
        row.sample.pace = pace;
        let (info, at) = (&trace.gpus()[row.gpu], row.sample.at);
        if row.gpu == all_rows.len() {
            let (key, mut known_as) = (row.gpu.to_string(), GpuInfo::default());
            known_as.uuid.clone_from(&key);
            engine.apply(Input::GpuFound(known_as));
            let [power, utilization] =
                [Tally::WATTS, Tally::RATIO].map(|tally| Distribution::new(3, tally));
            all_rows.push(Rows {
                key,
                count: 0,
                first: at,
                last: at,
                gaps: Duration::ZERO,
                power,
                utilization,
            });
        }
        let rows = &mut all_rows[row.gpu];
        rows.gaps += Some(at - rows.last).filter(|&step| step > reach).unwrap_or_default();
        (rows.count, rows.last) = (rows.count + 1, at);
        let value = |signal| row.sample.readings.value(signal).into_iter();
        value(Signal::Power).for_each(|watts| rows.power.record(watts, 1));
        value(Signal::Utilization).for_each(|ratio| rows.utilization.record(ratio, 1));

        engine.apply(Input::Sample { key: &rows.key, role: Role::Main, sample: &row.sample });
        events.extend(engine.take_events().into_iter().map(|event| TraceEvent {
            seconds: event.at.as_secs_f64(),
            timestamp: row.timestamp.clone(),
            line: row.line,
            gpu: info.index,
            kind: event.kind,
            severity: event.severity.map(Severity::as_str),
            state: if event.raised { "raised" } else { "cleared" },
            evidence: event.evidence,
        }));
    }

    let summarize = |(info, rows): (&GpuInfo, &Rows)| {
        let totals = engine.totals(&rows.key).unwrap_or_default();
        GpuSummary {
            gpu: info.index,
            uuid: Some(info.uuid.clone()).filter(|uuid| !uuid.is_empty()),
            model: info.model.clone(),
            samples: rows.count,
            seconds: (rows.last - rows.first).as_secs_f64(),
            gap_seconds: rows.gaps.as_secs_f64(),
            energy_joules: totals.energy_joules,
            busy_seconds: totals.busy_seconds,
            longest_inactive_seconds: totals.longest_inactive.map(|longest| longest.as_secs_f64()),
            power_watts: rows.power.stats(),
            utilization_ratio: rows.utilization.stats(),
        }
    };
    let mut gpus: Vec<_> = trace.gpus().iter().zip(&all_rows).map(summarize).collect();
    gpus.sort_by_key(|gpu| gpu.gpu);
    events.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(Summary { gpus, events })
}
