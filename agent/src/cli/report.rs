//! `gpuwarden report`.

use std::sync::mpsc;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use gpuwarden_config::Config;
use gpuwarden_model::ledger::LedgerFilter;
use gpuwarden_model::text::plain;
use gpuwarden_reports::report::{self, Grouping, Report, ReportBuilder};

use super::Usage;
use super::ledgers::{Ledgers, Period};
use super::output::{grid, print, write};

const BATCH_ROWS: usize = 256;

#[derive(Args)]
pub(super) struct Options {
    /// What each row is of
    #[arg(long, default_value = "job")]
    by: Grouping,
    #[command(flatten)]
    period: Period,
    /// Only this job, by Slurm's id or the pod's UID
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// How to print it
    #[arg(long, default_value = "table")]
    format: Format,
    /// The rows and findings shown in a table or a page. JSON and CSV have all
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    #[command(flatten)]
    ledgers: Ledgers,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
    Html,
}

fn text(report: &Report, top: usize) -> String {
    let mut parts = vec![report.title() + "."];
    if !report.rows.is_empty() {
        parts.push(grid(&report.row_grid(top)));
    }
    if report.total.held.amounts.seconds() + report.total.unheld.amounts.seconds() > 0.0 {
        parts.push(grid(&report.class_grid()));
    }
    parts.extend(report.phase_grid(top).as_ref().map(grid));
    for finding in report.findings(top) {
        let [what, evidence, fix] = finding.map(|own| plain(&own));
        parts.push(format!("{what}\n  What: {evidence}\n  Fix:  {fix}"));
    }
    parts.push(report.notes().iter().map(|note| plain(note) + "\n").collect());
    parts.join("\n\n")
}

impl Options {
    /// One thread reads the rows while another adds them up.
    fn tally(
        &self,
        config: &Config,
        selection: &LedgerFilter,
    ) -> anyhow::Result<(ReportBuilder, Vec<String>)> {
        let (sender, batches) = mpsc::sync_channel::<Vec<_>>(4);
        let (mut tally, mut batch) = (ReportBuilder::new(selection.clone()), Vec::new());
        let remarks = std::thread::scope(|scope| {
            scope.spawn(|| batches.into_iter().flatten().for_each(|entry| tally.add(entry)));
            let remarks = self.ledgers.read(config, selection, |entry| {
                batch.push(entry);
                if batch.len() == BATCH_ROWS {
                    drop(
                        sender.send(std::mem::replace(&mut batch, Vec::with_capacity(BATCH_ROWS))),
                    );
                }
            });
            drop((sender.send(batch), sender));
            remarks
        })?;
        Ok((tally, remarks))
    }

    pub(super) fn run(self) -> anyhow::Result<()> {
        let (config, selection) =
            (self.ledgers.load()?, self.period.select(&self.ledgers, self.job.clone())?);
        ensure!(
            self.by != Grouping::Gpu || self.ledgers.prometheus(&config)?.is_none(),
            Usage("Prometheus has a job's totals by node, and not by GPU. Use --by gpu on a node, or with --from".into())
        );
        let (tally, remarks) = self.tally(&config, &selection)?;
        // Freeing a large report takes a tenth of the command's time.
        let report = Box::leak(Box::new(tally.finish(self.by, config.findings.low_utilization)));
        report.remarks = remarks;
        if let Some(id) = self.job.as_ref().filter(|_| report.rows.is_empty()) {
            // That is no failure, since Slurm drains a node whose epilog fails.
            tracing::warn!(
                "the ledger has no job {id} that you may see. It may have held no GPU here"
            );
        }
        if matches!(self.format, Format::Json | Format::Csv) {
            report.cautions().iter().for_each(|caution| tracing::warn!("{}", plain(caution)));
        }
        match self.format {
            Format::Table => print(&text(report, self.top)),
            Format::Json => write(|out| report.json(out)),
            Format::Csv => write(|out| report.csv(out)),
            Format::Html => print(&report::html(report, self.top)),
        }
    }
}
