//! `gpuwarden replay`.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Args;
use encoding_rs_io::DecodeReaderBytesBuilder;
use gpuwarden_config::{Config, MAX_ACTIVITY_GAP};
use gpuwarden_model::format::{cell, percent, span, watts};
use gpuwarden_nvidia::{Trace, TraceWarning};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tracing::{info, warn};

use super::ConfigFile;
use super::output::{print, table};
use crate::replay::{Summary, replay, replay_incident};

#[derive(Args)]
pub(super) struct Options {
    /// The log or the output of `incidents ID --json`, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    config: ConfigFile,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let config = self.config.load()?;
        let name = || format!("cannot replay {}", self.file.display());
        let bytes = self.open().with_context(name)?;
        let mut input =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let mut start = Vec::new();
        input.by_ref().take(1024).read_to_end(&mut start).with_context(name)?;
        let input = start.as_slice().chain(input);
        let summary = match start.trim_ascii_start() {
            [b'{', ..] | [b'[', b'\n' | b'\r' | b'{' | b']', ..] => replay_incident(input, config),
            _ => replay_trace(input, config),
        };
        let summary = summary.with_context(name)?;
        print(&if self.json { serde_json::to_string_pretty(&summary)? } else { tables(&summary) })
    }

    fn open(&self) -> io::Result<Progress> {
        if self.file.as_os_str() == "-" {
            return Ok(Progress::new(Box::new(io::stdin().lock()), None));
        }
        let file = File::open(&self.file)?;
        let length = Some(file.metadata()?.len()).filter(|&length| length > 0);
        Ok(Progress::new(Box::new(file), length))
    }
}

fn replay_trace(input: impl Read, config: Config) -> anyhow::Result<Summary> {
    let mut trace = Trace::new(input)?;
    let summary = replay(&mut trace, config);
    let (interval, warnings) = (trace.interval(), trace.warnings().to_vec());
    // This takes the progress bar off the screen.
    drop(trace);

    for TraceWarning { line, count, message, .. } in warnings {
        let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        warn!("line {line}{more}: {message}");
    }
    let summary = summary?;
    for gpu in summary.gpus.iter().filter(|gpu| gpu.gap_seconds > 0.0) {
        let (gaps, all) = (span(gpu.gap_seconds), span(gpu.seconds));
        warn!("GPU {}: {gaps} of {all} lie in gaps between rows, and add to no total", gpu.gpu);
    }
    if interval > MAX_ACTIVITY_GAP {
        let apart = span(interval.as_secs_f64());
        warn!("the rows are {apart} apart, which is too coarse to call a GPU idle");
    }
    Ok(summary)
}

/// Shows how much has been read: as a bar on a terminal, and otherwise in the log.
struct Progress {
    input: Box<dyn Read>,
    bar: ProgressBar,
    next_report: Instant,
}

impl Progress {
    fn new(input: Box<dyn Read>, length: Option<u64>) -> Self {
        let (bar, template) = match length {
            Some(length) => {
                (ProgressBar::new(length), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {bytes}"),
        };
        bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
        Self { input, bar, next_report: Instant::now() + Duration::from_secs(1) }
    }
}

impl Read for Progress {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        self.bar.inc(read as u64);
        if self.bar.is_hidden() && Instant::now() >= self.next_report {
            self.next_report = Instant::now() + Duration::from_secs(5);
            let done = self.bar.position();
            let share =
                self.bar.length().map(|all| format!(" ({})", percent(done as f64 / all as f64)));
            info!("read {}{}", HumanBytes(done), share.unwrap_or_default());
        }
        Ok(read)
    }
}

fn tables(summary: &Summary) -> String {
    let gpus = summary.gpus.iter().map(|gpu| {
        let (power, utilization) = (gpu.power_watts, gpu.utilization_ratio);
        [
            gpu.gpu.to_string(),
            gpu.samples.to_string(),
            span(gpu.seconds),
            cell(gpu.busy_seconds, span),
            cell(gpu.longest_inactive_seconds, span),
            cell(utilization, |stats| percent(stats.mean)),
            cell(power, |stats| watts(stats.mean)),
            cell(power, |stats| watts(stats.p95)),
            cell(power, |stats| watts(stats.max)),
            cell(gpu.energy_joules, |joules| format!("{:.2} Wh", joules / 3600.0)),
        ]
    });
    let events = summary.events.iter().map(|event| {
        let severity = event.severity.map(|severity| format!(" {severity}")).unwrap_or_default();
        let flag = format!("{}{severity} {}", event.kind, event.state);
        [
            event.timestamp.clone(),
            cell(event.gpu, |gpu| gpu.to_string()),
            flag,
            event.evidence.clone(),
        ]
    });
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
    let events = match summary.events.len() {
        0 => "No flag was raised.".into(),
        _ => table(["TIME", "GPU", "FLAG", "EVIDENCE"], events),
    };
    format!("{}\n\n{events}", table(header, gpus))
}
