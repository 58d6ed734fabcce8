//! One connection to the driver. It is shut down when the last thread lets go of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::control::{Epoch, SamplerControl};
use crate::lister::Lister;
use crate::threads::{SpawnError, Task};
use crate::turn::Turn;
use crate::{Clock, ConnectError, Driver, DriverEvent, Notice, Unknown};

/// How often an absent driver or a failed GPU is tried again.
pub(crate) const RETRY: Duration = Duration::from_secs(2);

/// A pause and a shutdown wait for the thread that waits for events.
const EVENT_WAIT: Duration = Duration::from_millis(500);

/// Why a session could not begin, or had to end.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SessionError {
    #[error(transparent)]
    Connect(ConnectError),
    #[error("cannot count the GPUs: {0}")]
    Count(Unknown),
    #[error(transparent)]
    Spawn(#[from] SpawnError),
    #[error("the driver was unloaded")]
    Unloaded,
    #[error("the sampler was paused or stopped")]
    Cancelled,
}

pub(crate) struct Session {
    /// Each GPU's turn, by the driver's index.
    pub(crate) turns: Vec<Arc<Turn>>,
    pub(crate) lister: Lister,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) control: Arc<SamplerControl>,
    /// How many ticks have found their GPU alive, over all GPUs.
    pub(crate) good_ticks: AtomicU64,
    /// Whether an index has turned out to be another GPU's than it was.
    pub(crate) is_renumbered: AtomicBool,
    pub(crate) epoch: Epoch,
    closed: AtomicBool,
}

impl Session {
    pub(crate) fn open(control: Arc<SamplerControl>, epoch: Epoch) -> Result<Self, SessionError> {
        let options = &control.options;
        let driver = options
            .connector
            .connect(control.clock, options.interval)
            .map_err(SessionError::Connect)?;
        let gpus = driver.gpu_count().map_err(SessionError::Count)?;
        Ok(Self {
            turns: (0..gpus).map(|_| Arc::default()).collect(),
            lister: Lister::default(),
            driver,
            control,
            good_ticks: 0.into(),
            is_renumbered: false.into(),
            epoch,
            closed: false.into(),
        })
    }

    /// How many GPUs the driver listed when the session began.
    pub(crate) fn gpus(&self) -> u32 {
        self.turns.len() as u32
    }

    /// Starts a thread that holds the session, and whose calls are watched.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        task: Task,
        work: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> Result<(), SpawnError> {
        let session = self.clone();
        self.control.threads.spawn(task, move || {
            session.control.watchdog.watch_this_thread(session.control.clock);
            work(&session);
        })
    }

    /// How many GPUs the driver lists now.
    pub(crate) fn count_gpus(&self) -> Result<u32, SessionError> {
        self.driver.gpu_count().map_err(SessionError::Count)
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.closed.load(SeqCst) && self.control.epoch() == self.epoch
    }

    /// A thread that returns from a long call must not speak for a session that has been replaced.
    pub(crate) fn notify(&self, notice: Notice) {
        self.control.notify(notice, || self.is_open());
    }

    /// Sleeps until the next multiple of `period`, or until the session closes.
    pub(crate) fn sleep(&self, period: Duration) {
        let mut now = self.control.clock.now();
        let deadline = Clock::next_deadline(now, period);
        while now < deadline && self.is_open() {
            thread::park_timeout(deadline - now);
            now = self.control.clock.now();
        }
    }

    /// Passes the driver's events on until the session closes.
    pub(crate) fn relay_events(&self) {
        while self.is_open() {
            let began = self.control.clock.now();
            match self.driver.next_event(EVENT_WAIT) {
                Some(DriverEvent::Fault { uuid, code }) => self.notify(Notice::Xid { uuid, code }),
                Some(DriverEvent::Changed { uuid }) => self.notify(Notice::GpuChanged { uuid }),
                // A wait that fails or ends early must not become a spin.
                None if self.control.clock.now() - began < EVENT_WAIT / 4 => {
                    self.sleep(EVENT_WAIT / 2);
                }
                None => {}
            }
        }
    }
}
