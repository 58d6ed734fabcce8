//! `gpuwarden incidents`: lists the incidents in the agent's database, or shows one in full.

use anyhow::Context;
use clap::Args;
use flate2::read::GzDecoder;
use gpuwarden_io::input;
use gpuwarden_model::format::{cell, time};
use gpuwarden_model::incident::{ActionRecord, Incident};
use gpuwarden_model::status::{JobStatus, Status};
use gpuwarden_model::text::plain;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::actions::actions_table;
use super::flags::AgentFlags;
use super::output::{print, table};
use crate::recording::{RecordedFault, RecordedFaultKind, Recording};

/// The text shows only the last lines of the kernel log. The JSON has them all.
const MAX_KERNEL_LOG_LINES: usize = 10;

/// This is more than the longest history of 16 GPUs takes at the shortest interval.
const MAX_RECORDING_BYTES: usize = 1 << 30;

#[derive(Args)]
pub(super) struct Options {
    /// The incident to show in full. Without it, all incidents are listed
    id: Option<u64>,
    #[command(flatten)]
    agent: AgentFlags,
    /// Print JSON. With an ID, that includes the recorded samples, to send to a vendor or give to `gpuwarden replay`
    #[arg(long)]
    json: bool,
}

/// Everything that is stored about one incident. This is the JSON of `incidents ID --json`.
#[derive(Serialize)]
struct IncidentBundle {
    #[serde(flatten)]
    incident: Incident,
    actions: Vec<ActionRecord>,
    recording: Option<Box<RawValue>>,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let incidents = self.agent.read_database(|database| database.incidents(usize::MAX))?;
        let text = match self.id {
            None if self.json => serde_json::to_string_pretty(&incidents)?,
            None => incidents_table(&incidents),
            Some(id) => {
                let incident = incidents.into_iter().find(|incident| incident.id == id);
                let incident = incident.with_context(|| {
                    format!("there is no incident {id}. `gpuwarden incidents` lists them")
                })?;
                let bundle = self.read_bundle(incident)?;
                if self.json { serde_json::to_string(&bundle)? } else { describe(&bundle)? }
            }
        };
        print(&text)
    }

    fn read_bundle(&self, incident: Incident) -> anyhow::Result<IncidentBundle> {
        let id = incident.id;
        let (mut actions, gzipped) = self
            .agent
            .read_database(|database| Ok((database.actions()?, database.recording(id)?)))?;
        actions.retain(|action| action.incident == Some(id));

        let recording = match gzipped {
            Some(gzipped) => Some(unpack_json(&gzipped).context("cannot read its recording")?),
            None => None,
        };
        Ok(IncidentBundle { incident, actions, recording })
    }
}

fn unpack_json(gzipped: &[u8]) -> anyhow::Result<Box<RawValue>> {
    let json = input::read_at_most(MAX_RECORDING_BYTES, GzDecoder::new(gzipped))?;
    Ok(RawValue::from_string(String::from_utf8(json)?)?)
}

fn incidents_table(incidents: &[Incident]) -> String {
    if incidents.is_empty() {
        return "There has been no incident.".into();
    }
    let rows = incidents.iter().map(|incident| {
        [
            incident.id.to_string(),
            time(incident.opened_at),
            incident.resolution.clone().unwrap_or("open".into()),
            incident.summary.clone(),
        ]
    });
    table(["ID", "OPENED", "STATE", "CAUSE"], rows)
}

fn describe(
    IncidentBundle { incident, actions, recording }: &IncidentBundle,
) -> anyhow::Result<String> {
    let mut sections = vec![headline(incident)];
    sections.extend(cause_sections(incident));

    if let Some(json) = recording {
        let recording: Recording<IgnoredAny, Status> = serde_json::from_str(json.get())?;
        sections.extend(kernel_log_section(&recording.faults));
        if !recording.status.jobs.is_empty() {
            sections.push(jobs_table(&recording.status.jobs));
        }
    }
    if !actions.is_empty() {
        sections.push(actions_table(actions));
    }
    if incident.closed_at.is_none() {
        let next_step =
            "After the repair, run `gpuwarden uncordon`, or lift the cordon in the scheduler.";
        sections.push(next_step.into());
    }
    Ok(sections.join("\n\n"))
}

fn headline(incident: &Incident) -> String {
    let state = match (incident.closed_at, &incident.resolution) {
        (Some(closed_at), Some(resolution)) => format!("was {resolution} at {}", time(closed_at)),
        (None, _) | (_, None) => "is open".into(),
    };
    let opened_at = time(incident.opened_at);
    format!("Incident {}, {}, opened at {opened_at} and {state}.", incident.id, incident.summary)
}

fn cause_sections(incident: &Incident) -> Vec<String> {
    if incident.causes.is_empty() {
        let explanation = "The database that held its details is gone, so the agent knows this incident only from the node's cordon.";
        return vec![explanation.into()];
    }

    let mut sections = Vec::new();
    for cause in &incident.causes {
        let mut identifiers = Vec::new();
        identifiers.extend(cause.uuid.clone());
        identifiers.extend(cause.pci_bus_id.clone());
        identifiers.extend(cause.serial.as_ref().map(|serial| format!("serial {serial}")));
        identifiers.retain(|identifier| !cause.device.contains(identifier.as_str()));

        let mut heading = cause.device.clone();
        if !identifiers.is_empty() {
            heading += &format!(" ({})", identifiers.join(", "));
        }
        sections.push(format!(
            "{heading}\n  What: {}: {}\n  Next: {}.",
            cause.kind, cause.evidence, cause.advice
        ));
    }
    sections
}

fn kernel_log_section(faults: &[RecordedFault]) -> Option<String> {
    let mut lines = Vec::new();
    for fault in faults {
        if let RecordedFaultKind::Xid(xid) | RecordedFaultKind::Sxid(xid) = &fault.kind
            && let Some(line) = &xid.line
        {
            lines.push(format!("  {}", plain(line)));
        }
    }
    if lines.is_empty() {
        return None;
    }

    let last_lines = &lines[lines.len().saturating_sub(MAX_KERNEL_LOG_LINES)..];
    Some(format!("From the kernel log:\n{}", last_lines.join("\n").trim_end()))
}

fn jobs_table(jobs: &[JobStatus]) -> String {
    let rows = jobs.iter().map(|job| {
        [
            job.job_id.clone(),
            cell(job.user.as_ref(), String::clone),
            job.team.clone(),
            format!("{:?}", job.gpus),
        ]
    });
    table(["JOB PRESENT", "USER", "TEAM", "GPUS"], rows)
}
