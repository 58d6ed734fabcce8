//! The agent's stderr. A thread of its own writes it, so that a stalled log collector holds up nothing.

use std::io::{self, Write};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use gpuwarden_io::worker_status::WorkerStatus;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};

/// Further lines are dropped and counted.
const MAX_WAITING_LINES: usize = 1_000;

/// How long an exit waits for the last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) static STATUS: WorkerStatus = WorkerStatus::working("stderr");
static DROPPED_LINES: OnceLock<ErrorCounter> = OnceLock::new();

pub(crate) fn dropped_lines() -> u64 {
    DROPPED_LINES.get().map_or(0, |counter| counter.dropped_lines() as u64)
}

/// The queue in front of stderr. Dropping it writes what waits, if that can be done in time.
pub(crate) struct Queue {
    writer: NonBlocking,
    guard: Option<WorkerGuard>,
}

impl Queue {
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

impl Drop for Queue {
    fn drop(&mut self) {
        let guard = self.guard.take();
        // The guard would wait in vain, and then complain on stdout, where ledger rows may go.
        if STATUS.is_stuck() {
            return std::mem::forget(guard);
        }
        let (flushed, waiting) = mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn(move || drop((guard, flushed)));
        let _ = waiting.recv_timeout(FLUSH_TIMEOUT);
    }
}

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
