//! Finds the rows that a node wrote while its clock was ahead, which a bill for a month would miss.

use gpuwarden_model::ledger::LedgerRow;
use gpuwarden_model::time::UnixTime;
use jiff::Timestamp;

/// The clocks of two machines may differ by this much.
const TOLERANCE_SECONDS: f64 = 3_600.0;

pub struct FutureRows {
    /// A row that starts after this is in the future.
    threshold: UnixTime,
    seconds: f64,
    earliest: Option<LedgerRow>,
}

impl Default for FutureRows {
    fn default() -> Self {
        let threshold = UnixTime::now() + TOLERANCE_SECONDS;
        Self { threshold, seconds: 0.0, earliest: None }
    }
}

impl FutureRows {
    pub fn observe(&mut self, row: &LedgerRow) {
        if row.started_at <= self.threshold || row.job_id.is_none() {
            return;
        }
        self.seconds += row.amounts.seconds();
        if self.earliest.as_ref().is_none_or(|earliest| row.started_at < earliest.started_at) {
            self.earliest = Some(row.clone());
        }
    }

    /// A warning for the report's reader, if any row was in the future.
    pub fn remark(&self) -> Option<String> {
        let LedgerRow { started_at, node, .. } = self.earliest.as_ref()?;
        let date = Timestamp::from_second(started_at.as_seconds() as i64).ok()?.strftime("%F");
        Some(format!(
            "{:.0} GPU-seconds of jobs are dated in the future, so a clock is or was wrong, as on {node}. A period that ends earlier lacks them, and `--since {date}` shows them.",
            self.seconds
        ))
    }
}
