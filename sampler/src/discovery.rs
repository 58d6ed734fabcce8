//! Finds the driver, keeps one thread running for each of its GPUs, and finds it again.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::sampler::{Control, Wanted};
use crate::session::{RETRY, Session};
use crate::{Clock, Notice, worker};

/// How often threads that are ending are looked at.
const POLL: Duration = Duration::from_millis(10);

/// How long a new session waits for the old one's threads. A library that any of them still
/// holds is not loaded afresh.
const HANDOVER: Duration = Duration::from_millis(600);

/// The session's own, and one that is stuck.
const MAX_EVENT_THREADS: usize = 2;

pub(crate) struct Discovery {
    control: Arc<Control>,
    session: Option<Arc<Session>>,
    /// By index. A thread that is stuck in the driver keeps its place, so threads cannot pile up.
    workers: BTreeMap<u32, JoinHandle<()>>,
    /// Stuck threads that gave up their place, because it may now be another GPU's.
    displaced: Vec<JoinHandle<()>>,
    event_threads: Vec<JoinHandle<()>>,
    relays_events: bool,
    last_count: u32,
    /// With the epoch in which it was told.
    last_failure: Option<(u64, String)>,
}

impl Discovery {
    pub(crate) fn new(control: Arc<Control>) -> Self {
        Self {
            control,
            session: None,
            workers: BTreeMap::new(),
            displaced: Vec::new(),
            event_threads: Vec::new(),
            relays_events: false,
            last_count: 0,
            last_failure: None,
        }
    }

    pub(crate) fn run(mut self) {
        self.control.watchdog.enrol(None, self.control.clock);
        loop {
            let holds_driver = self.has_threads() || self.session.is_some();
            match self.control.check_in(holds_driver) {
                (Wanted::Running, epoch) => {
                    if let Err(reason) = self.look(epoch) {
                        self.close_session();
                        self.tell_failure(epoch, reason);
                    }
                    let now = self.control.clock.now();
                    thread::park_timeout(Clock::next_deadline(now, RETRY) - now);
                }
                _ if holds_driver => {
                    self.close_session();
                    thread::park_timeout(POLL);
                }
                (Wanted::Paused, _) => thread::park(),
                (Wanted::Stopped, _) => return,
            }
        }
    }

    fn tell_failure(&mut self, epoch: u64, reason: String) {
        let failure = Some((epoch, reason.clone()));
        if std::mem::replace(&mut self.last_failure, failure) != self.last_failure {
            self.control.tell(Notice::DriverDown { reason }, || self.control.epoch() == epoch);
        }
    }

    fn look(&mut self, epoch: u64) -> Result<(), String> {
        if let Some(session) = &self.session {
            if session.epoch != epoch || session.count()? != session.gpus {
                self.close_session();
            } else if !session.is_open() {
                return Err("the driver was unloaded".into());
            }
        }
        let session = match &self.session {
            Some(session) => session.clone(),
            None => self.open_session(epoch)?,
        };
        self.has_threads();
        let renumbered = std::mem::replace(&mut self.last_count, session.gpus) != session.gpus;
        if renumbered && self.displaced.is_empty() {
            self.displaced.extend(std::mem::take(&mut self.workers).into_values());
        }
        for index in 0..session.gpus {
            if let Entry::Vacant(place) = self.workers.entry(index) {
                let work = move |session| worker::run(session, index);
                place.insert(spawn(format!("gpu-{index}"), Some(index), &session, work)?);
            }
        }
        if session.driver.has_events()
            && !self.relays_events
            && self.event_threads.len() < MAX_EVENT_THREADS
        {
            let relay = |session: Arc<Session>| session.relay_events();
            self.event_threads.push(spawn("events".into(), None, &session, relay)?);
            self.relays_events = true;
        }
        Ok(())
    }

    fn open_session(&mut self, epoch: u64) -> Result<Arc<Session>, String> {
        let until = self.control.clock.now() + HANDOVER;
        while self.has_threads() && self.control.clock.now() < until {
            thread::sleep(POLL);
        }
        if self.control.epoch() != epoch {
            return Err("no longer wanted".into());
        }
        let session = Arc::new(Session::open(self.control.clone(), epoch)?);
        session.tell(Notice::DriverUp { version: session.driver.version(), gpus: session.gpus });
        (self.last_failure, self.relays_events) = (None, false);
        Ok(self.session.insert(session).clone())
    }

    fn close_session(&mut self) {
        if let Some(session) = self.session.take() {
            session.close();
            for thread in self.workers.values().chain(&self.event_threads) {
                thread.thread().unpark();
            }
        }
    }

    /// Forgets the threads that have ended, and tells whether any is left.
    fn has_threads(&mut self) -> bool {
        self.workers.retain(|_, thread| !thread.is_finished());
        self.displaced.retain(|thread| !thread.is_finished());
        self.event_threads.retain(|thread| !thread.is_finished());
        self.workers.len() + self.displaced.len() + self.event_threads.len() > 0
    }
}

fn spawn(
    name: String,
    gpu: Option<u32>,
    session: &Arc<Session>,
    work: impl FnOnce(Arc<Session>) + Send + 'static,
) -> Result<JoinHandle<()>, String> {
    let session = session.clone();
    let spawned = thread::Builder::new().name(name.clone()).spawn(move || {
        session.control.watchdog.enrol(gpu, session.control.clock);
        work(session);
    });
    spawned.map_err(|error| format!("cannot start the thread {name}: {error}"))
}
