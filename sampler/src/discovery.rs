//! Finds the driver, keeps one thread running for each of its GPUs, and finds it again.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::worker::{self, RETRY, Session};
use crate::{Clock, Feed, GpuInfo, Source, Unknown};

/// A change in what can be sampled. Notices travel apart from samples and are never dropped.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// The driver answers.
    #[non_exhaustive]
    DriverUp {
        /// Its version.
        version: Option<String>,
        /// How many GPUs it lists.
        gpus: u32,
    },
    /// The driver is absent, or has gone, and every earlier feed has ended.
    #[non_exhaustive]
    DriverDown {
        /// What failed, and what to do about it.
        reason: String,
    },
    /// A GPU is being sampled. This replaces any earlier feed for its UUID.
    #[non_exhaustive]
    GpuFound {
        /// What it is.
        info: GpuInfo,
        /// Where its samples arrive.
        feed: Feed,
    },
    /// A GPU cannot be read. If it returns, so do its samples.
    #[non_exhaustive]
    GpuFailed {
        /// NVML's index.
        index: u32,
        /// Its UUID, if it ever told us.
        uuid: Option<String>,
        /// Why.
        cause: Unknown,
    },
}

pub(crate) type Notify = Arc<dyn Fn(Notice) + Send + Sync>;

/// The threads that call the driver. Nothing else does, so nothing else can hang with it.
#[derive(Debug)]
pub struct Sampler {
    stopping: Arc<AtomicBool>,
    discovery: thread::Thread,
    finished: mpsc::Receiver<()>,
}

impl Sampler {
    /// Starts sampling every `interval`. `notify` is called on the sampler's own threads.
    pub fn start(
        source: Source,
        interval: Duration,
        clock: Clock,
        notify: impl Fn(Notice) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let (finish, finished) = mpsc::channel();
        let discovery = Discovery {
            source,
            interval,
            clock,
            notify: Arc::new(notify),
            stopping: stopping.clone(),
            session: None,
            workers: BTreeMap::new(),
            displaced: Vec::new(),
            last_count: 0,
            last_failure: None,
        };
        let thread = thread::Builder::new().name("discovery".into()).spawn(move || {
            discovery.run();
            drop(finish);
        })?;
        Ok(Self { stopping, discovery: thread.thread().clone(), finished })
    }

    /// Ends the threads and lets go of the driver. False if a call is still stuck after `patience`.
    pub fn stop(self, patience: Duration) -> bool {
        self.ask_to_stop();
        self.finished.recv_timeout(patience) != Err(mpsc::RecvTimeoutError::Timeout)
    }

    fn ask_to_stop(&self) {
        self.stopping.store(true, Relaxed);
        self.discovery.unpark();
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.ask_to_stop();
    }
}

struct Discovery {
    source: Source,
    interval: Duration,
    clock: Clock,
    notify: Notify,
    stopping: Arc<AtomicBool>,
    session: Option<Arc<Session>>,
    /// By index. A thread that is stuck in the driver keeps its place, so threads cannot pile up.
    workers: BTreeMap<u32, JoinHandle<()>>,
    /// Stuck threads that gave up their place, because it may now be another GPU's.
    displaced: Vec<JoinHandle<()>>,
    last_count: u32,
    last_failure: Option<String>,
}

impl Discovery {
    fn run(mut self) {
        while !self.stopping.load(Relaxed) {
            if let Err(reason) = self.look() {
                self.close_session();
                if self.last_failure.as_ref() != Some(&reason) {
                    (self.notify)(Notice::DriverDown { reason: reason.clone() });
                    self.last_failure = Some(reason);
                }
            }
            let now = self.clock.now();
            thread::park_timeout(Clock::next_deadline(now, RETRY) - now);
        }
        self.close_session();
        for worker in self.workers.into_values().chain(self.displaced) {
            // A worker's panic has been reported by the panic hook already.
            let _ = worker.join();
        }
    }

    fn look(&mut self) -> Result<(), String> {
        let session = match &self.session {
            Some(session) => {
                session.check()?;
                session.clone()
            }
            None => self.open_session()?,
        };
        self.workers.retain(|_, worker| !worker.is_finished());
        self.displaced.retain(|worker| !worker.is_finished());
        let renumbered = std::mem::replace(&mut self.last_count, session.gpus) != session.gpus;
        if renumbered && self.displaced.is_empty() {
            self.displaced.extend(std::mem::take(&mut self.workers).into_values());
        }
        for index in 0..session.gpus {
            if let Entry::Vacant(place) = self.workers.entry(index) {
                let worker = worker::spawn(session.clone(), index)
                    .map_err(|error| format!("cannot start a thread for GPU {index}: {error}"))?;
                place.insert(worker);
            }
        }
        Ok(())
    }

    fn open_session(&mut self) -> Result<Arc<Session>, String> {
        let driver = self.source.connect(self.clock)?;
        let session =
            Arc::new(Session::new(driver, self.interval, self.clock, self.notify.clone())?);
        (self.notify)(Notice::DriverUp { version: session.driver.version(), gpus: session.gpus });
        self.last_failure = None;
        Ok(self.session.insert(session).clone())
    }

    fn close_session(&mut self) {
        if let Some(session) = self.session.take() {
            session.close();
            self.workers.values().for_each(|worker| worker.thread().unpark());
        }
    }
}
