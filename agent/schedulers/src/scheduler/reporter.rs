//! How a scheduler passes on what it has learned about allocations.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gpuwarden_model::allocation::Allocations;

/// Passes allocations on, unless they are the same as the last time.
pub(crate) struct Reporter {
    last: Option<Allocations>,
    notify: Box<dyn Fn(Allocations) + Send>,
}

impl Reporter {
    pub(crate) fn new(notify: impl Fn(Allocations) + Send + 'static) -> Self {
        Self { last: None, notify: Box::new(notify) }
    }

    pub(crate) fn report(&mut self, allocations: Allocations) {
        if self.last.as_ref() != Some(&allocations) {
            self.last = Some(allocations.clone());
            (self.notify)(allocations);
        }
    }
}

/// Whether a scheduler hides each user's jobs from the others. Its clones share one value.
#[derive(Clone)]
pub(crate) struct JobPrivacy {
    hides_jobs: Arc<AtomicBool>,
}

impl JobPrivacy {
    /// Jobs count as hidden until the scheduler has said otherwise.
    pub(crate) fn unknown() -> Self {
        Self { hides_jobs: Arc::new(AtomicBool::new(true)) }
    }

    pub(crate) fn hides_jobs(&self) -> bool {
        self.hides_jobs.load(Relaxed)
    }

    pub(crate) fn set_hides_jobs(&self, hides_jobs: bool) {
        self.hides_jobs.store(hides_jobs, Relaxed);
    }
}
