//! Adds to the ledger how each job has ended. Its scheduler knows that only after the job has gone.

use std::collections::VecDeque;

use gpuwarden_model::allocation::JobExit;
use gpuwarden_model::job::JobId;
use gpuwarden_model::ledger::LedgerRow;

use crate::ledger::Ledger;

const MAX_WAITING_JOBS: usize = 64;

/// A row of each job that has ended lately, and whose exit state has not come. The oldest is first.
#[derive(Default)]
pub(super) struct AwaitedExits(VecDeque<(JobId, LedgerRow)>);

impl AwaitedExits {
    pub(super) fn add(&mut self, job: JobId, last_row: &LedgerRow) {
        // A requeued job ends more than once.
        self.0.retain(|(other, _)| *other != job);
        if self.0.len() == MAX_WAITING_JOBS {
            self.0.pop_front();
        }
        self.0.push_back((job, last_row.at_its_end()));
    }

    pub(super) fn record(&mut self, exits: &[JobExit], ledger: &mut Ledger) {
        for exit in exits {
            let position = self.0.iter().position(|(job, _)| *job == exit.job);
            if let Some((_, row)) = position.and_then(|position| self.0.remove(position)) {
                ledger.add(LedgerRow { exit_state: Some(exit.state.clone()), ..row });
            }
        }
    }
}
