//! `gpuwarden defunct`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use gpuwarden_config::Config;
use gpuwarden_io::clock::unix_time;
use gpuwarden_schedulers::user_name;
use tokio::runtime::Runtime;
use tracing::warn;

use super::ledgers::LedgerSource;
use super::output::{print, table};
use crate::defunct::{self, BlockedJob, JobChain, QueuedJob};

/// This keeps a command line short.
const IDS_AT_ONCE: usize = 200;

/// A row lists up to this many ids.
const MAX_LISTED_IDS: usize = 3;

#[derive(Args)]
pub(super) struct Options {
    /// Cancel the jobs that can never start, and hold the chains that keep failing. `scontrol release` undoes a hold
    #[arg(long)]
    cancel: bool,
    /// Check only this user's jobs [default: yours; for root, everyone's]
    #[arg(long)]
    user: Option<String>,
    /// Check everyone's jobs
    #[arg(long, conflicts_with = "user")]
    all: bool,
    /// A run that fails within this time counts as a quick failure. Three in a row make a chain defunct
    #[arg(long, value_name = "SPAN", value_parser = humantime::parse_duration, default_value = "5m")]
    quickly: Duration,
    #[command(flatten)]
    source: LedgerSource,
}

#[derive(Clone, Copy)]
enum Remedy {
    Cancel,
    Hold,
    Check,
}

/// Jobs of one user and one name that are defunct for one reason.
struct DefunctGroup<'a> {
    jobs: Vec<&'a QueuedJob>,
    remedy: Remedy,
    reason: String,
}

impl DefunctGroup<'_> {
    /// The ids of the jobs that the remedy would change.
    fn affected_ids(&self) -> Vec<&str> {
        let affected = self.jobs.iter().filter(|job| match self.remedy {
            Remedy::Cancel => true,
            Remedy::Hold => !job.is_held(),
            Remedy::Check => false,
        });
        affected.map(|job| job.id.as_str()).collect()
    }

    fn planned_action(&self) -> &'static str {
        match self.remedy {
            Remedy::Cancel => "to cancel",
            Remedy::Hold if self.affected_ids().is_empty() => "held",
            Remedy::Hold => "to hold",
            Remedy::Check => "to check",
        }
    }

    /// Returns what to show as the action.
    async fn apply_remedy(&self) -> anyhow::Result<&'static str> {
        let ids = self.affected_ids();
        match self.remedy {
            Remedy::Cancel => {
                for ids in ids.chunks(IDS_AT_ONCE) {
                    defunct::cancel(ids).await?;
                }
                Ok("cancelled")
            }
            Remedy::Hold => {
                for ids in ids.chunks(IDS_AT_ONCE) {
                    defunct::hold(ids).await?;
                }
                Ok("held")
            }
            Remedy::Check => Ok(self.planned_action()),
        }
    }

    fn row(&self, action: &str) -> [String; 5] {
        let first = self.jobs[0];
        let ids = if self.jobs.len() > MAX_LISTED_IDS {
            format!("{} and {} more", first.id, self.jobs.len() - 1)
        } else {
            self.jobs.iter().map(|job| job.id.as_str()).collect::<Vec<_>>().join(",")
        };
        [ids, first.user.clone(), first.name.clone(), action.into(), self.reason.clone()]
    }
}

/// Joins the neighbours that have the same user, name and reason.
fn group<'a>(blocked: &[BlockedJob<'a>], remedy: Remedy) -> Vec<DefunctGroup<'a>> {
    let neighbours = blocked.chunk_by(|left, right| {
        left.job.user == right.job.user
            && left.job.name == right.job.name
            && left.reason == right.reason
    });
    let groups = neighbours.map(|members| DefunctGroup {
        jobs: members.iter().map(|member| member.job).collect(),
        remedy,
        reason: members[0].reason.clone(),
    });
    groups.collect()
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let config = self.source.load_config()?;
        let runtime = gpuwarden_net::runtime()?;
        let user = self.selected_user();
        let is_selected = |job: &QueuedJob| user.as_ref().is_none_or(|user| job.user == *user);

        // The whole queue is judged, since a job can depend on another user's.
        let queue = runtime.block_on(defunct::read_queue())?;
        let mut never_starting = defunct::never_starting(&queue);
        never_starting.retain(|blocked| is_selected(blocked.job));
        let blocked_ids: BTreeSet<_> =
            never_starting.iter().map(|blocked| &blocked.job.id).collect();
        let other_jobs: Vec<_> = queue
            .iter()
            .filter(|job| is_selected(job) && !blocked_ids.contains(&job.id))
            .cloned()
            .collect();

        let past_jobs =
            runtime.block_on(defunct::read_past_jobs(&other_jobs)).unwrap_or_else(|error| {
                warn!("chains are judged only by what squeue still shows: {error:#}");
                Vec::new()
            });

        let mut groups = group(&never_starting, Remedy::Cancel);
        groups.extend(group(&defunct::doubtful(&other_jobs), Remedy::Check));
        groups.extend(self.failing_chains(&config, defunct::chains(&other_jobs, &past_jobs)));
        self.act_and_print(&runtime, &groups)
    }

    /// `None` stands for everyone.
    fn selected_user(&self) -> Option<String> {
        let uid = nix::unistd::getuid();
        if self.user.is_some() || self.all || uid.is_root() {
            return self.user.clone();
        }
        Some(user_name(uid.as_raw()))
    }

    fn failing_chains<'a>(
        &self,
        config: &Config,
        chains: Vec<JobChain<'a>>,
    ) -> Vec<DefunctGroup<'a>> {
        if chains.is_empty() {
            return Vec::new();
        }
        let queries: Vec<_> = chains.iter().map(JobChain::run_query).collect();
        let histories = self.source.runs(config, &queries).unwrap_or_else(|error| {
            warn!("cannot tell which chains never use a GPU: {error:#}");
            vec![Vec::new(); chains.len()]
        });

        let mut groups = Vec::new();
        for (chain, history) in chains.into_iter().zip(histories) {
            if let Some(reason) = chain.why_defunct(self.quickly, unix_time().as_secs(), &history) {
                groups.push(DefunctGroup { jobs: chain.pending, remedy: Remedy::Hold, reason });
            }
        }
        groups
    }

    fn act_and_print(&self, runtime: &Runtime, groups: &[DefunctGroup]) -> anyhow::Result<()> {
        if groups.is_empty() {
            return print("No pending GPU job is defunct.");
        }

        let mut failures = 0;
        let mut rows = Vec::new();
        for group in groups {
            let outcome = if self.cancel {
                runtime.block_on(group.apply_remedy())
            } else {
                Ok(group.planned_action())
            };
            match outcome {
                Ok(action) => rows.push(group.row(action)),
                Err(error) => {
                    warn!("job {}: {error:#}", group.jobs[0].id);
                    failures += 1;
                    rows.push(group.row("failed"));
                }
            }
        }
        print(&table(["JOBS", "USER", "NAME", "ACTION", "WHY"], rows.into_iter()))?;
        ensure!(failures == 0, "Slurm refused {failures} of these");
        Ok(())
    }
}
