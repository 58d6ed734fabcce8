//! How the readers hand GPUs to the lister, wake it, and keep out of its way.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use crossbeam_queue::SegQueue;

use super::gpu_lists::GpuLists;
use super::subscription::Subscription;
use crate::turn::{BusySince, STUCK_AFTER};
use crate::{Allowed, Feed, ProcessSource, TickOutcome};

/// What the readers and the lister's thread share.
#[derive(Default)]
pub(crate) struct Lister {
    pub(super) thread: OnceLock<Thread>,
    pub(super) new_gpus: SegQueue<GpuLists>,
    pub(super) call_began: BusySince,
    pub(super) due_at_microseconds: AtomicU64,
    pub(super) needs_replan: AtomicBool,
}

impl Lister {
    /// Passes on what a tick has found.
    pub(crate) fn report(&self, subscription: &Subscription, outcome: TickOutcome) {
        let was_alive = subscription.is_alive.swap(outcome.is_alive, Relaxed);
        if outcome.is_alive && (outcome.memory_has_changed || !was_alive) {
            subscription.memory_has_changed.store(true, SeqCst);
            self.replan();
        }
    }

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
        match self.call_began.get() {
            Some(began) if now < began + STUCK_AFTER => Allowed::FastTier,
            _ => Allowed::All,
        }
    }

    /// Has the lister look at its plan again after this round.
    pub(crate) fn replan(&self) {
        self.needs_replan.store(true, SeqCst);
    }

    /// A reader calls this when its GPUs have had their turns, and so have just shown that they answer.
    pub(crate) fn wake_if_due(&self, now: Duration) {
        let is_due = now.as_micros() as u64 >= self.due_at_microseconds.load(Relaxed);
        if let Some(thread) = self.thread.get()
            && (is_due || self.needs_replan.load(SeqCst))
        {
            thread.unpark();
        }
    }
}
