//! `gpuwarden actions` and `uncordon`.

use clap::Args;
use gpuwarden_model::format::{cell, hours, time};
use gpuwarden_model::incident::ActionRecord;
use gpuwarden_model::reaper::JobEvidence;

use super::Home;
use super::output::{print, table};
use crate::http::ControlRequest;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    home: Home,
    /// Only those on this job, by Slurm's id, or a pod's UID or name
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let mut actions = self.home.read(|store| store.actions())?;
        if let Some(id) = &self.job {
            let is_named = |job: &JobEvidence| {
                job.job_id == *id
                    || (job.scheduler == "kubernetes" && job.job_name.as_ref() == Some(id))
            };
            actions.retain(|own| own.job.as_deref().is_some_and(is_named));
        }
        print(&match &*actions {
            _ if self.json => serde_json::to_string_pretty(&actions)?,
            [] => "Nothing has been done.".into(),
            _ => [rows(&actions), recovered(&actions)].join("\n\n"),
        })
    }
}

pub(super) fn rows(actions: &[ActionRecord]) -> String {
    let row = |own: &ActionRecord| {
        let ActionRecord { at, action, mode, outcome, incident, detail, job } = own.clone();
        let job = job.map(|job| {
            format!(
                "job {}",
                job.job_name.filter(|_| job.scheduler == "kubernetes").unwrap_or(job.job_id)
            )
        });
        [
            time(at),
            action,
            mode,
            outcome,
            cell(job.or(incident.map(|id| format!("incident {id}"))), |own| own),
            detail,
        ]
    };
    table(["TIME", "ACTION", "MODE", "OUTCOME", "OF", "DETAIL"], actions.iter().map(row))
}

fn recovered(actions: &[ActionRecord]) -> String {
    let line = |(outcome, words)| {
        let endings = actions.iter().filter(|own| own.action == "end" && own.outcome == outcome);
        let all: Vec<_> = endings.filter_map(|own| own.job.as_ref()?.recovered_gpu_hours).collect();
        let sum = hours(3_600.0 * all.iter().sum::<f64>());
        (!all.is_empty()).then(|| format!("{words}: {}, for up to {sum} GPU-hours.\n", all.len()))
    };
    [("done", "Idle jobs ended"), ("recorded", "Idle jobs that a dry run would have ended")]
        .into_iter()
        .filter_map(line)
        .collect()
}

#[derive(Args)]
pub(super) struct Uncordon {
    #[command(flatten)]
    home: Home,
    /// Live with the faults that are still there, and forget GPUs that are missing
    #[arg(long)]
    accept: bool,
}

impl Uncordon {
    pub(super) fn run(self) -> anyhow::Result<()> {
        super::pause::give(&self.home, ControlRequest::Uncordon { accept: self.accept })
    }
}
