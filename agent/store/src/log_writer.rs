//! Takes closed rows from the database to `state.ledger_log`. The log has a thread of its own, since a
//! pipe can fill and a mount can hang. Meanwhile the rows wait in the database.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use rusqlite::Connection;

use crate::error::StoreError;
use crate::shared::{RETRY_EVERY, Shared};
use crate::{ledger, log_file};

const ROWS_AT_ONCE: u32 = 500;

pub(crate) struct LogWriter<C> {
    batches: SyncSender<String>,
    written: Receiver<()>,
    batch: Batch,
    shared: Arc<Shared<C>>,
}

/// The ids of the rows that were last handed to the thread.
enum Batch {
    None,
    BeingWritten(Vec<Vec<u8>>),
    Written(Vec<Vec<u8>>),
}

impl<C: Send + 'static> LogWriter<C> {
    pub(crate) fn spawn(path: PathBuf, shared: Arc<Shared<C>>) -> io::Result<Self> {
        let (batches, to_write) = mpsc::sync_channel::<String>(1);
        let (report_written, written) = mpsc::channel();
        let writer = Self { batches, written, batch: Batch::None, shared: shared.clone() };
        shared.log_status.set(Ok(()));
        std::thread::Builder::new().name("ledger-log".into()).spawn(move || {
            for lines in to_write {
                while let Err(error) = shared.log_status.during(|| log_file::append(&path, &lines))
                {
                    let path = path.display();
                    shared.log_status.set(Err(format!("cannot write {path}: {error}")));
                    std::thread::sleep(RETRY_EVERY);
                }
                shared.log_status.set(Ok(()));
                let _ = report_written.send(());
                shared.queue.wake();
            }
        })?;
        Ok(writer)
    }

    /// Marks the rows that are in the log by now, and hands over the next. It waits for the thread
    /// until `deadline` at most.
    pub(crate) fn advance(
        &mut self,
        connection: &Connection,
        deadline: Instant,
    ) -> Result<(), StoreError> {
        loop {
            self.batch = match &mut self.batch {
                Batch::None => {
                    let rows = ledger::unlogged(connection, ROWS_AT_ONCE)?;
                    if rows.is_empty() {
                        break;
                    }
                    let (ids, rows): (_, Vec<_>) = rows.into_iter().unzip();
                    let _ = self.batches.send(log_file::lines(rows));
                    Batch::BeingWritten(ids)
                }
                Batch::BeingWritten(ids) => {
                    let mut wait = deadline.saturating_duration_since(Instant::now());
                    if self.shared.log_status.is_stuck() {
                        wait = Duration::ZERO;
                    }
                    let is_written = self.written.recv_timeout(wait).is_ok();
                    if !is_written {
                        break;
                    }
                    Batch::Written(std::mem::take(ids))
                }
                Batch::Written(ids) => {
                    ledger::finish(connection, ids)?;
                    Batch::None
                }
            };
        }
        let unlogged_rows = ledger::count_unlogged(connection)?;
        self.shared.unlogged_rows.store(unlogged_rows.into(), Ordering::Relaxed);
        Ok(())
    }
}
