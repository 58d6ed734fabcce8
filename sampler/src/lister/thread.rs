//! The lister's loop, and its check that no other call is in the way.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::Duration;

use super::queue::{CallQueue, Gate};
use crate::session::Session;

impl Gate for Session {
    fn now(&self) -> Duration {
        self.control.clock.now()
    }

    fn pass<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        if !self.is_open() || self.control.watchdog.has_stuck_call() {
            return None;
        }
        self.lister.call_began.set(self.now());
        let is_quiet = self.turns.iter().all(|turn| turn.began().is_none());
        let answer = if is_quiet { Some(call()) } else { None };
        self.lister.call_began.clear();
        answer
    }
}

pub(crate) fn run(session: &Session) {
    let lister = &session.lister;
    lister.thread.get_or_init(thread::current);
    let mut queue = CallQueue::new(session.gpus(), session.control.options.driver_budget);
    while session.is_open() {
        lister.needs_replan.store(false, SeqCst);
        while let Some(gpu) = lister.new_gpus.pop() {
            queue.add(gpu);
        }
        let due_at = queue.serve(session);
        lister.due_at_microseconds.store(due_at.as_micros() as u64, Relaxed);
        thread::park();
    }
}
