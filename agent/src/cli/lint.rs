//! `gpuwarden lint`.

use std::collections::BTreeSet;
use std::io;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use gpuwarden_config::Config;
use gpuwarden_io::input;
use gpuwarden_lint::{JobRequest, LintContext, Remark, check, read_requests};
use gpuwarden_model::history::PastRun;
use gpuwarden_model::text::plain;
use gpuwarden_schedulers::user_name;
use nix::unistd::getuid;

use super::flags::UsageError;
use super::ledgers::LedgerSource;
use super::output::print;

/// The findings have been printed, and only the exit status is left.
#[derive(Debug, thiserror::Error)]
#[error("there are findings")]
pub(super) struct HasFindings;

#[derive(Args)]
pub(super) struct Options {
    /// An sbatch script, or a Kubernetes manifest in YAML or JSON. - is stdin
    file: PathBuf,
    /// How many GPUs a node has. It is needed to check a job's use of --exclusive
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<NonZeroU32>,
    /// The user who will submit the job [default: you]
    #[arg(long)]
    user: Option<String>,
    /// Do not look for earlier runs
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    source: LedgerSource,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let config = self.source.load_config()?;
        let requests = self.read(&config)?;

        let mut histories = self.histories(&config, &requests).into_iter();
        let mut remarks = Vec::new();
        for request in &requests {
            let runs = if request.run_query.is_some() { histories.next() } else { None };
            remarks.extend(check(request, &runs.unwrap_or_default()));
        }

        // The pods of one object can have the same remark.
        let mut printed = BTreeSet::new();
        for remark in &remarks {
            let is_new = printed.insert((&remark.place, &remark.text));
            if is_new {
                print(&self.text(remark))?;
            }
        }
        ensure!(remarks.iter().all(|remark| remark.fix.is_none()), HasFindings);
        Ok(())
    }

    /// Its errors are usage errors, since the exit status 1 is kept for findings.
    fn read(&self, config: &Config) -> Result<Vec<JobRequest>, UsageError> {
        let path = self.file.display();
        let bytes =
            if self.file == *"-" { input::read_from(io::stdin()) } else { input::read(&self.file) };
        let bytes = bytes.map_err(|error| UsageError(format!("cannot read {path}: {error}")))?;

        let context = LintContext {
            owners: &config.owners,
            gpus_per_node: self.gpus_per_node.map(Into::into),
            user: self.user.clone().unwrap_or_else(|| user_name(getuid().as_raw())),
            variable: |name| std::env::var(name).ok(),
        };
        read_requests(&self.file, &bytes, &context)
            .map_err(|error| UsageError(format!("{path}: {error}")))
    }

    /// The earlier runs of each request that has a query for them, or nothing if they cannot be read.
    fn histories(&self, config: &Config, requests: &[JobRequest]) -> Vec<Vec<PastRun>> {
        let queries: Vec<_> =
            requests.iter().filter_map(|request| request.run_query.clone()).collect();
        if self.no_history || queries.is_empty() {
            return Vec::new();
        }
        self.source.runs(config, &queries).unwrap_or_else(|error| {
            tracing::info!("the job's earlier runs are not checked: {error:#}");
            Vec::new()
        })
    }

    fn text(&self, remark: &Remark) -> String {
        let Remark { place, kind, text, fix } = remark;
        let headline = plain(&format!("{}:{place}: {kind}: {text}", self.file.display()));
        match fix {
            Some(fix) => format!("{headline}\n  Fix: {}", plain(fix)),
            None => headline,
        }
    }
}
