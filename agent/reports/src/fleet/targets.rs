//! Finds the agents that Prometheus scraped in a period.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuwarden_model::time::UnixTime;

use super::client::{Prometheus, PrometheusError};
use super::series::{LabelSet, TimeSeries};
use crate::time_range::TimeRange;

/// The last sample within this time before the period is where each counter starts from.
pub(super) const LOOK_BACK_SECONDS: f64 = 300.0;

/// One agent, as Prometheus scrapes it.
pub(super) struct ScrapeTarget {
    /// It has several if it is scraped twice, or has been relabelled.
    label_sets: Vec<LabelSet>,
    /// When the earliest of its scraped processes started.
    pub(super) started_at: UnixTime,
}

impl ScrapeTarget {
    pub(super) fn instances(&self) -> impl Iterator<Item = &str> {
        self.label_sets.iter().map(|labels| labels.get("instance").unwrap_or_default())
    }

    pub(super) fn node(&self) -> &str {
        let node = self.label_sets.iter().find_map(|labels| labels.get("node"));
        node.or(self.instances().next()).unwrap_or_default()
    }

    pub(super) fn has(&self, series: &TimeSeries) -> bool {
        self.label_sets.iter().any(|labels| series.labels.includes(labels))
    }

    pub(super) fn is_scraped_twice(&self) -> bool {
        self.label_sets.len() > 1
    }
}

impl Prometheus {
    pub(super) async fn targets(
        &self,
        period: TimeRange,
    ) -> Result<Vec<ScrapeTarget>, PrometheusError> {
        let range = format!("[{:.0}s]", (period.seconds() + LOOK_BACK_SECONDS).ceil());
        let runs_query =
            format!("count_over_time({}{range})", self.select("gpuwarden_run_info", ""));
        let starts_query = format!(
            "min_over_time({}{range}) and ignoring (run_id) {runs_query}",
            self.select("process_start_time_seconds", "")
        );
        let starts = self.query(&starts_query, Some(period.end)).await?;
        let runs = self.query(&runs_query, Some(period.end)).await?;

        let start_by_labels: BTreeMap<_, _> =
            starts.iter().filter_map(|series| Some((&series.labels, series.number()?))).collect();
        let mut targets = Vec::new();
        for label_sets in group_by_agent(runs) {
            let starts =
                label_sets.iter().filter_map(|labels| start_by_labels.get(labels).copied());
            let started_at = UnixTime::from_seconds(starts.reduce(f64::min).unwrap_or(0.0));
            targets.push(ScrapeTarget { label_sets, started_at });
        }

        // If the labels of two targets fit a series, it belongs to the one that has more labels.
        targets.sort_by_cached_key(|target| {
            let instance = target.instances().next().map(String::from);
            (instance, Reverse(target.label_sets[0].0.len()))
        });
        Ok(targets)
    }
}

/// Sets of labels that have a `run_id` in common are one agent's.
fn group_by_agent(run_series: Vec<TimeSeries>) -> Vec<Vec<LabelSet>> {
    let mut runs_by_labels = BTreeMap::<LabelSet, Vec<Option<String>>>::new();
    let mut labels_by_run = BTreeMap::<Option<String>, Vec<LabelSet>>::new();
    for TimeSeries { mut labels, .. } in run_series {
        let run = labels.0.remove("run_id");
        runs_by_labels.entry(labels.clone()).or_default().push(run.clone());
        labels_by_run.entry(run).or_default().push(labels);
    }

    let mut agents = Vec::new();
    while let Some((first_labels, mut runs_to_follow)) = runs_by_labels.pop_first() {
        let mut label_sets = vec![first_labels];
        while let Some(run) = runs_to_follow.pop() {
            for labels in &labels_by_run[&run] {
                let Some(more_runs) = runs_by_labels.remove(labels) else { continue };
                label_sets.push(labels.clone());
                runs_to_follow.extend(more_runs);
            }
        }
        agents.push(label_sets);
    }
    agents
}
