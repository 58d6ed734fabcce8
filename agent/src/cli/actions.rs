//! `gpuwarden actions`: lists the cordons, warnings and ended jobs that the agent has recorded.

use clap::Args;
use gpuwarden_model::format::{cell, time};
use gpuwarden_model::incident::ActionRecord;

use super::flags::AgentFlags;
use super::output::{print, table};

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    agent: AgentFlags,
    /// Show only the actions on this job: a Slurm job id, or a pod's NAMESPACE/NAME, name or UID
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let mut actions = self.agent.read_database(|database| database.actions())?;
        if let Some(wanted) = &self.job {
            actions.retain(|action| is_on_job(action, wanted));
        }

        if self.json {
            print(&serde_json::to_string_pretty(&actions)?)
        } else if actions.is_empty() {
            print("No actions have been recorded.")
        } else {
            print(&format!("{}\n\n{}", actions_table(&actions), reaper_totals(&actions)))
        }
    }
}

fn is_on_job(action: &ActionRecord, id_or_pod_name: &str) -> bool {
    let Some(job) = &action.job else { return false };
    job.job_id == id_or_pod_name
        || pod_name(action) == Some(id_or_pod_name)
        || pod_with_namespace(action).as_deref() == Some(id_or_pod_name)
}

/// A record of version 0.1.0 has no namespace.
fn pod_with_namespace(action: &ActionRecord) -> Option<String> {
    let name = pod_name(action)?;
    Some(match &action.job.as_ref()?.pod_namespace {
        Some(namespace) => format!("{namespace}/{name}"),
        None => name.into(),
    })
}

fn pod_name(action: &ActionRecord) -> Option<&str> {
    let pod = action.job.as_ref().filter(|job| job.scheduler == "kubernetes")?;
    pod.job_name.as_deref()
}

pub(super) fn actions_table(actions: &[ActionRecord]) -> String {
    let rows = actions.iter().map(|record| {
        [
            time(record.at),
            record.action.clone(),
            record.mode.clone(),
            record.outcome.clone(),
            cell(subject(record), String::from),
            record.detail.clone(),
        ]
    });
    table(["TIME", "ACTION", "MODE", "OUTCOME", "SUBJECT", "DETAIL"], rows)
}

/// The job or the incident that the action is about.
fn subject(action: &ActionRecord) -> Option<String> {
    match &action.job {
        Some(job) => Some(match pod_with_namespace(action) {
            Some(pod) => format!("pod {pod}"),
            None => format!("job {}", job.job_id),
        }),
        None => action.incident.map(|id| format!("incident {id}")),
    }
}

/// How many idle jobs were ended.
fn reaper_totals(actions: &[ActionRecord]) -> String {
    let mut lines = Vec::new();
    for (outcome, heading) in
        [("done", "Idle jobs ended"), ("recorded", "Idle jobs that a dry run would have ended")]
    {
        let is_ending =
            |record: &&ActionRecord| record.action == "end" && record.outcome == outcome;
        let jobs = actions.iter().filter(is_ending).count();
        if jobs > 0 {
            lines.push(format!("{heading}: {jobs}."));
        }
    }
    lines.join("\n")
}
