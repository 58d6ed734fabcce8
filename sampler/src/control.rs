//! What all of one sampler's threads share: its settings, and whether it should be running.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::threads::Threads;
use crate::watchdog::Watchdog;
use crate::{Clock, Notice, Options};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wanted {
    Running,
    Paused,
    Stopped,
}

/// Rises with each change of what is wanted. A session belongs to one epoch, so its threads end
/// even while discovery is stuck.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Epoch(u64);

#[derive(Debug)]
pub(crate) struct SamplerControl {
    pub(crate) options: Options,
    pub(crate) clock: Clock,
    pub(crate) watchdog: Watchdog,
    pub(crate) threads: Threads,
    epoch: AtomicU64,
    state: Mutex<RunState>,
}

struct RunState {
    wanted: Wanted,
    holds_driver: bool,
    notify: Box<dyn Fn(Notice) + Send>,
}

impl std::fmt::Debug for RunState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.wanted.fmt(formatter)
    }
}

impl SamplerControl {
    pub(crate) fn new(options: Options, clock: Clock, notify: Box<dyn Fn(Notice) + Send>) -> Self {
        let wanted = if options.paused { Wanted::Paused } else { Wanted::Running };
        Self {
            options,
            clock,
            watchdog: Watchdog::default(),
            threads: Threads::default(),
            epoch: AtomicU64::new(0),
            state: Mutex::new(RunState { wanted, holds_driver: false, notify }),
        }
    }

    fn state(&self) -> MutexGuard<'_, RunState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(SeqCst))
    }

    pub(crate) fn holds_driver(&self) -> bool {
        self.state().holds_driver
    }

    /// Returns whether anything changed. A sampler that has been stopped stays stopped.
    pub(crate) fn want(&self, wanted: Wanted) -> bool {
        let mut state = self.state();
        if state.wanted == wanted || state.wanted == Wanted::Stopped {
            return false;
        }
        state.wanted = wanted;
        self.epoch.fetch_add(1, SeqCst);
        match wanted {
            Wanted::Running => (state.notify)(Notice::Resumed),
            Wanted::Paused => (state.notify)(Notice::Paused),
            Wanted::Stopped => {}
        }
        true
    }

    /// Discovery says whether it still has the driver, and learns what is wanted in which epoch.
    pub(crate) fn check_in(&self, holds_driver: bool) -> (Wanted, Epoch) {
        let mut state = self.state();
        state.holds_driver = holds_driver || state.wanted == Wanted::Running;
        (state.wanted, self.epoch())
    }

    /// Passes the notice on, unless it is no longer current. No other notice can overtake it.
    pub(crate) fn notify(&self, notice: Notice, is_current: impl FnOnce() -> bool) {
        let state = self.state();
        if is_current() {
            (state.notify)(notice);
        }
    }
}
