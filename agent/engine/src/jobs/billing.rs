//! Prices each step's charges, and takes them to the totals, the ledger and the findings.

use std::collections::BTreeMap;

use gpuwarden_model::allocation::Coverage;
use gpuwarden_model::job::{JobId, SchedulerKind, UNTAGGED};
use gpuwarden_model::ledger::{Amounts, LedgerRow, add_to_phase};
use serde::{Deserialize, Serialize};

use super::books::{Books, Charge, Spare};
use super::phases::Phases;
use super::{Jobs, Moment, stored_name};
use crate::GpuSnapshot;
use crate::findings::Study;
use crate::ledger::{Ledger, Line, Posting};

/// What jobs take across a restart, by `scheduler/job`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Carried {
    pub(super) studies: BTreeMap<String, Study>,
    pub(super) phases: BTreeMap<String, Phases>,
    /// By that and the GPU's key.
    pub(super) uncredited: BTreeMap<String, Vec<LedgerRow>>,
}

impl Books {
    pub(super) fn close(&mut self, ledger: &mut Ledger) {
        self.unheld.close(ledger);
        self.unowned.close(ledger);
    }
}

impl Jobs {
    pub(super) fn settle(&mut self, moment: &Moment, board: &mut GpuSnapshot) {
        let &Moment { now, time, gpus, config, labels, .. } = moment;
        for part in board.parts() {
            if let Some(gpu) = gpus.all.get(&part.key) {
                self.tenancies.entry(part.key.clone()).or_default().advance(now, &gpu.idle_clock);
            }
        }
        let price = |qos: Option<&str>| config.cost.price(board.info.model.as_deref(), qos, labels);
        let posting = |gpu, elapsed, price, amounts| Posting {
            at: time,
            elapsed,
            gpu,
            price,
            currency: &config.cost.currency,
            amounts,
        };
        let mut unowned = Amounts::default();
        let bill = |Charge { holder, part, is_shared, spend, elapsed }: Charge| {
            let Some((job, hold)) =
                holder.and_then(|(id, hold)| Some((self.running.get_mut(id)?, hold)))
            else {
                unowned.add(&spend.amounts(), 1.0);
                return self.bills.charge(UNTAGGED, spend.priced(price(None)));
            };
            let price = price(job.allocation.as_ref().and_then(|own| own.details.qos.as_deref()));
            job.bill.usage += spend.priced(price);
            self.bills.charge(&job.bill.counted_for, spend.priced(price));
            job.study.spend(part, is_shared, &spend, elapsed, &config.findings);

            let memory = hold.memory_bytes.map(|bytes| bytes as f64);
            let amounts = Amounts {
                peak_memory_bytes: memory,
                memory_byte_seconds: memory.unwrap_or(0.0) * elapsed,
                memory_seconds: memory.map_or(0.0, |_| elapsed),
                ..spend.amounts()
            };
            let line = job.lines.entry(part.key.clone()).or_default();
            line.post(
                &mut self.ledger,
                &Posting { gpu: part, ..posting(&*board, elapsed, price, amounts) },
            );
            if let Some(phase) = job.phases.current().filter(|_| spend.inactive > 0.0) {
                add_to_phase(&mut line.entry.inactive_seconds_by_phase, phase, spend.inactive);
                add_to_phase(&mut job.bill.inactive_by_phase, phase, spend.inactive);
            }
            // Its processes may be beyond our sight.
            job.phases.has_started |= spend.active > 0.0 && !is_shared;
            line.credit_idle(&mut self.ledger, spend.inactive, hold.stretch, config.idle.after);
        };
        let books = self.boards.entry(board.key.clone()).or_default();
        let (elapsed, unheld) = books.settle(moment, board, &mut self.tenancies, bill);
        books.unheld.post(&mut self.ledger, &posting(board, elapsed, price(None), unheld));
        if unowned.seconds() > 0.0 {
            let entry = &mut books.unowned.entry;
            (entry.scheduler, entry.job_id) =
                (Some(SchedulerKind::None.as_str().into()), Some("unknown".into()));
            entry.team = Some(UNTAGGED.into());
        }
        if books.unowned.entry.team.is_some() {
            books.unowned.post(&mut self.ledger, &posting(board, elapsed, price(None), unowned));
        }
        board.price = price(None).map(|own| (own, config.cost.currency.clone()));
        board.time = Some(books.time);
        books.spare = match self.placements.allocations.coverage {
            _ if self.placements.is_held(&board.key) => Spare::Held,
            Coverage::Partial => Spare::Unknown,
            _ => Spare::Free,
        };
    }

    pub(crate) fn open_entries(&self) -> Vec<LedgerRow> {
        let of_boards = self.boards.values().flat_map(|own| [&own.unheld, &own.unowned]);
        let lines = of_boards.chain(self.running.values().flat_map(|job| job.lines.values()));
        lines.filter(|line| line.has_time()).map(|line| line.entry.clone()).collect()
    }

    /// One of the job's open rows.
    pub(crate) fn entry_of(&self, job: &JobId) -> Option<&LedgerRow> {
        Some(&self.running.get(job)?.lines.values().next()?.entry)
    }

    pub(crate) fn carried(&self) -> Carried {
        let mut carried = self.carried.clone();
        for (id, job) in &self.running {
            carried.studies.insert(stored_name(id, None), job.study.clone());
            carried.phases.insert(stored_name(id, None), job.phases.clone());
            for (key, line) in &job.lines {
                let entries = line.uncredited.iter().cloned().chain(Line::pending(line));
                carried.uncredited.entry(stored_name(id, Some(key))).or_default().extend(entries);
            }
        }
        carried
    }
}
