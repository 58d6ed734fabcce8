//! `gpuwarden audit`.

use clap::Args;
use gpuwarden_model::ledger::LedgerFilter;
use gpuwarden_model::status::{GpuStatus, Status};
use gpuwarden_model::text::plain;
use gpuwarden_reports::report::{Audit, GpuNow, Grouping, ReportBuilder};

use super::ledgers::{Ledgers, Period, bounds};
use super::output::print;
use super::{Place, client};
use crate::http::STATUS_ROUTE;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    ledgers: Ledgers,
}

impl Options {
    fn gpus_here(&self) -> Result<Vec<GpuNow>, String> {
        if !self.ledgers.from.is_empty() {
            return Err("logs of ledgers say nothing of the present".into());
        }
        let body =
            client::get(&Place { home: self.ledgers.home.clone(), listen: None }, STATUS_ROUTE)
                .ok();
        let status: Status =
            body.and_then(|own| serde_json::from_slice(&own).ok()).ok_or("no agent answers")?;
        let describe = |GpuStatus { gpu, usage, .. }: &GpuStatus| GpuNow {
            node: status.node.clone(),
            index: *gpu,
            idle: usage.idleness.idle,
            allocated: usage.allocated,
            inactive_seconds: usage.idleness.inactive_seconds,
            watched_seconds: status.uptime_seconds,
        };
        Ok(status.gpus.iter().map(describe).collect())
    }

    pub(super) fn run(self) -> anyhow::Result<()> {
        let (config, mut whole) = (self.ledgers.load()?, self.period.select(&self.ledgers, None)?);
        let (since, until) = bounds(&whole);
        whole.since = Some(since);
        let middle = Some(f64::midpoint(since, until));
        let halves = [
            LedgerFilter { until: middle, ..whole.clone() },
            LedgerFilter { since: middle, ..whole.clone() },
        ];
        let (mut tally, mut halves) =
            (ReportBuilder::new(whole.clone()), halves.map(ReportBuilder::new));
        let remarks = self.ledgers.read(&config, &whole, |entry| {
            // A row that lies mostly in both would show a steady trend whatever happened.
            if entry.ended_at - entry.started_at < (until - since) / 2.0 {
                halves.iter_mut().for_each(|half| half.add(entry.clone()));
            }
            tally.add(entry);
        })?;
        let (gpus, demand) = match self.ledgers.prometheus(&config)? {
            Some(fleet) => gpuwarden_net::runtime()?.block_on(async {
                anyhow::Ok((Ok(fleet.gpus_now().await?), fleet.demand(since, until).await?))
            })?,
            None => (self.gpus_here(), None),
        };
        let finish =
            |tally: ReportBuilder| tally.finish(Grouping::Team, config.findings.low_utilization);
        let mut audit = Audit { whole: finish(tally), halves: halves.map(finish), gpus, demand };
        audit.whole.remarks = remarks;

        let mut lines = vec![audit.whole.title() + ".", String::new()];
        for (question, answer) in audit.answers() {
            let starts = [question].into_iter().chain(std::iter::repeat(""));
            lines.extend(
                starts
                    .zip(answer.lines())
                    .map(|(start, line)| format!("{start:13}{}", plain(line))),
            );
        }
        lines.push(String::new());
        lines.extend(audit.whole.cautions().iter().map(|own| plain(own)));
        print(&lines.join("\n"))
    }
}
