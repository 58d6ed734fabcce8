//! `gpuwarden lint`.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use gpuwarden_io::input;
use gpuwarden_lint as lint;
use gpuwarden_lint::LintContext;
use gpuwarden_model::text::plain;
use gpuwarden_schedulers::user_name;

use super::Usage;
use super::ledgers::Ledgers;
use super::output::print;

/// They have been printed, and only the exit status is left.
#[derive(Debug, thiserror::Error)]
#[error("there are findings")]
pub(super) struct Found;

#[derive(Args)]
pub(super) struct Options {
    /// An sbatch script, or a Kubernetes manifest in YAML or JSON. - is stdin
    file: PathBuf,
    /// The GPUs of a node, by which --exclusive is judged
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<NonZeroU32>,
    /// Whose job it is [default: yours]
    #[arg(long)]
    user: Option<String>,
    /// Do not look for earlier runs
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    ledgers: Ledgers,
}

impl Options {
    fn read(&self) -> std::io::Result<Vec<u8>> {
        if self.file == *"-" { input::read_from(std::io::stdin()) } else { input::read(&self.file) }
    }

    pub(super) fn run(self) -> anyhow::Result<()> {
        let (config, path) = (self.ledgers.load()?, self.file.display());
        let site = LintContext {
            owners: &config.owners,
            gpus_per_node: self.gpus_per_node.map(Into::into),
            user: self.user.clone().unwrap_or_else(|| user_name(nix::unistd::getuid().as_raw())),
            variable: |name| std::env::var(name).ok(),
        };
        // Status 1 is kept for findings.
        let bytes = self.read().map_err(|error| Usage(format!("cannot read {path}: {error}")))?;
        let mut jobs = lint::check(&self.file, &bytes, &site)
            .map_err(|error| Usage(format!("{path}: {error}")))?;
        let wanted: Vec<_> = jobs.iter().filter_map(|job| job.history.clone()).collect();
        if !self.no_history && !wanted.is_empty() {
            match self.ledgers.runs(&config, &wanted) {
                Ok(runs) => jobs
                    .iter_mut()
                    .filter(|job| job.history.is_some())
                    .zip(runs)
                    .for_each(|(job, runs)| job.recall(&runs)),
                Err(error) => tracing::info!("going without earlier runs: {error:#}"),
            }
        }
        let mut seen = std::collections::BTreeSet::new();
        let remarks = jobs.iter().flat_map(|job| &job.remarks);
        let remarks = Vec::from_iter(remarks.filter(|own| seen.insert((&own.place, &own.text))));
        for own in &remarks {
            let fix =
                own.fix.as_ref().map(|fix| format!("\n  Fix: {}", plain(fix))).unwrap_or_default();
            print(&(plain(&format!("{path}:{}: {}: {}", own.place, own.kind, own.text)) + &fix))?;
        }
        ensure!(remarks.iter().all(|own| own.fix.is_none()), Found);
        Ok(())
    }
}
