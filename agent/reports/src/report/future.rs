//! Finds the rows that a node wrote while its clock was ahead, which a bill for a month would miss.

use gpuwarden_model::ledger::LedgerRow;

/// The clocks of two machines may differ by this much.
const SLACK_SECONDS: f64 = 3_600.0;

pub struct FutureRows {
    after: f64,
    seconds: f64,
    /// The start and the node of the first one.
    first: Option<(f64, String)>,
}

impl Default for FutureRows {
    fn default() -> Self {
        let after = gpuwarden_io::clock::unix_time().as_secs_f64() + SLACK_SECONDS;
        Self { after, seconds: 0.0, first: None }
    }
}

impl FutureRows {
    pub fn note(&mut self, entry: &LedgerRow) {
        if entry.started_at <= self.after || entry.job_id.is_none() {
            return;
        }
        self.seconds += entry.amounts.seconds();
        if self.first.as_ref().is_none_or(|(start, _)| entry.started_at < *start) {
            self.first = Some((entry.started_at, entry.node.clone()));
        }
    }

    pub fn remark(&self) -> Option<String> {
        let (start, node) = self.first.as_ref()?;
        let date = jiff::Timestamp::from_second(*start as i64).ok()?.strftime("%F");
        Some(format!(
            "{:.0} GPU-seconds of jobs are dated in the future, so a clock is or was wrong, as on {node}. A period that ends earlier lacks them, and `--since {date}` shows them.",
            self.seconds
        ))
    }
}
