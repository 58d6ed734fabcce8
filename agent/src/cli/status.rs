//! `gpuwarden status`.

use anyhow::Context;
use clap::Args;
use gpuwarden_model::format::{cell, gibibytes, percent, span, watts};
use gpuwarden_model::status::{
    AnomalyStatus, GpuStatus, JobStatus, MigStatus, NodeAnomaly, Status, XidStatus,
};
use gpuwarden_sampler::Signal;

use super::output::{print, table};
use super::{Place, client};
use crate::http::STATUS_ROUTE;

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
    let mut parts = Vec::from_iter([status.headline()].into_iter().chain(status.incident_line()));
    if !status.gpus.is_empty() {
        let header =
            ["GPU", "MODEL", "UTIL", "MEAN", "POWER", "PEAK", "MEMORY", "TEMP", "STATE", "HEALTH"];
        parts.push(table(header, status.gpus.iter().map(|gpu| gpu_row(gpu, status))));
    }
    let instances = || {
        status
            .gpus
            .iter()
            .flat_map(|gpu| gpu.mig_instances.iter().map(|own| instance_row(gpu.gpu, own)))
    };
    if instances().next().is_some() {
        parts.push(table(["GPU", "MIG", "PROFILE", "ACTIVE", "MEMORY", "STATE"], instances()));
    }
    if !status.jobs.is_empty() {
        let header = ["JOB", "SCHEDULER", "NAME", "USER", "TEAM", "GPUS", "MEMORY", "STATE"];
        parts.push(table(header, status.jobs.iter().map(job_row)));
    }
    parts.extend(status.withheld_line().map(String::from));
    parts.push(troubles(status).join("\n"));
    parts.join("\n\n")
}

fn troubles(status: &Status) -> Vec<String> {
    let xid = |device: &str, own: &XidStatus| {
        let what = own.meaning.as_ref().map_or(format!("SXid {}", own.code), |meaning| {
            format!("Xid {} ({meaning})", own.code)
        });
        format!("{device}: {} of {what}, the last {} ago", own.count, span(own.age_seconds))
    };
    let mut lines: Vec<_> = status.node_anomalies.iter().map(NodeAnomaly::line).collect();
    for gpu in &status.gpus {
        let name = match &gpu.pci_bus_id {
            Some(address) if has_lost_its_index(gpu, status) => {
                format!("The GPU at {address}, which was GPU {}", gpu.gpu)
            }
            Some(_) | None => format!("GPU {}", gpu.gpu),
        };
        lines.extend(gpu.error.iter().map(|error| format!("{name}: {error}")));
        lines.extend(gpu.anomalies.iter().map(|anomaly| anomaly.line(&name)));
        if answers_again(gpu) {
            lines.push(format!("{name}: it answers again"));
        }
        lines.extend(gpu.xids.iter().map(|own| xid(&name, own)));
    }
    for device in status.unlisted_gpus.iter().chain(&status.nvswitches) {
        lines.extend(device.anomalies.iter().map(|anomaly| anomaly.line(&device.pci_bus_id)));
        lines.extend(device.xids.iter().map(|own| xid(&device.pci_bus_id, own)));
    }
    for stuck in status.stuck_calls.iter().filter(|stuck| stuck.gpu.is_none()) {
        lines.push(format!("{} has not returned for {}", stuck.call, span(stuck.seconds)));
    }
    if status.stuck_calls.iter().any(|stuck| stuck.call.starts_with("nvml")) {
        lines.push("While a call is stuck, new processes are not seen on any GPU.".into());
    }
    for own in &status.other_sources {
        lines.extend(own.error.iter().map(|error| format!("{}: {error}", own.source)));
    }
    lines.extend(next_step(status).map(String::from));
    lines
}

/// When a GPU goes missing, the driver gives its index to the next one.
fn has_lost_its_index(gpu: &GpuStatus, status: &Status) -> bool {
    !gpu.up && status.gpus.iter().any(|other| other.up && other.gpu == gpu.gpu)
}

/// Whether it is read although an anomaly still says that it cannot be.
fn answers_again(gpu: &GpuStatus) -> bool {
    let asks_for_nothing = gpu.usage.reading(Signal::RecoveryAction) == Some(0.0);
    let is_over = |anomaly: &AnomalyStatus| match anomaly.kind.as_str() {
        "gpu_lost" | "gpu_missing" | "gpu_unreadable" | "driver_stalled" => true,
        "recovery_action" => asks_for_nothing,
        _ => false,
    };
    gpu.up && gpu.anomalies.iter().any(is_over)
}

fn next_step(status: &Status) -> Option<&'static str> {
    let of_gpus = status.gpus.iter().flat_map(|gpu| &gpu.anomalies);
    let mut anomalies = of_gpus.chain(status.node_anomalies.iter().map(|node| &node.anomaly));
    if status.cordon.incident.is_some() {
        Some(
            "A critical anomaly stays as it was found. After the repair, run `gpuwarden uncordon`.",
        )
    } else if anomalies.any(|anomaly| anomaly.severity == "critical") {
        Some("No incident is open, since the critical anomalies have been accepted.")
    } else {
        None
    }
}

fn instance_row(gpu: u32, instance: &MigStatus) -> [String; 6] {
    [
        gpu.to_string(),
        instance.mig_instance.to_string(),
        cell(instance.profile.clone(), |profile| profile),
        cell(instance.usage.reading(Signal::GraphicsActive), percent),
        cell(instance.usage.reading(Signal::MemoryUsed), gibibytes),
        instance.usage.idleness.words(),
    ]
}

fn gpu_row(gpu: &GpuStatus, status: &Status) -> [String; 10] {
    let reading = |signal: Signal| gpu.usage.reading(signal);
    [
        if has_lost_its_index(gpu, status) {
            format!("was {}", gpu.gpu)
        } else {
            gpu.gpu.to_string()
        },
        cell(gpu.model.as_deref(), |model| model.trim_start_matches("NVIDIA ").into()),
        cell(reading(Signal::Utilization), percent),
        cell(gpu.windows.utilization_ratio, |stats| percent(stats.mean)),
        cell(reading(Signal::Power), watts),
        cell(gpu.windows.power_watts, |stats| watts(stats.max)),
        cell(reading(Signal::MemoryUsed), gibibytes),
        cell(reading(Signal::Temperature), |celsius| format!("{celsius:.0} C")),
        match (gpu.up, status.paused) {
            (true, _) => gpu.usage.idleness.words(),
            (false, true) => "paused".into(),
            (false, false) => "down".into(),
        },
        cell(gpu.health.clone(), |health| health),
    ]
}

fn job_row(job: &JobStatus) -> [String; 8] {
    [
        job.job_id.clone(),
        job.scheduler.clone(),
        cell(job.name.as_ref().or(job.pod_name.as_ref()), String::clone),
        cell(job.user.clone(), |user| user),
        job.team.clone(),
        job.gpus.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        cell(job.memory_used_bytes, |bytes| gibibytes(bytes as f64)),
        job.idleness.words(),
    ]
}
