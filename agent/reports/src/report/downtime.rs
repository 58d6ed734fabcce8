//! Keeps time from being counted twice in a ledger's log.
//!
//! An agent that starts on a restored backup takes all the time since that backup for downtime, although
//! the log may have true rows of it. So a row of downtime counts only where no other row has its GPU.

use std::collections::{BTreeMap, HashMap};

use gpuwarden_model::ledger::{Amounts, LedgerRow};

/// The rows of two runs can seem to overlap or to part by this much.
const SLACK_SECONDS: f64 = 2.0;

#[derive(Default)]
pub(super) struct DowntimeRows {
    /// By the run of the agent that made them. Those of one run share their time among jobs.
    by_run: BTreeMap<String, Vec<LedgerRow>>,
    /// By UUID.
    covered: HashMap<String, Spans>,
}

/// Times in order, of which no two touch.
#[derive(Default)]
struct Spans(Vec<(f64, f64)>);

impl Spans {
    fn add(&mut self, start: f64, end: f64) {
        let first = self.0.partition_point(|span| span.1 < start - SLACK_SECONDS);
        let last = self.0.partition_point(|span| span.0 <= end + SLACK_SECONDS);
        let touching = self.0[first..last].iter();
        let joined =
            touching.fold((start, end), |all, span| (all.0.min(span.0), all.1.max(span.1)));
        self.0.splice(first..last, [joined]);
    }

    fn overlap(&self, start: f64, end: f64) -> f64 {
        self.0.iter().map(|span| (span.1.min(end) - span.0.max(start)).max(0.0)).sum()
    }
}

impl DowntimeRows {
    /// Keeps a row of downtime for `finish`, and returns any other.
    pub(super) fn hold_back(&mut self, entry: LedgerRow) -> Option<LedgerRow> {
        if !entry.is_downtime {
            self.cover(&entry);
            return Some(entry);
        }
        let (run, _count) = entry.id.rsplit_once('-').unwrap_or_default();
        self.by_run.entry(run.to_owned()).or_default().push(entry);
        None
    }

    fn cover(&mut self, entry: &LedgerRow) {
        self.covered.entry(entry.uuid.clone()).or_default().add(entry.started_at, entry.ended_at);
    }

    pub(super) fn finish(mut self, mut visit: impl FnMut(LedgerRow)) {
        let mut runs: Vec<Vec<LedgerRow>> =
            std::mem::take(&mut self.by_run).into_values().collect();
        let end = |rows: &[LedgerRow]| rows.iter().map(|row| row.ended_at).fold(0.0, f64::max);
        runs.sort_by(|first, second| end(first).total_cmp(&end(second)));
        for rows in runs {
            for row in &rows {
                visit(self.uncovered_part(row));
            }
            for row in &rows {
                self.cover(row);
            }
        }
    }

    fn uncovered_part(&self, row: &LedgerRow) -> LedgerRow {
        let spans = self.covered.get(&row.uuid);
        let overlap = spans.map_or(0.0, |spans| spans.overlap(row.started_at, row.ended_at));
        if overlap <= SLACK_SECONDS {
            return row.clone();
        }
        let mut amounts = Amounts::default();
        amounts.add(&row.amounts, 1.0 - overlap / (row.ended_at - row.started_at));
        row.with(amounts)
    }
}
