//! Makes rows like a ledger's from what Prometheus has, so that the fleet gets the same report.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use futures_util::{StreamExt, TryStreamExt, stream};
use gpuwarden_model::format::{percent, time};
use gpuwarden_model::ledger::LedgerRow;

use super::counters::{Counters, Target};
use super::rows::{self, COUNTERS, GAUGES};
use super::{Prometheus, Series, any_of};

const HOUR: f64 = 3_600.0;

/// A longer period is read by the day.
const MOST_HOURS: f64 = 120.0;

/// The last sample within this before the period is where each counter starts from.
const LOOK_BACK: f64 = 300.0;

const TARGETS_AT_ONCE: usize = 50;
const QUERIES_AT_ONCE: usize = 4;

/// Cuts it on the hour, or at midnight in UTC.
fn periods(since: f64, until: f64) -> impl Iterator<Item = (f64, f64)> {
    let step = if until - since < MOST_HOURS * HOUR { HOUR } else { 24.0 * HOUR };
    let from = move |start: f64| {
        (start < until).then(|| (start, (((start / step).floor() + 1.0) * step).min(until)))
    };
    std::iter::successors(from(since), move |&(_, end)| from(end))
}

impl Prometheus<'_> {
    async fn targets(&self, since: f64, until: f64) -> anyhow::Result<Vec<Target>> {
        let over =
            |name| format!("{}[{:.0}s]", self.series(name, ""), (until - since + LOOK_BACK).ceil());
        let runs = format!("count_over_time({})", over("gpuwarden_run_info"));
        let starts = format!(
            "min_over_time({}) and ignoring (run_id) {runs}",
            over("process_start_time_seconds")
        );
        let starts = self.ask(&starts, Some(until)).await?;
        let starts: BTreeMap<_, _> =
            starts.iter().filter_map(|own| Some((&own.metric, own.number()?))).collect();
        let (mut runs_of, mut scraped_as) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for Series { mut metric, .. } in self.ask(&runs, Some(until)).await? {
            let run = metric.remove("run_id");
            runs_of.entry(metric.clone()).or_default().push(run.clone());
            scraped_as.entry(run).or_default().push(metric);
        }
        // Sets of labels that have a run in common are one agent's.
        let mut targets = Vec::new();
        while let Some((first, mut runs)) = runs_of.pop_first() {
            let mut labels = vec![first];
            while let Some(run) = runs.pop() {
                for (twin, more) in
                    scraped_as[&run].iter().filter_map(|own| runs_of.remove_entry(own))
                {
                    labels.push(twin);
                    runs.extend(more);
                }
            }
            let started_at =
                labels.iter().filter_map(|own| starts.get(own).copied()).reduce(f64::min);
            targets.push(Target { labels, started_at: started_at.unwrap_or(0.0) });
        }
        // Of two whose labels both fit a series, the one with more is its own.
        targets.sort_by_cached_key(|own| {
            (own.instances().next().map(String::from), std::cmp::Reverse(own.labels[0].len()))
        });
        Ok(targets)
    }

    async fn entries(
        &self,
        targets: &[Target],
        since: f64,
        until: f64,
    ) -> anyhow::Result<Vec<LedgerRow>> {
        let (mut counters, mut entries) =
            (Counters::new(*self, &COUNTERS, targets, since), Vec::new());
        counters.gains(since - LOOK_BACK, since).await?;
        let instances =
            format!("instance=~{},", any_of(targets.iter().flat_map(Target::instances)));
        for (start, end) in periods(since, until) {
            let gains = counters.gains(start, end).await?;
            if gains.is_empty() {
                continue;
            }
            let terms = GAUGES.map(|(function, name)| {
                let series = self.series(name, &instances);
                format!(
                    r#"label_replace({function}({series}[{:.0}s]), "term", "{name}", "", "")"#,
                    (end - start).ceil()
                )
            });
            let gauges = self.ask(&terms.join(" or "), Some(end)).await?;
            for (place, target) in targets.iter().enumerate() {
                let gains =
                    gains.range((place, Vec::new())..(place + 1, Vec::new())).map(|own| own.1);
                let gauges = gauges.iter().filter(|own| target.has(own));
                entries.extend(rows::of(target, (start, end), gains, gauges));
            }
        }
        Ok(entries)
    }

    /// Shows `visit` the rows of that period. Returns what is to be said of the data.
    pub async fn ledger(
        &self,
        since: f64,
        until: f64,
        mut visit: impl FnMut(LedgerRow),
    ) -> anyhow::Result<Vec<String>> {
        let targets = self.targets(since, until).await?;
        let period = format!("from {} to {}", time(since), time(until));
        ensure!(
            !targets.is_empty(),
            "Prometheus has scraped no gpuwarden {period}. Check its targets, and the selector"
        );
        let batches = targets.chunks(TARGETS_AT_ONCE).map(|own| self.entries(own, since, until));
        let mut batches = stream::iter(batches).buffered(QUERIES_AT_ONCE);
        let (mut gpus, mut seconds) = (BTreeSet::new(), 0.0);
        while let Some(entries) = batches.try_next().await? {
            for entry in entries {
                gpus.extend(
                    entry.job_id.is_none().then(|| (entry.node.clone(), entry.uuid.clone())),
                );
                seconds += entry.amounts.seconds();
                visit(entry);
            }
        }
        let nodes = BTreeSet::from_iter(gpus.iter().map(|own| &own.0)).len();
        let covered = (seconds / (until - since) / gpus.len().max(1) as f64).min(1.0);
        let coverage = format!(
            "The data cover {} of the time {period}, on {} GPUs of {nodes} nodes.",
            percent(covered),
            gpus.len()
        );
        Ok(vec![coverage])
    }
}
