//! SQLite in the state folder. It has a thread of its own, since a disk can fill up or hang.

mod cell;
mod checkpoint;
mod ledger;
mod lenient;
pub mod log;
mod log_writer;
mod queue;
mod read;
mod rebuild;
mod retention;
mod schema;
pub mod state_dir;
mod unsaved;
mod worker;
mod write;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_io::worker_status::WorkerStatus;
use gpuwarden_model::incident::{Incident, Renumbering};
use gpuwarden_model::ledger::Backlog;
use rusqlite::ErrorCode;
use tokio::sync::oneshot;

pub use self::checkpoint::{Checkpoint, ValueReader, ValueWriter};
use self::log_writer::LogWriter;
use self::queue::Queue;
pub use self::queue::{PendingRecording, SaveBatch};
pub use self::read::Reader;
use self::worker::Worker;
pub use self::write::Writer;
use crate::state_dir::{ClaimError, InUse, StateDir};

pub const FILE: &str = "gpuwarden.db";

const RETRY_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "it has version {version} of the schema, and this gpuwarden knows only up to {}. Upgrade it again, or move the file away",
        schema::VERSION
    )]
    Newer { version: u32 },
    #[error(transparent)]
    InUse(InUse),
    #[error("it is corrupt: {0}")]
    Corrupt(String),
    #[error("{0}")]
    Unusable(String),
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // `Unknown` is SQLite's code for a missing table.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::Corrupt(error.to_string())
            }
            _ => Self::Unusable(error.to_string()),
        }
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Unusable(error.to_string())
    }
}

impl From<ClaimError> for StoreError {
    fn from(error: ClaimError) -> Self {
        match error {
            ClaimError::InUse(in_use) => Self::InUse(in_use),
            ClaimError::Unusable(error) => error.into(),
        }
    }
}

#[derive(Default)]
pub struct StoredState<C> {
    pub checkpoint: C,
    /// The latest, the oldest first.
    pub incidents: Vec<Incident>,
}

/// Changes nothing.
pub fn read<C: Checkpoint>(dir: &Path) -> Result<StoredState<C>, StoreError> {
    let Some(reader) = Reader::open(dir)? else { return Ok(StoredState::default()) };
    reader.check()?;
    reader.saved()
}

/// What the store's threads share with the engine's.
struct Shared<C> {
    queue: Queue<C>,
    status: WorkerStatus,
    log_status: WorkerStatus,
    unlogged_rows: AtomicU64,
}

impl<C> Shared<C> {
    fn set_unlogged_rows(&self, rows: u32) {
        self.unlogged_rows.store(rows.into(), Ordering::Relaxed);
    }
}

/// The engine's side of the store. Only `close` can block.
pub struct Store<C> {
    shared: Arc<Shared<C>>,
    loaded: Receiver<StoredState<C>>,
    thread: JoinHandle<()>,
}

/// How the first try to claim the state folder and read the database went.
pub type FirstTry = oneshot::Receiver<Result<(), StoreError>>;

impl<C: Checkpoint> Store<C> {
    pub fn spawn(config: &Config, folder: StateDir) -> std::io::Result<(Self, FirstTry)> {
        let shared = Arc::new(Shared {
            queue: Queue::default(),
            status: WorkerStatus::untried("the state folder"),
            log_status: WorkerStatus::untried("state.ledger_log"),
            unlogged_rows: AtomicU64::new(0),
        });
        let log_path = config.state.ledger_log.clone();
        let (send_loaded, loaded) = mpsc::channel();
        let worker = Worker {
            shared: shared.clone(),
            folder,
            dir: config.records_dir(),
            retention_period: config.state.retention,
            log: log_path.map(|path| LogWriter::spawn(path, shared.clone())).transpose()?,
            loaded: Some(send_loaded),
            writer: None,
            retention: None,
            recordings: Vec::new(),
            salvaged_at: None,
            left_unsaved: None,
            has_unsaved_file: false,
        };
        let (started, first_try) = oneshot::channel();
        let thread = std::thread::Builder::new().name("store".into());
        Ok((Self { shared, loaded, thread: thread.spawn(move || worker.run(started))? }, first_try))
    }

    /// What earlier runs have stored, once, as soon as it could be read.
    pub fn take_saved(&self) -> Option<StoredState<C>> {
        self.loaded.try_recv().ok()
    }

    pub fn save(&self, save: SaveBatch<C>) {
        self.shared.queue.push(save);
    }

    /// Gives the incidents that wait their final ids.
    pub fn renumber(&self, renumbering: &Renumbering) {
        self.shared.queue.renumber(renumbering);
    }

    pub fn status(&self) -> &WorkerStatus {
        &self.shared.status
    }

    pub fn log_status(&self) -> &WorkerStatus {
        &self.shared.log_status
    }

    pub fn backlog(&self) -> Backlog {
        let has_log = self.shared.log_status.get().is_some();
        Backlog {
            unsaved_rows: self.shared.queue.waiting_rows(),
            dropped_rows: self.shared.queue.dropped_rows(),
            unlogged_rows: has_log.then(|| self.shared.unlogged_rows.load(Ordering::Relaxed)),
        }
    }

    /// Writes what waits and closes the database. Returns how many rows could not be written.
    pub fn close(self) -> u64 {
        self.shared.queue.close();
        let _ = self.thread.join();
        self.shared.queue.waiting_rows()
    }
}

#[cfg(test)]
mod tests;
