//! Has what the engine decides stored, and then carried out.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use gpuwarden_config::{Config, MaxNodes, Mode};
use gpuwarden_engine::{Engine, EngineCheckpoint};
use gpuwarden_model::cordon::DesiredState;
use gpuwarden_model::incident::AuditRecord;
use gpuwarden_model::job::JobId;
use gpuwarden_schedulers::cordon::CordonOrder;
use gpuwarden_schedulers::reaper::{IdleCheck, NotEnded, ReaperOrder};
use gpuwarden_store::{PendingRecording, SaveBatch, StoredState};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::frozen::{self, Frozen};
use super::journal::Journal;
use crate::checkpoint::{AgentCheckpoint, Store};
use crate::export::{PublishedSnapshot, SharedSnapshot};
use crate::kernel_log::KernelLogPosition;

/// For the clocks and the ledger, with a step to spare under ten. All else is saved when it changes.
const SAVE_EVERY_SECONDS: f64 = 9.0;

/// However often readers ask for the ledger, and however fast jobs come.
const SAVE_AT_MOST_EVERY_SECONDS: f64 = 1.0;

#[derive(Default)]
pub(super) struct Keeper {
    pub(super) store: Option<Store>,
    pub(super) actions: Option<UnboundedSender<CordonOrder>>,
    pub(super) reaper: Option<UnboundedSender<ReaperOrder>>,
    /// Those who wait for the ledger to be saved.
    pub(super) readers: Vec<oneshot::Sender<()>>,
    pub(super) kernel_log: Option<KernelLogPosition>,
    is_restored: bool,
    last_recorded: u64,
    saved: Option<(EngineCheckpoint, Option<KernelLogPosition>)>,
    ordered: Option<(DesiredState, MaxNodes, Duration)>,
}

/// The reaper's last look at the GPUs must be at most this old.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(1);

/// Lets the reaper's thread read the newest snapshot once more, just before it ends a job.
fn idle_check(board: SharedSnapshot, job_id: JobId) -> IdleCheck {
    Box::new(move |idle_for| {
        let page = board.load();
        if page.snapshot.reaper.mode != Mode::Enforce {
            return Err(NotEnded::ModeChanged);
        }
        if page.age() > MAX_SNAPSHOT_AGE {
            return Err(NotEnded::TooSlow);
        }
        let job = page.snapshot.jobs.iter().find(|job| job.totals.job == job_id);
        match job.and_then(|job| job.idleness) {
            Some(idleness) if idleness.inactive_for >= idle_for => Ok(()),
            _ => Err(NotEnded::NoLongerIdle),
        }
    })
}

impl Keeper {
    pub(super) fn new(store: Option<Store>) -> Self {
        Self { store, ..Self::default() }
    }

    /// Gives the engine what earlier runs have stored, if the store has just read it.
    pub(super) fn restore_when_loaded(&mut self, engine: &mut Engine) {
        let Some(store) = &self.store else { return };
        let Some(StoredState { checkpoint, incidents }) = store.take_saved() else {
            return;
        };
        let AgentCheckpoint { memory, kernel_log, carryover } = checkpoint;
        store.renumber(&engine.restore(memory, incidents, carryover));
        self.kernel_log = self.kernel_log.take().or(kernel_log);
        self.last_recorded = engine.last_incident();
        self.is_restored = true;
        self.saved = None;
    }

    pub(super) fn keep(
        &mut self,
        engine: &mut Engine,
        board: &SharedSnapshot,
        config: &Config,
        is_last: bool,
    ) {
        let page = board.load_full();
        for intent in engine.take_reaper_requests().into_iter().filter(|_| !is_last) {
            let check_idle = idle_check(board.clone(), intent.job.clone());
            let errand = ReaperOrder { request: intent, config: config.clone().into(), check_idle };
            drop(self.reaper.as_ref().map(|reaper| reaper.send(errand)));
        }
        self.readers.retain(|reader| !reader.is_closed() && self.store.is_some());
        let (snapshot, records) = (&page.snapshot, engine.take_records());
        records.iter().filter(|_| !config.state.is_off).for_each(Journal::record);
        let order = (
            snapshot.cordon.desired.clone(),
            config.cordon.max_nodes,
            snapshot.cordon.reread_asked_at,
        );
        let is_new_order = self.ordered.replace(order.clone()) != self.ordered;
        let (written, stored) = oneshot::channel();

        if self.store.is_some() {
            let memory = engine.checkpoint(snapshot.at);
            if is_last || is_new_order || !records.is_empty() || self.is_due(engine, &memory) {
                self.saved = Some((memory.clone(), self.kernel_log.clone()));
                let mut accounts = engine.take_ledger_update();
                if is_last {
                    accounts.closed.append(&mut accounts.open);
                }
                let save = SaveBatch {
                    is_restored: self.is_restored,
                    time: snapshot.epoch + snapshot.at.as_secs_f64(),
                    checkpoint: AgentCheckpoint {
                        memory,
                        kernel_log: self.kernel_log.clone(),
                        carryover: accounts.carryover,
                    },
                    recordings: Vec::from_iter(self.record(&records, engine, &page, config)),
                    records,
                    closed_rows: accounts.closed,
                    open_rows: accounts.open,
                    written: self.readers.drain(..).chain([written]).collect(),
                };
                if let Some(store) = &self.store {
                    store.save(save);
                }
            }
        } else if engine.has_new_rows() {
            engine.take_ledger_update();
        }
        if let Some(actions) = &self.actions
            && is_new_order
            && !is_last
        {
            let _ = actions.send(CordonOrder { goal: order.0, max_nodes: order.1, stored });
        }
    }

    fn is_due(&self, engine: &Engine, memory: &EngineCheckpoint) -> bool {
        let Some((EngineCheckpoint { facts, clocks }, position)) = &self.saved else { return true };
        let is_wanted = !self.readers.is_empty() || engine.has_new_rows();
        let longest = if is_wanted { SAVE_AT_MOST_EVERY_SECONDS } else { SAVE_EVERY_SECONDS };
        *facts != memory.facts
            || *position != self.kernel_log
            || clocks.warnings() != memory.clocks.warnings()
            || clocks.overstate(&memory.clocks)
            || clocks.age(&memory.clocks) >= longest
    }

    /// Freezes the history, if one of the records opens an incident.
    fn record(
        &mut self,
        records: &[AuditRecord],
        engine: &Engine,
        page: &Arc<PublishedSnapshot>,
        config: &Config,
    ) -> Option<PendingRecording> {
        let opened = records.iter().filter_map(|record| match record {
            AuditRecord::Incident(incident) if incident.id > self.last_recorded => {
                Some(incident.id)
            }
            AuditRecord::Incident(_) | AuditRecord::Action(_) => None,
        });
        self.last_recorded = opened.max()?;
        let frozen = Frozen {
            page: page.clone(),
            notes: engine.notes(),
            interval: config.sampling.interval,
            span: config.sampling.history,
        };
        let gzipped = LazyLock::new(Box::new(move || frozen::gzipped(&frozen)) as Box<_>);
        Some(PendingRecording { incident: self.last_recorded, gzipped })
    }

    /// Returns once the database is closed.
    pub(super) fn close(&mut self) {
        let unsaved = self.store.take().map_or(0, Store::close);
        if unsaved > 0 {
            tracing::error!(
                "{unsaved} rows could not be stored. The next start in this boot enters their time as unknown"
            );
        }
    }
}
