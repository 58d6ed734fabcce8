//! The running agent's stderr. tracing-appender writes it on a thread of its own, so that a stalled log
//! collector holds up nothing. This adds what that crate lacks: a status that shows a stuck write,
//! the count of dropped lines for the metrics, and a short wait at exit.

use std::io::{self, Write};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use gpuwarden_io::worker_status::WorkerStatus;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};

/// Once this many lines wait, further ones are dropped and counted.
const MAX_WAITING_LINES: usize = 1_000;

/// How long an exit waits for the last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) static STATUS: WorkerStatus = WorkerStatus::working("stderr");
static DROPPED_LINES: OnceLock<ErrorCounter> = OnceLock::new();

pub(crate) fn dropped_lines() -> u64 {
    DROPPED_LINES.get().map_or(0, |counter| counter.dropped_lines() as u64)
}

/// The queue in front of stderr. Dropping it writes what waits, if that can be done in time.
pub(crate) struct QueuedStderr {
    writer: NonBlocking,
    guard: Option<WorkerGuard>,
}

impl QueuedStderr {
    pub(crate) fn start() -> Self {
        let (writer, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(MAX_WAITING_LINES)
            .lossy(true)
            .thread_name("log")
            .finish(WatchedStderr);
        DROPPED_LINES.get_or_init(|| writer.error_counter());
        Self { writer, guard: Some(guard) }
    }

    pub(crate) fn writer(&self) -> NonBlocking {
        self.writer.clone()
    }
}

impl Drop for QueuedStderr {
    fn drop(&mut self) {
        let guard = self.guard.take();
        // The guard would wait in vain, and then complain on stdout, where ledger rows may go.
        if STATUS.is_stuck() {
            std::mem::forget(guard);
            return;
        }

        // The guard waits for up to a second, which is too long, so another thread drops it.
        let (flushed, until_flushed) = mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn(move || {
            drop(guard);
            drop(flushed);
        });
        let _ = until_flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Records in `STATUS` how each write goes.
struct WatchedStderr;

impl Write for WatchedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let written = STATUS.during(|| io::stderr().write_all(line));
        STATUS.set(written.map_err(|error| format!("cannot write to stderr: {error}")));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
