//! `gpuwarden replay`: runs a log or an incident through the engine, and prints the summary.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use gpuwarden_config::{Config, MAX_ACTIVITY_GAP};
use gpuwarden_io::decode;
use gpuwarden_model::format::{cell, percent, span, watts};
use gpuwarden_nvidia::{Trace, TraceWarning};
use tracing::warn;

use super::flags::ConfigFlag;
use super::output::{print, table};
use super::progress::ProgressReader;
use crate::replay::{GpuSummary, ReplayEvent, ReplaySummary, replay_incident, replay_trace};

/// How much of the input is read to tell an incident from a log.
const PEEK_BYTES: u64 = 1_024;

#[derive(Args)]
pub(super) struct Options {
    /// The nvidia-smi log, or the output of `gpuwarden incidents ID --json`. Use - for standard input
    file: PathBuf,
    #[command(flatten)]
    config_file: ConfigFlag,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let config = self.config_file.load()?;
        let summary = self
            .replay(config)
            .with_context(|| format!("cannot replay {}", self.file.display()))?;

        if self.json {
            print(&serde_json::to_string_pretty(&summary)?)
        } else {
            print(&format!("{}\n\n{}", gpus_table(&summary.gpus), events_table(&summary.events)))
        }
    }

    fn replay(&self, config: Config) -> anyhow::Result<ReplaySummary> {
        let mut text = decode::reader(self.open()?);
        let mut start = Vec::new();
        text.by_ref().take(PEEK_BYTES).read_to_end(&mut start)?;

        let text = start.as_slice().chain(text);
        if is_json(&start) { replay_incident(text, config) } else { replay_log(text, config) }
    }

    fn open(&self) -> io::Result<ProgressReader> {
        if self.file.as_os_str() == "-" {
            return Ok(ProgressReader::new(Box::new(io::stdin().lock()), None));
        }
        let file = File::open(&self.file)?;
        // A pipe has a length of zero.
        let length = file.metadata()?.len();
        Ok(ProgressReader::new(Box::new(file), (length > 0).then_some(length)))
    }
}

/// A list counts too, so that the output of `incidents --json` without an ID gets a fitting error.
fn is_json(start: &[u8]) -> bool {
    matches!(start.trim_ascii_start(), [b'{', ..] | [b'[', b'\n' | b'\r' | b'{' | b']', ..])
}

/// Replays an nvidia-smi log, and warns of what limits the result.
fn replay_log(text: impl Read, config: Config) -> anyhow::Result<ReplaySummary> {
    let mut trace = Trace::new(text)?;
    let outcome = replay_trace(&mut trace, config);
    let interval = trace.interval();
    let warnings = trace.warnings().to_vec();
    // This takes the progress bar off the screen.
    drop(trace);

    for TraceWarning { line, count, message, .. } in warnings {
        let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        warn!("line {line}{more}: {message}");
    }

    let summary = outcome?;
    for gpu in summary.gpus.iter().filter(|gpu| gpu.gap_seconds > 0.0) {
        let in_gaps = span(gpu.gap_seconds);
        let total = span(gpu.seconds);
        warn!(
            "GPU {}: {in_gaps} of {total} lie in gaps between rows, and are left out of the totals",
            gpu.gpu
        );
    }
    if interval > MAX_ACTIVITY_GAP {
        let interval = span(interval.as_secs_f64());
        warn!("the rows are {interval} apart, which is too coarse to tell whether a GPU was idle");
    }
    Ok(summary)
}

fn gpus_table(gpus: &[GpuSummary]) -> String {
    let header = [
        "GPU",
        "SAMPLES",
        "SPAN",
        "BUSY",
        "LONGEST INACTIVE",
        "MEAN UTIL",
        "MEAN POWER",
        "P95",
        "MAX",
        "ENERGY",
    ];
    let rows = gpus.iter().map(|gpu| {
        [
            gpu.gpu.to_string(),
            gpu.samples.to_string(),
            span(gpu.seconds),
            cell(gpu.busy_seconds, span),
            cell(gpu.longest_inactive_seconds, span),
            cell(gpu.utilization_ratio, |stats| percent(stats.mean)),
            cell(gpu.power_watts, |stats| watts(stats.mean)),
            cell(gpu.power_watts, |stats| watts(stats.p95)),
            cell(gpu.power_watts, |stats| watts(stats.max)),
            cell(gpu.energy_joules, |joules| format!("{:.2} Wh", joules / 3600.0)),
        ]
    });
    table(header, rows)
}

fn events_table(events: &[ReplayEvent]) -> String {
    if events.is_empty() {
        return "No flag was raised.".into();
    }
    let rows = events.iter().map(|event| {
        let flag = match event.severity {
            Some(severity) => format!("{} {severity} {}", event.kind, event.state),
            None => format!("{} {}", event.kind, event.state),
        };
        let gpu = cell(event.gpu, |index| index.to_string());
        [event.timestamp.clone(), gpu, flag, event.evidence.clone()]
    });
    table(["TIME", "GPU", "FLAG", "EVIDENCE"], rows)
}
