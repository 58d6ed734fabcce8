//! Runs a trace or an incident through the engine on its own clock, and sums it up.

mod incident;

use std::io::Read;
use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_engine::{
    Distribution, DriverRole, Engine, FlagSubject, Input, Resolution, Severity, Stats, reach,
};
use gpuwarden_nvidia::{Trace, TraceError};
use gpuwarden_sampler::{GpuInfo, Pace, Sample, Signal, Unknown};
use serde::Serialize;

pub(crate) use self::incident::replay_incident;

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
    /// An incident has no lines, and an NVSwitch is no GPU.
    pub(crate) line: Option<u64>,
    pub(crate) gpu: Option<u32>,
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

/// Most rules are judged at a step. The live agent takes two a second, which would only be slower here.
const STEP: Duration = Duration::from_secs(1);

struct Run {
    engine: Engine,
    pace: Pace,
    reach: Duration,
    stepped_at: Duration,
    rows: Vec<Rows>,
    events: Vec<TraceEvent>,
}

impl Run {
    fn new(mut config: Config, interval: Duration) -> Self {
        (config.sampling.interval, config.sampling.history) = (interval, Duration::ZERO);
        Self {
            engine: Engine::new(config),
            pace: Pace::every(interval),
            reach: reach(interval),
            stepped_at: Duration::ZERO,
            rows: Vec::new(),
            events: Vec::new(),
        }
    }

    fn add_gpu(&mut self, info: GpuInfo) {
        let [power, utilization] =
            [Resolution::WATTS, Resolution::RATIO].map(|tally| Distribution::new(3, tally));
        let (first, last, gaps) = Default::default();
        self.rows.push(Rows {
            key: info.uuid.clone(),
            count: 0,
            first,
            last,
            gaps,
            power,
            utilization,
        });
        self.engine.apply(Input::GpuFound(info));
    }

    fn sample(&mut self, gpu: usize, mut sample: Sample) {
        let (rows, at) = (&mut self.rows[gpu], sample.at);
        if rows.count == 0 {
            (rows.first, rows.last) = (at, at);
        }
        rows.gaps += Some(at - rows.last).filter(|&step| step > self.reach).unwrap_or_default();
        (rows.count, rows.last, sample.pace) = (rows.count + 1, at, self.pace);
        let value = |signal| sample.readings.value(signal).into_iter();
        value(Signal::Power).for_each(|watts| rows.power.record(watts, 1));
        value(Signal::Utilization).for_each(|ratio| rows.utilization.record(ratio, 1));
        self.engine.apply(Input::Sample {
            key: &rows.key,
            role: DriverRole::Main,
            sample: &sample,
        });
        if at >= self.stepped_at + STEP {
            self.step(at);
        }
    }

    fn fail(&mut self, at: Duration, index: u32, cause: Unknown) {
        self.engine.apply(Input::GpuFailed { role: DriverRole::Main, index, uuid: None, cause });
        self.step(at);
    }

    fn step(&mut self, at: Duration) {
        self.stepped_at = self.stepped_at.max(at);
        self.engine.step(self.stepped_at);
        self.engine.take_records();
        if self.engine.has_new_rows() {
            self.engine.take_ledger_update();
        }
    }

    /// Puts the events since the last call at that place in the input.
    fn collect(&mut self, timestamp: impl Fn() -> String, line: Option<u64>) {
        self.events.extend(self.engine.take_flag_changes().into_iter().map(|event| TraceEvent {
            seconds: event.at.as_secs_f64(),
            timestamp: timestamp(),
            line,
            gpu: if let FlagSubject::Gpu(info, _) = event.subject {
                Some(info.index)
            } else {
                None
            },
            kind: event.kind,
            severity: event.severity.map(Severity::as_str),
            state: if event.raised { "raised" } else { "cleared" },
            evidence: event.evidence,
        }));
    }

    fn summary(mut self, gpus: &[GpuInfo]) -> Summary {
        let summarize = |(info, rows): (&GpuInfo, &Rows)| {
            let totals = self.engine.totals(&rows.key).unwrap_or_default();
            GpuSummary {
                gpu: info.index,
                uuid: Some(info.uuid.clone()).filter(|uuid| !uuid.is_empty()),
                model: info.model.clone(),
                samples: rows.count,
                seconds: (rows.last - rows.first).as_secs_f64(),
                gap_seconds: rows.gaps.as_secs_f64(),
                energy_joules: totals.energy_joules,
                busy_seconds: totals.busy_seconds,
                longest_inactive_seconds: totals
                    .longest_inactive
                    .map(|longest| longest.as_secs_f64()),
                power_watts: rows.power.stats(),
                utilization_ratio: rows.utilization.stats(),
            }
        };
        let mut gpus: Vec<_> = gpus.iter().zip(&self.rows).map(summarize).collect();
        gpus.sort_by_key(|gpu| gpu.gpu);
        self.events.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Summary { gpus, events: self.events }
    }
}

pub(crate) fn replay(trace: &mut Trace<impl Read>, config: Config) -> Result<Summary, TraceError> {
    // Rounding can lengthen a step by as much as the timestamps' last digit.
    let mut run = Run::new(config, trace.interval() + trace.resolution());
    while let Some(row) = trace.next().transpose()? {
        if row.gpu == run.rows.len() {
            let mut known_as = GpuInfo::default();
            (known_as.uuid, known_as.index) = (row.gpu.to_string(), trace.gpus()[row.gpu].index);
            run.add_gpu(known_as);
        }
        run.sample(row.gpu, row.sample);
        run.collect(|| row.timestamp.clone(), Some(row.line));
    }
    Ok(run.summary(trace.gpus()))
}
