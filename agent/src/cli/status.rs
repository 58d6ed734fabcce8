//! `gpuwarden status`.

mod client;

use anyhow::Context;
use clap::Args;
use gpuwarden_sampler::Signal;

use super::Place;
use super::output::{cell, gibibytes, percent, print, span, table, watts};
use crate::export::STATUS_ROUTE;
use crate::export::status::{Gpu, IdleStatus, Job, Status};

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    place: Place,
    /// Print the JSON of /api/v1/status in place of tables
    #[arg(long)]
    json: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let body = client::get(&self.place, STATUS_ROUTE)?;
        let status: Status =
            serde_json::from_slice(&body).context("the answer is not gpuwarden's status")?;
        print(&if self.json {
            String::from_utf8_lossy(&body).into_owned()
        } else {
            tables(&status)
        })
    }
}

fn tables(status: &Status) -> String {
    let driver = match (&status.driver.error, &status.driver.version) {
        (Some(error), _) => format!("no driver: {error}"),
        (None, version) => format!("driver {}", version.as_deref().unwrap_or("up")),
    };
    let Status { node, version, source, .. } = status;
    let mut parts = vec![format!("{node}: gpuwarden {version}, source {source}, {driver}")];
    if !status.gpus.is_empty() {
        let header =
            ["GPU", "MODEL", "UTIL", "MEAN", "POWER", "PEAK", "MEMORY", "TEMP", "STATE", "HEALTH"];
        parts.push(table(header, status.gpus.iter().map(gpu_row)));
    }
    if !status.jobs.is_empty() {
        let header = ["JOB", "SCHEDULER", "USER", "GPUS", "MEMORY", "STATE"];
        parts.push(table(header, status.jobs.iter().map(job_row)));
    }
    for gpu in &status.gpus {
        for anomaly in &gpu.anomalies {
            parts.push(format!(
                "GPU {}: {} {}: {}",
                gpu.gpu, anomaly.kind, anomaly.severity, anomaly.evidence
            ));
        }
    }
    parts.join("\n\n")
}

fn gpu_row(gpu: &Gpu) -> [String; 10] {
    let reading = |signal: Signal| gpu.readings.get(signal.name()).copied();
    [
        gpu.gpu.to_string(),
        cell(gpu.model.as_deref(), |model| model.trim_start_matches("NVIDIA ").into()),
        cell(reading(Signal::Utilization), percent),
        cell(gpu.windows.utilization_ratio, |stats| percent(stats.mean)),
        cell(reading(Signal::Power), watts),
        cell(gpu.windows.power_watts, |stats| watts(stats.max)),
        cell(reading(Signal::MemoryUsed), gibibytes),
        cell(reading(Signal::Temperature), |celsius| format!("{celsius:.0} C")),
        if gpu.up { state(&gpu.idleness) } else { "down".into() },
        cell(gpu.health.clone(), |health| health),
    ]
}

fn job_row(job: &Job) -> [String; 6] {
    [
        job.job_id.clone(),
        job.scheduler.clone(),
        cell(job.user.clone(), |user| user),
        job.gpus.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        cell(job.memory_used_bytes, |bytes| gibibytes(bytes as f64)),
        state(&job.idleness),
    ]
}

fn state(idleness: &IdleStatus) -> String {
    match idleness.idle.zip(idleness.inactive_seconds) {
        None => "unknown".into(),
        Some((true, seconds)) => format!("idle {}", span(seconds)),
        Some((false, seconds)) if seconds > 0.0 => format!("inactive {}", span(seconds)),
        Some((false, _)) => "active".into(),
    }
}
