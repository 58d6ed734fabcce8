//! The store's thread. It claims the state folder, reads what is stored, and then writes each save.
//! Whatever fails is tried again.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::log_writer::LogWriter;
use super::queue::{MAX_WAITING_RECORDINGS, PendingRecording, SaveBatch, keep_last};
use super::retention::{self, Retention};
use super::write::{Place, Writer};
use super::{
    Checkpoint, FILE, RETRY_EVERY, Shared, StoreError, StoredState, ledger, rebuild, unsaved,
};
use crate::state_dir::StateDir;

/// How long a stop waits for the last rows to go into the ledger's log. The next run logs the rest.
const LOG_TIMEOUT: Duration = Duration::from_millis(700);

/// Each time leaves a copy, and a failing disk must not be filled with them.
const SALVAGE_AT_MOST_EVERY: Duration = Duration::from_mins(10);

/// While all is well, only a save wakes the thread.
const LONG_SLEEP: Duration = Duration::from_hours(1);

pub(super) struct Worker<C> {
    pub(super) shared: Arc<Shared<C>>,
    pub(super) folder: StateDir,
    /// The database's folder.
    pub(super) dir: PathBuf,
    pub(super) retention_period: Duration,
    pub(super) log: Option<LogWriter<C>>,
    /// `None` once what is stored has been read and sent.
    pub(super) loaded: Option<Sender<StoredState<C>>>,
    pub(super) writer: Option<Writer>,
    pub(super) retention: Option<Retention>,
    pub(super) recordings: Vec<PendingRecording>,
    pub(super) salvaged_at: Option<Instant>,
    /// What the last run left in a file, until it is part of a save.
    pub(super) left_unsaved: Option<SaveBatch<C>>,
    pub(super) has_unsaved_file: bool,
}

impl<C: Checkpoint> Worker<C> {
    /// `started` hears how the first try went.
    pub(super) fn run(mut self, started: oneshot::Sender<Result<(), StoreError>>) {
        let first = self.try_once(Duration::ZERO);
        let mut has_failed = first.is_err();
        let _ = started.send(first);
        loop {
            let is_well = !has_failed && self.folder.has_socket();
            if self.shared.queue.wait(if is_well { LONG_SLEEP } else { RETRY_EVERY }) {
                if self.try_once(LOG_TIMEOUT).is_err() {
                    self.leave_unsaved();
                }
                return;
            }
            has_failed = self.try_once(Duration::ZERO).is_err();
        }
    }

    fn leave_unsaved(&mut self) {
        let Some(save) = self.shared.queue.take() else { return };
        if self.folder.claim().is_ok() && unsaved::write(&self.dir, &save).is_ok() {
            let path = self.dir.join(unsaved::FILE);
            tracing::warn!("the last rows wait in {} for the next start", path.display());
            self.shared.queue.done();
        } else {
            self.shared.queue.put_back(save);
        }
    }

    fn try_once(&mut self, log_timeout: Duration) -> Result<(), StoreError> {
        let shared = self.shared.clone();
        let outcome = shared.status.during(|| {
            let mut outcome = self.work(log_timeout);
            if let Err(StoreError::Corrupt(cause)) = &outcome {
                self.writer = None;
                outcome = self.salvage(cause).and_then(|()| self.work(log_timeout));
            }
            outcome
        });
        if let Err(error) = &outcome {
            let path = self.dir.join(FILE);
            shared.status.set(Err(format!("cannot write {}: {error}", path.display())));
            // A connection that was opened read-only stays so. But one whose file is gone is all that
            // is left of that file.
            self.writer.take_if(|writer| writer.place() == Place::Unchanged);
        }
        outcome
    }

    fn salvage(&mut self, cause: &str) -> Result<(), StoreError> {
        if self.salvaged_at.is_some_and(|at| at.elapsed() < SALVAGE_AT_MOST_EVERY) {
            return Err(StoreError::Corrupt(cause.into()));
        }
        self.folder.claim()?;
        rebuild::salvage(&self.dir, cause)?;
        self.salvaged_at = Some(Instant::now());
        Ok(())
    }

    fn work(&mut self, log_timeout: Duration) -> Result<(), StoreError> {
        let claimed = self.folder.claim().map_err(StoreError::from);
        // A folder that cannot be written may well be read.
        if !matches!(claimed, Err(StoreError::InUse(_))) {
            self.load()?;
        }
        let mut save = self.shared.queue.take();
        if let Some(save) = &mut save
            && let Some(earlier) = self.left_unsaved.take()
        {
            save.absorb(earlier);
        }
        let saved = claimed.and_then(|()| save.as_ref().map_or(Ok(()), |save| self.save(save)));
        let time = save.as_ref().map(|save| save.time);
        if let Some(save) = &mut save {
            save.written.clear();
            self.pack_recordings(save);
        }
        match save {
            Some(save) if saved.is_err() => self.shared.queue.put_back(save),
            _ => self.shared.queue.done(),
        }
        saved?;
        self.tidy(time, log_timeout)
    }

    fn load(&mut self) -> Result<(), StoreError> {
        if let Some(loaded) = &self.loaded {
            let mut saved = super::read(&self.dir)?;
            self.left_unsaved = unsaved::read(&self.dir, &mut saved)?;
            self.has_unsaved_file = self.left_unsaved.is_some();
            let _ = loaded.send(saved);
            self.loaded = None;
        }
        Ok(())
    }

    fn save(&mut self, save: &SaveBatch<C>) -> Result<(), StoreError> {
        std::fs::create_dir_all(&self.dir)?;
        self.follow_file()?;
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(Writer::open(&self.dir)?),
        };
        let retention = match &mut self.retention {
            Some(retention) => retention,
            none => none.insert(Retention::resume(&writer.connection, self.retention_period)?),
        };
        writer.save(save, retention.now())
    }

    /// A file that is deleted while it is open can still be read, so all of it is written anew.
    fn follow_file(&mut self) -> Result<(), StoreError> {
        let Some(writer) = &self.writer else { return Ok(()) };
        let path = self.dir.join(FILE);
        let path = path.display();
        match writer.place() {
            Place::Unchanged => return Ok(()),
            // Closing moves what that file held into the database.
            Place::LogGone => tracing::warn!("{path}-wal was deleted, and is made anew"),
            place @ (Place::Gone | Place::Replaced) => {
                let rows = rebuild::copy_to_new_file(&writer.connection, &self.dir)?.rows;
                if place == Place::Replaced {
                    let aside = rebuild::set_aside(&self.dir, "replaced")?;
                    let aside = aside.display();
                    tracing::warn!("another file was put in place of {path}. It is now {aside}");
                }
                rebuild::install_new_file(&self.dir)?;
                tracing::warn!(
                    "{path} was deleted or moved while in use, and its {rows} rows are written to a new file. Stop the agent before you change its database"
                );
            }
        }
        self.writer = None;
        Ok(())
    }

    /// Packing frees the samples, which take far more memory.
    fn pack_recordings(&mut self, save: &mut SaveBatch<C>) {
        for recording in save.recordings.drain(..) {
            std::sync::LazyLock::force(&recording.gzipped);
            self.recordings.push(recording);
        }
        keep_last(&mut self.recordings, MAX_WAITING_RECORDINGS);
    }

    /// All that nobody waits for. `time` is that of the save just made, if there was one.
    fn tidy(&mut self, time: Option<f64>, log_timeout: Duration) -> Result<(), StoreError> {
        if self.loaded.is_some() || self.retention.is_none() {
            return Ok(());
        }
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(Writer::open(&self.dir)?),
        };
        if self.has_unsaved_file && time.is_some() {
            unsaved::remove(&self.dir)?;
            self.has_unsaved_file = false;
        }
        match &mut self.log {
            Some(log) => log.advance(&writer.connection, Instant::now() + log_timeout)?,
            None => ledger::finish_all(&writer.connection)?,
        }
        while let Some(recording) = self.recordings.first() {
            writer.save_recording(recording.incident, &recording.gzipped)?;
            self.recordings.remove(0);
            retention::delete_surplus(&writer.connection)?;
        }
        if let (Some(retention), Some(time)) = (&mut self.retention, time) {
            retention.prune_when_due(&writer.connection, time)?;
        }
        self.shared.status.set(Ok(()));
        Ok(())
    }
}
