//! Watches the threads that wait on something outside, for the metrics and the log.

use std::collections::BTreeMap;

use gpuwarden_engine::WorkerStates;
use gpuwarden_schedulers::USERS_STATUS;
use tracing::{info, warn};

use super::{lookup, pci_scanner};
use crate::checkpoint::Store;
use crate::stderr;

#[derive(Default)]
pub(super) struct WorkerWatch {
    last: WorkerStates,
    /// The dropped lines that the log has told of.
    reported_lines: u64,
}

impl WorkerWatch {
    /// Logs what has changed since the last call.
    pub(super) fn look(&mut self, store: Option<&Store>) -> WorkerStates {
        let statuses = [
            ("log", Some(&stderr::STATUS)),
            ("procfs", Some(&lookup::STATUS)),
            ("sysfs", Some(&pci_scanner::STATUS)),
            ("users", Some(&USERS_STATUS)),
            ("store", store.map(Store::status)),
            ("ledger_log", store.map(Store::log_status)),
        ];
        let states: BTreeMap<_, _> = statuses
            .into_iter()
            .filter_map(|(name, status)| Some((name, status?.get()?)))
            .collect();
        for (name, state) in &states {
            log_change(name, self.last.states.get(name), state);
        }

        let backlog = store.map(Store::backlog);
        let dropped_before = self.last.backlog.map_or(0, |backlog| backlog.dropped_rows);
        if backlog.is_some_and(|backlog| backlog.dropped_rows > 0) && dropped_before == 0 {
            tracing::error!("too many rows wait for the database, so the oldest are being dropped");
        }
        let dropped_log_lines = stderr::dropped_lines();
        let is_quiet = dropped_log_lines == self.last.dropped_log_lines;
        if dropped_log_lines > self.reported_lines && is_quiet && states["log"].is_ok() {
            let lines = dropped_log_lines - self.reported_lines;
            warn!("{lines} lines of this log were dropped while stderr was blocked");
            self.reported_lines = dropped_log_lines;
        }
        self.last = WorkerStates { states, backlog, dropped_log_lines };
        self.last.clone()
    }
}

fn log_change(name: &str, before: Option<&Result<(), String>>, now: &Result<(), String>) {
    if before == Some(now) {
        return;
    }
    match (name, now) {
        ("store", Ok(())) => info!("writing the database"),
        ("store", Err(reason)) => warn!("rows wait in memory, and are tried again: {reason}"),
        ("ledger_log", Err(reason)) => warn!("rows for the log wait in the database: {reason}"),
        (_, Err(reason)) => warn!("{reason}"),
        (_, Ok(())) if before.is_some() => info!("the source {name} works again"),
        (_, Ok(())) => {}
    }
}
