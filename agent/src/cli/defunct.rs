//! `gpuwarden defunct`.

use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use gpuwarden_model::history::RunQuery;
use gpuwarden_schedulers::{slurm, user_name};
use tracing::warn;

use super::ledgers::{Ledgers, now};
use super::output::{print, table};
use crate::defunct::{self, Job};

/// So that a command line stays short.
const IDS_AT_ONCE: usize = 200;

#[derive(Args)]
pub(super) struct Options {
    /// Cancel the jobs that can never start, and hold the chains. `scontrol release` undoes a hold
    #[arg(long)]
    cancel: bool,
    /// Only this user's jobs [default: yours; for root, everyone's]
    #[arg(long)]
    user: Option<String>,
    /// Everyone's jobs
    #[arg(long, conflicts_with = "user")]
    all: bool,
    /// A run that fails within this has failed quickly
    #[arg(long, value_name = "SPAN", value_parser = humantime::parse_duration, default_value = "5m")]
    quickly: Duration,
    #[command(flatten)]
    ledgers: Ledgers,
}

#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    Cancel,
    Hold,
    Check,
}

/// Jobs of one user and one name, for one reason.
struct Verdict<'a> {
    jobs: Vec<&'a Job>,
    remedy: Remedy,
    why: String,
}

impl Verdict<'_> {
    async fn carry_out(&self) -> anyhow::Result<()> {
        let ids: Vec<_> = self
            .jobs
            .iter()
            .filter(|job| self.remedy != Remedy::Hold || !job.is_held())
            .map(|job| &*job.id)
            .collect();
        for ids in ids.chunks(IDS_AT_ONCE) {
            match self.remedy {
                Remedy::Cancel => defunct::cancel(ids).await?,
                // A hold that its owner may release.
                Remedy::Hold => drop(slurm::run("scontrol", &["uhold", &ids.join(",")]).await?),
                Remedy::Check => {}
            }
        }
        Ok(())
    }

    fn row(&self, action: &str) -> [String; 5] {
        let ids = match &self.jobs[..] {
            [first, _, _, _, ..] => format!("{} and {} more", first.id, self.jobs.len() - 1),
            few => Vec::from_iter(few.iter().map(|job| &*job.id)).join(","),
        };
        [ids, self.jobs[0].user.clone(), self.jobs[0].name.clone(), action.into(), self.why.clone()]
    }
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let (config, runtime, uid) =
            (self.ledgers.load()?, gpuwarden_net::runtime()?, nix::unistd::getuid());
        let user = self
            .user
            .clone()
            .or_else(|| (!self.all && !uid.is_root()).then(|| user_name(uid.as_raw())));
        let is_wanted = |name: &str| user.as_ref().is_none_or(|own| own == name);
        let mut queue = runtime.block_on(defunct::queue())?;
        let whole = queue.clone();
        let doomed: Vec<_> = defunct::never_starting(&whole)
            .into_iter()
            .filter(|own| is_wanted(&own.0.user))
            .collect();
        let doomed_ids = std::collections::BTreeSet::from_iter(doomed.iter().map(|own| &own.0.id));
        queue.retain(|job| is_wanted(&job.user) && !doomed_ids.contains(&job.id));
        let same = |a: &(&Job, String), b: &(&Job, String)| {
            (&a.0.user, &a.0.name, &a.1) == (&b.0.user, &b.0.name, &b.1)
        };
        let mut verdicts = Vec::new();
        for (found, remedy) in
            [(doomed, Remedy::Cancel), (defunct::doubtful(&queue), Remedy::Check)]
        {
            for all in found.chunk_by(same) {
                verdicts.push(Verdict {
                    jobs: all.iter().map(|own| own.0).collect(),
                    remedy,
                    why: all[0].1.clone(),
                });
            }
        }

        let past: anyhow::Result<Vec<_>> = defunct::users(&queue)
            .into_iter()
            .map(|user| runtime.block_on(defunct::past(user)))
            .collect();
        let past = past
            .inspect_err(|error| {
                warn!("chains are judged only by what squeue still shows: {error:#}")
            })
            .unwrap_or_default()
            .concat();
        let chains = defunct::chains(&queue, &past);
        let name = |own: &Job| RunQuery::Named { user: own.user.clone(), name: own.name.clone() };
        let wanted: Vec<_> = chains.iter().map(|own| name(own.pending[0])).collect();
        let seen =
            if wanted.is_empty() { Ok(Vec::new()) } else { self.ledgers.runs(&config, &wanted) };
        let seen = seen
            .inspect_err(|error| warn!("cannot tell which chains never use a GPU: {error:#}"))
            .unwrap_or_default();
        for (place, chain) in chains.into_iter().enumerate() {
            let why =
                chain.fault(self.quickly, now() as u64, seen.get(place).map_or(&[], Vec::as_slice));
            verdicts.extend(why.map(|why| Verdict {
                jobs: chain.pending,
                remedy: Remedy::Hold,
                why,
            }));
        }

        let mut failures = 0;
        let rows = verdicts.iter().map(|own| {
            let outcome = self.cancel.then(|| runtime.block_on(own.carry_out()));
            own.row(match (outcome, own.remedy) {
                (Some(Err(error)), _) => {
                    warn!("job {}: {error:#}", own.jobs[0].id);
                    failures += 1;
                    "failed"
                }
                (_, Remedy::Check) => "to check",
                (None, Remedy::Hold) if !own.jobs.iter().all(|job| job.is_held()) => "to hold",
                (None, Remedy::Cancel) => "to cancel",
                (_, Remedy::Hold) => "held",
                (_, Remedy::Cancel) => "cancelled",
            })
        });
        let text = table(["JOBS", "USER", "NAME", "ACTION", "WHY"], rows);
        print(if verdicts.is_empty() { "No pending GPU job is defunct." } else { &text })?;
        ensure!(failures == 0, "Slurm refused {failures} of these");
        Ok(())
    }
}
