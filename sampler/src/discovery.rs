//! Finds the driver, starts a session with it, and starts another when that one will not do.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use crate::control::{Epoch, SamplerControl, Wanted};
use crate::reader::GpuSlot;
use crate::session::{RETRY, Session, SessionError};
use crate::threads::Task;
use crate::turn::Turn;
use crate::{Clock, Notice, lister, supervisor};

/// How often threads that are ending are looked at.
const POLL: Duration = Duration::from_millis(10);

/// How long a new session waits for the old one's threads. A library that any of them still
/// holds is not loaded afresh.
const HANDOVER: Duration = Duration::from_millis(600);

/// The present session's thread, and one of an earlier session that is stuck.
const MAX_EVENT_THREADS: usize = 2;

/// The library remembers that a GPU would not open until it is shut down. So it is started anew
/// after a wait, which doubles up to this.
const MAX_RESTART_WAIT: Duration = Duration::from_mins(5);

/// A turn that was under way when its session closed.
struct AbandonedTurn {
    /// With another count of GPUs, the index may be another GPU's.
    gpus: u32,
    index: u32,
    turn: Arc<Turn>,
}

pub(crate) struct Discovery {
    control: Arc<SamplerControl>,
    session: Option<Arc<Session>>,
    /// The present session's GPUs.
    slots: Arc<[GpuSlot]>,
    opened_at: Duration,
    restart_wait: Duration,
    abandoned_turns: Vec<AbandonedTurn>,
    relays_events: bool,
    /// The last reason that was reported, and its epoch. It is not reported twice.
    last_failure: Option<(Epoch, String)>,
}

impl Discovery {
    pub(crate) fn new(control: Arc<SamplerControl>) -> Self {
        Self {
            control,
            session: None,
            slots: Arc::default(),
            opened_at: Duration::ZERO,
            restart_wait: RETRY,
            abandoned_turns: Vec::new(),
            relays_events: false,
            last_failure: None,
        }
    }

    pub(crate) fn run(mut self) {
        self.control.watchdog.watch_this_thread(self.control.clock);
        loop {
            let holds_driver = !self.control.threads.is_empty() || self.session.is_some();
            match self.control.check_in(holds_driver) {
                (Wanted::Running, epoch) => {
                    if let Err(error) = self.maintain_session(epoch) {
                        self.close_session();
                        self.report_failure(epoch, &error);
                    }
                    let now = self.control.clock.now();
                    thread::park_timeout(Clock::next_deadline(now, RETRY) - now);
                }
                (Wanted::Paused | Wanted::Stopped, _) if holds_driver => {
                    self.close_session();
                    thread::park_timeout(POLL);
                }
                (Wanted::Paused, _) => thread::park(),
                (Wanted::Stopped, _) => return,
            }
        }
    }

    fn report_failure(&mut self, epoch: Epoch, error: &SessionError) {
        let reason = error.to_string();
        let failure = Some((epoch, reason.clone()));
        if self.last_failure != failure {
            self.last_failure = failure;
            self.control.notify(Notice::DriverDown { reason }, || self.control.epoch() == epoch);
        }
    }

    fn maintain_session(&mut self, epoch: Epoch) -> Result<(), SessionError> {
        if let Some(session) = &self.session {
            if session.epoch != epoch
                || session.is_renumbered.load(Relaxed)
                || session.count_gpus()? != session.gpus()
            {
                self.restart_wait = RETRY;
                self.close_session();
            } else if !session.is_open() {
                return Err(SessionError::Unloaded);
            } else if self.is_restart_due() {
                self.restart_wait = (self.restart_wait * 2).min(MAX_RESTART_WAIT);
                self.close_session();
            }
        }

        let session = match &self.session {
            Some(session) => session.clone(),
            None => self.open_session(epoch)?,
        };
        if session.driver.has_events()
            && !self.relays_events
            && self.control.threads.count(Task::Events) < MAX_EVENT_THREADS
        {
            session.spawn(Task::Events, |session| session.relay_events())?;
            self.relays_events = true;
        }
        Ok(())
    }

    /// A library in which a call is stuck cannot be shut down, so a restart would gain nothing.
    fn is_restart_due(&self) -> bool {
        self.slots.iter().any(GpuSlot::has_never_opened)
            && self.control.clock.now() >= self.opened_at + self.restart_wait
            && !self.control.watchdog.has_stuck_call()
    }

    fn open_session(&mut self, epoch: Epoch) -> Result<Arc<Session>, SessionError> {
        let until = self.control.clock.now() + HANDOVER;
        while !self.control.threads.is_empty() && self.control.clock.now() < until {
            thread::sleep(POLL);
        }
        if self.control.epoch() != epoch {
            return Err(SessionError::Cancelled);
        }

        self.abandoned_turns.retain(|abandoned| abandoned.turn.began().is_some());
        let session = Arc::new(Session::open(self.control.clone(), epoch)?);
        self.slots = (0..session.gpus()).map(|index| self.new_slot(&session, index)).collect();
        session
            .notify(Notice::DriverUp { version: session.driver.version(), gpus: session.gpus() });
        self.session = Some(session.clone());
        self.opened_at = self.control.clock.now();
        self.last_failure = None;
        self.relays_events = false;

        if session.driver.has_processes() {
            session.spawn(Task::Lister, |session| lister::run(session))?;
        }
        let slots = self.slots.clone();
        session.spawn(Task::Supervisor, move |session| supervisor::run(session, &slots))?;
        Ok(session)
    }

    fn new_slot(&self, session: &Session, index: u32) -> GpuSlot {
        let earlier_turns = self
            .abandoned_turns
            .iter()
            .filter(|abandoned| abandoned.gpus == session.gpus() && abandoned.index == index)
            .map(|abandoned| abandoned.turn.clone())
            .collect();
        GpuSlot::new(index, session.turns[index as usize].clone(), earlier_turns)
    }

    fn close_session(&mut self) {
        let Some(session) = self.session.take() else { return };
        session.close();
        self.control.threads.wake_all();
        self.slots = Arc::default();
        for (index, turn) in (0..).zip(session.turns.iter().cloned()) {
            self.abandoned_turns.push(AbandonedTurn { gpus: session.gpus(), index, turn });
        }
    }
}
