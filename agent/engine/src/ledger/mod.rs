//! Cuts what jobs and GPUs spend into rows by the hour.

use std::time::Duration;

use gpuwarden_model::ledger::{Amounts, LedgerRow};

use super::GpuSnapshot;
use super::jobs::IdleCredit;

/// The agent takes closed rows every second. This bounds them where nobody does, as in a replay.
const MAX_WAITING_ENTRIES: usize = 100_000;

/// A job's QOS and the node's labels come a little after the first samples. A row younger than this
/// takes the new price, and an older one is closed.
const REPRICE_WITHIN_SECONDS: f64 = 30.0;

#[derive(Default)]
pub(super) struct Ledger {
    /// Of this run of the agent. Each row's id begins with it.
    pub(super) run: String,
    pub(super) node: String,
    pub(super) closed: Vec<LedgerRow>,
    /// Whether a row has opened or closed since they were last taken.
    pub(super) has_news: bool,
    count: u64,
}

impl Ledger {
    fn next_id(&mut self) -> String {
        (self.count, self.has_news) = (self.count + 1, true);
        format!("{}-{}", self.run, self.count)
    }

    fn close(&mut self, entry: LedgerRow) {
        if self.closed.len() < MAX_WAITING_ENTRIES {
            self.closed.push(entry);
        }
        self.has_news = true;
    }

    /// Adds a row that is closed from the start.
    pub(super) fn add(&mut self, entry: LedgerRow) {
        let id = self.next_id();
        self.close(LedgerRow { id, ..entry });
    }
}

/// One step of the engine, on one GPU or instance.
pub(super) struct Posting<'a> {
    /// In Unix seconds.
    pub(super) at: f64,
    pub(super) elapsed: f64,
    pub(super) gpu: &'a GpuSnapshot,
    pub(super) price: Option<f64>,
    pub(super) currency: &'a str,
    pub(super) amounts: Amounts,
}

/// The rows of one job on one GPU, of which the last is open.
#[derive(Default)]
pub(super) struct Line {
    pub(super) entry: LedgerRow,
    /// Of the board, at the last step.
    pub(super) share: f64,
    credit: IdleCredit,
    /// What is added to the hours of closed rows if the present stretch gets long enough to be idle.
    pub(super) uncredited: Vec<LedgerRow>,
}

impl Line {
    pub(super) fn post(&mut self, ledger: &mut Ledger, posting: &Posting) {
        let &Posting { at, elapsed, gpu, price, currency, ref amounts } = posting;
        let (hour, LedgerRow { started_at, ended_at, gpu_hour_price, .. }) =
            (|time: f64| (time / 3_600.0).floor(), &self.entry);
        let is_repriced =
            *gpu_hour_price != price && ended_at - started_at > REPRICE_WITHIN_SECONDS;
        if self.entry.id.is_empty() || hour(at) != hour(*ended_at) || is_repriced {
            self.close(ledger);
            self.entry = LedgerRow {
                id: ledger.next_id(),
                node: ledger.node.clone(),
                started_at: at - elapsed,
                ended_at: at,
                uuid: gpu.info.uuid.clone(),
                gpu: gpu.info.index,
                model: gpu.info.model.clone(),
                mig_instance: gpu.mig.as_ref().map(|mig| mig.id),
                currency: currency.into(),
                ..self.entry.with(Amounts::default())
            };
        }
        (self.entry.ended_at, self.entry.gpu_hour_price) = (at.max(self.entry.ended_at), price);
        self.entry.amounts.add(amounts, 1.0);
        if elapsed > 0.0 {
            self.share = amounts.seconds() / elapsed;
        }
    }

    /// Call it after `post`, with the inactive seconds that were posted.
    pub(super) fn credit_idle(
        &mut self,
        ledger: &mut Ledger,
        inactive: f64,
        stretch: Duration,
        after: Duration,
    ) {
        if stretch < self.credit.stretch {
            self.uncredited.clear();
        }
        self.entry.amounts.idle_seconds += self.credit.add(inactive, stretch, after);
        if stretch >= after {
            self.uncredited.drain(..).for_each(|entry| ledger.add(entry));
        }
    }

    /// The open row's part of the stretch, as a row of its own.
    pub(super) fn pending(&self) -> Option<LedgerRow> {
        let amounts = Amounts { idle_seconds: self.credit.pending, ..Amounts::default() };
        (self.credit.pending > 0.0).then(|| self.entry.with(amounts))
    }

    /// Goes on with a stretch from before a restart.
    pub(super) fn resume(&mut self, stretch: Duration, uncredited: Vec<LedgerRow>) {
        (self.credit.stretch, self.uncredited) = (stretch, uncredited);
    }

    /// Whether the open row is worth keeping.
    pub(super) fn has_time(&self) -> bool {
        self.entry.amounts.seconds() > 0.0
    }

    pub(super) fn close(&mut self, ledger: &mut Ledger) {
        self.uncredited.extend(self.pending());
        self.credit.pending = 0.0;
        if self.has_time() {
            ledger.close(self.entry.clone());
        }
    }
}
