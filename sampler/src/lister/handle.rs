//! The one thread that makes the calls which lock the whole driver: the lists of processes and
//! their utilization.
//!
//! Such a call waits for every call under way on any GPU, and holds up every later one, the jobs'
//! too. So it is made seldom, and never while a GPU is taking its turn or a call is stuck.

mod allowance;
mod gpu_lists;
mod queue;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use crossbeam_queue::SegQueue;

use self::gpu_lists::GpuLists;
use self::queue::{Gate, Queue};
use crate::Feed;
use crate::poller::Allowed;
use crate::session::Session;
use crate::source::ProcessSource;
use crate::supervisor::STUCK_AFTER;

/// A GPU's processes are published again within this many seconds, unless something is wrong.
pub(crate) const PROMISED_SECONDS: u8 = 10;

/// What the readers and the lister's thread share.
#[derive(Default)]
pub(crate) struct Lister {
    thread: OnceLock<Thread>,
    new_gpus: SegQueue<GpuLists>,
    /// One more than the microsecond in which the call under way began, or else zero.
    call_began: AtomicU64,
    due_at_microseconds: AtomicU64,
    has_news: AtomicBool,
}

/// A GPU's processes are listed for as long as its worker holds this.
#[derive(Default)]
pub(crate) struct Subscription {
    is_alive: AtomicBool,
    memory_has_changed: AtomicBool,
}

impl Subscription {
    /// Passes on what a tick has found.
    pub(crate) fn report(&self, is_alive: bool, memory_has_changed: bool, lister: &Lister) {
        let was_alive = self.is_alive.swap(is_alive, Relaxed);
        if is_alive && (memory_has_changed || !was_alive) {
            self.memory_has_changed.store(true, SeqCst);
            lister.replan();
        }
    }
}

impl Lister {
    /// `instances` are the ids and feeds of the board's MIG instances.
    pub(crate) fn subscribe(
        &self,
        source: Box<dyn ProcessSource>,
        board: Feed,
        instances: Vec<(u32, Feed)>,
    ) -> Arc<Subscription> {
        let subscription = Arc::new(Subscription::default());
        self.new_gpus.push(GpuLists::new(source, subscription.clone(), board, instances));
        subscription
    }

    /// A turn that began during a list call could get stuck ahead of it, so it keeps out of the
    /// kernel. If the list call is stuck itself, the turn finds out whether the kernel still answers.
    pub(crate) fn allows(&self, now: Duration) -> Allowed {
        match self.call_began.load(SeqCst).checked_sub(1).map(Duration::from_micros) {
            Some(began) if now < began + STUCK_AFTER => Allowed::FastTier,
            _ => Allowed::All,
        }
    }

    /// Has the lister look at its plan again after this round.
    pub(crate) fn replan(&self) {
        self.has_news.store(true, SeqCst);
    }

    /// A reader calls this when its GPUs have had their turns, and so have just shown that they answer.
    pub(crate) fn wake_if_due(&self, now: Duration) {
        let is_due = now.as_micros() as u64 >= self.due_at_microseconds.load(Relaxed);
        if let Some(thread) = self.thread.get()
            && (is_due || self.has_news.load(SeqCst))
        {
            thread.unpark();
        }
    }
}

impl Gate for Session {
    fn now(&self) -> Duration {
        self.control.clock.now()
    }

    fn pass<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        if !self.is_open() || self.control.watchdog.has_stuck_call() {
            return None;
        }
        self.lister.call_began.store(self.now().as_micros() as u64 + 1, SeqCst);
        let is_quiet = self.slots.iter().all(|slot| slot.turn.began().is_none());
        let answer = is_quiet.then(call);
        self.lister.call_began.store(0, SeqCst);
        answer
    }
}

pub(crate) fn run(session: &Session) {
    let lister = &session.lister;
    lister.thread.get_or_init(thread::current);
    let mut queue = Queue::new(session.gpus(), session.control.options.driver_budget);
    while session.is_open() {
        lister.has_news.store(false, SeqCst);
        while let Some(gpu) = lister.new_gpus.pop() {
            queue.add(gpu);
        }
        let due_at = queue.serve(session);
        lister.due_at_microseconds.store(due_at.as_micros() as u64, Relaxed);
        thread::park();
    }
}

#[cfg(test)]
mod tests;
