//! `gpuwarden incidents`.

use anyhow::Context;
use clap::Args;
use gpuwarden_io::input;
use gpuwarden_model::format::{cell, time};
use gpuwarden_model::incident::{ActionRecord, Incident};
use gpuwarden_model::status::Status;
use gpuwarden_model::text::plain;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::Home;
use super::output::{print, table};
use crate::recording::{RecordedFaultKind, Recording};

/// Of the kernel's, in the text. The JSON has all.
const MAX_LINES: usize = 10;

/// More than the longest history at the shortest interval takes, on 16 GPUs.
const MAX_RECORDING_BYTES: usize = 1 << 30;

#[derive(Args)]
pub(super) struct Options {
    /// One incident, in full
    id: Option<u64>,
    #[command(flatten)]
    home: Home,
    /// Print JSON. With an id, that is the bundle for a vendor or for `replay`
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Bundle {
    #[serde(flatten)]
    incident: Incident,
    actions: Vec<ActionRecord>,
    recording: Option<Box<RawValue>>,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let all = self.home.read(|store| store.incidents(usize::MAX))?;
        let Some(id) = self.id else {
            return print(&if self.json {
                serde_json::to_string_pretty(&all)?
            } else {
                list(&all)
            });
        };
        let incident = all.into_iter().find(|own| own.id == id).with_context(|| {
            format!("there is no incident {id}. `gpuwarden incidents` lists them")
        })?;
        let (mut actions, gzipped) =
            self.home.read(|store| Ok((store.actions()?, store.recording(id)?)))?;
        actions.retain(|own| own.incident == Some(id));
        let unpack = |gzipped: Vec<u8>| {
            let unpacked = flate2::read::GzDecoder::new(&gzipped[..]);
            let json = input::read_at_most(MAX_RECORDING_BYTES, unpacked)?;
            anyhow::Ok(RawValue::from_string(String::from_utf8(json)?)?)
        };
        let recording = gzipped.map(unpack).transpose().context("cannot read its recording")?;
        let bundle = Bundle { incident, actions, recording };
        print(&if self.json { serde_json::to_string(&bundle)? } else { story(&bundle)? })
    }
}

fn list(incidents: &[Incident]) -> String {
    let row = |own: &Incident| {
        [
            own.id.to_string(),
            time(own.opened_at),
            own.resolution.clone().unwrap_or("open".into()),
            own.summary.clone(),
        ]
    };
    match incidents {
        [] => "There has been no incident.".into(),
        _ => table(["ID", "OPENED", "STATE", "CAUSE"], incidents.iter().map(row)),
    }
}

fn story(Bundle { incident, actions, recording }: &Bundle) -> anyhow::Result<String> {
    let Incident { id, opened_at, closed_at, resolution, causes, summary } = incident;
    let end = closed_at
        .zip(resolution.as_ref())
        .map_or("is open".into(), |(at, how)| format!("was {how} at {}", time(at)));
    let mut parts =
        vec![format!("Incident {id}, {summary}, opened at {} and {end}.", time(*opened_at))];
    for cause in causes {
        let names = [
            &cause.uuid,
            &cause.pci_bus_id,
            &cause.serial.as_ref().map(|own| format!("serial {own}")),
        ]
        .map(Clone::clone);
        let mut names = Vec::from_iter(names.into_iter().flatten());
        names.retain(|name| !cause.device.contains(name.as_str()));
        let mut heading = cause.device.clone();
        if !names.is_empty() {
            heading += &format!(" ({})", names.join(", "));
        }
        parts.push(format!(
            "{heading}\n  What: {}: {}\n  Next: {}.",
            cause.kind, cause.evidence, cause.advice
        ));
    }
    if causes.is_empty() {
        parts.push(
            "It is known only from its cordon, since the database that held it has gone.".into(),
        );
    }
    if let Some(json) = recording {
        let Recording::<IgnoredAny, Status> { status, faults, .. } =
            serde_json::from_str(json.get())?;
        let lines = faults.iter().filter_map(|fault| match &fault.what {
            RecordedFaultKind::Xid(own) | RecordedFaultKind::Sxid(own) => {
                Some(format!("  {}\n", plain(own.line.as_ref()?)))
            }
            RecordedFaultKind::GpuLost { .. } | RecordedFaultKind::ResetRequired { .. } => None,
        });
        let mut lines: Vec<_> = lines.rev().take(MAX_LINES).collect();
        lines.reverse();
        parts.extend(
            (!lines.is_empty()).then(|| format!("The kernel said:\n{}", lines.concat().trim_end())),
        );
        let job = |own: &gpuwarden_model::status::JobStatus| {
            [
                own.job_id.clone(),
                cell(own.user.clone(), |user| user),
                own.team.clone(),
                format!("{:?}", own.gpus),
            ]
        };
        parts.extend(
            (!status.jobs.is_empty()).then(|| {
                table(["JOB PRESENT", "USER", "TEAM", "GPUS"], status.jobs.iter().map(job))
            }),
        );
    }
    parts.extend((!actions.is_empty()).then(|| super::actions::rows(actions)));
    if closed_at.is_none() {
        parts.push(
            "After the repair, run `gpuwarden uncordon`, or lift the cordon in the scheduler."
                .into(),
        );
    }
    Ok(parts.join("\n\n"))
}
