//! The threads that sessions have started. One that is stuck in the driver outlives its session.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

/// What a thread does. Its name is the thread's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(crate) enum Task {
    #[strum(serialize = "supervisor")]
    Supervisor,
    #[strum(serialize = "gpus")]
    Reader,
    #[strum(serialize = "processes")]
    Lister,
    #[strum(serialize = "events")]
    Events,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot start the thread {task}: {source}")]
pub(crate) struct SpawnError {
    task: Task,
    source: std::io::Error,
}

#[derive(Debug, Default)]
pub(crate) struct Threads(Mutex<Vec<(Task, JoinHandle<()>)>>);

impl Threads {
    /// Forgets those that have ended.
    fn running(&self) -> MutexGuard<'_, Vec<(Task, JoinHandle<()>)>> {
        let mut threads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        threads.retain(|(_, thread)| !thread.is_finished());
        threads
    }

    pub(crate) fn spawn(
        &self,
        task: Task,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), SpawnError> {
        let builder = thread::Builder::new().name(task.to_string());
        let thread = builder.spawn(work).map_err(|source| SpawnError { task, source })?;
        self.running().push((task, thread));
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.running().is_empty()
    }

    pub(crate) fn count(&self, task: Task) -> usize {
        self.running().iter().filter(|(running, _)| *running == task).count()
    }

    pub(crate) fn wake_all(&self) {
        for (_, thread) in self.running().iter() {
            thread.thread().unpark();
        }
    }
}
