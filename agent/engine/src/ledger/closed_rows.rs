//! Numbers the rows of the ledger, and keeps the closed ones until the agent stores them.

use gpuwarden_model::ledger::LedgerRow;

/// The agent takes closed rows every second. This bounds them where nobody does, as in a replay.
const MAX_WAITING_ROWS: usize = 100_000;

#[derive(Default)]
pub(crate) struct Ledger {
    /// The id of this run of the agent. Each row's id begins with it.
    pub(crate) run_id: String,
    pub(crate) node: String,
    pub(crate) closed: Vec<LedgerRow>,
    /// Whether a row has opened or closed since the rows were last taken.
    pub(crate) has_new_rows: bool,
    row_count: u64,
}

impl Ledger {
    pub(super) fn next_id(&mut self) -> String {
        self.row_count += 1;
        self.has_new_rows = true;
        format!("{}-{}", self.run_id, self.row_count)
    }

    pub(super) fn close(&mut self, row: LedgerRow) {
        if self.closed.len() < MAX_WAITING_ROWS {
            self.closed.push(row);
        }
        self.has_new_rows = true;
    }

    /// Adds a row that is closed from the start, and gives it an id.
    pub(crate) fn add(&mut self, row: LedgerRow) {
        let id = self.next_id();
        self.close(LedgerRow { id, ..row });
    }
}
