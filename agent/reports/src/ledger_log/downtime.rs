//! Keeps time from being counted twice in a ledger's log.
//!
//! An agent that starts on a restored backup takes all the time since that backup for downtime, although
//! the log may have true rows of it. So a row of downtime counts only where no other row has its GPU.

use std::collections::{BTreeMap, HashMap};

use gpuwarden_model::ledger::{Amounts, LedgerRow};
use gpuwarden_model::time::UnixTime;

use crate::time_range::TimeRange;

/// The rows of two runs can seem to overlap or to part by this much.
const TOLERANCE_SECONDS: f64 = 2.0;

#[derive(Default)]
pub(super) struct DowntimeRows {
    /// By the run of the agent that made them. Those of one run share their time among jobs.
    by_run: BTreeMap<String, Vec<LedgerRow>>,
    covered_by_uuid: HashMap<String, CoveredTime>,
}

/// Ranges in order, of which no two touch.
#[derive(Default)]
struct CoveredTime(Vec<TimeRange>);

impl CoveredTime {
    fn add(&mut self, added: TimeRange) {
        let first = self.0.partition_point(|range| range.end < added.start - TOLERANCE_SECONDS);
        let last = self.0.partition_point(|range| range.start <= added.end + TOLERANCE_SECONDS);
        let touching = self.0[first..last].iter().copied();
        let joined = touching.fold(added, TimeRange::joined);
        self.0.splice(first..last, [joined]);
    }

    fn overlap_seconds(&self, other: TimeRange) -> f64 {
        self.0.iter().map(|range| range.overlap_seconds(other)).sum()
    }
}

fn range_of(row: &LedgerRow) -> TimeRange {
    TimeRange { start: row.started_at, end: row.ended_at }
}

impl DowntimeRows {
    /// Keeps a row of downtime for `finish`, and returns any other.
    pub(super) fn hold_back(&mut self, row: LedgerRow) -> Option<LedgerRow> {
        if !row.is_downtime {
            self.cover(&row);
            return Some(row);
        }
        let (run, _count) = row.id.rsplit_once('-').unwrap_or_default();
        self.by_run.entry(run.to_owned()).or_default().push(row);
        None
    }

    fn cover(&mut self, row: &LedgerRow) {
        self.covered_by_uuid.entry(row.uuid.clone()).or_default().add(range_of(row));
    }

    pub(super) fn finish(mut self, mut visit: impl FnMut(LedgerRow)) {
        let mut runs: Vec<Vec<LedgerRow>> =
            std::mem::take(&mut self.by_run).into_values().collect();
        let end = |rows: &[LedgerRow]| {
            rows.iter().map(|row| row.ended_at).fold(UnixTime::default(), UnixTime::max)
        };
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
        let covered = self.covered_by_uuid.get(&row.uuid);
        let overlap = covered.map_or(0.0, |covered| covered.overlap_seconds(range_of(row)));
        if overlap <= TOLERANCE_SECONDS {
            return row.clone();
        }
        let mut amounts = Amounts::default();
        amounts.add(&row.amounts, 1.0 - overlap / (row.ended_at - row.started_at));
        row.with(amounts)
    }
}
