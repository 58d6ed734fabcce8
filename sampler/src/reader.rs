//! The thread that gives GPUs their turns, one after another.
//!
//! Waking up is most of what sampling costs, so one reader serves all healthy GPUs. The
//! [`supervisor`](crate::supervisor) starts another when a GPU holds that one up.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crossbeam_utils::atomic::AtomicCell;

use crate::session::Session;
use crate::turn::{ReaderId, Turn};
use crate::watchdog;
use crate::worker::GpuWorker;

/// A GPU whose queries would take more than this share of the time gets a reader of its own.
const SLOW_LOAD: f64 = 0.05;

const _: () = assert!(AtomicCell::<Option<Box<GpuWorker>>>::is_lock_free());

/// One GPU, and what the other threads need to know of it.
pub(crate) struct GpuSlot {
    /// A reader takes it out for a turn, so no other can call a GPU that is stuck.
    worker: AtomicCell<Option<Box<GpuWorker>>>,
    reader: AtomicU32,
    pub(crate) turn: Arc<Turn>,
    /// Turns of earlier sessions that are stuck on this GPU. Threads would pile up behind them.
    earlier_turns: Vec<Arc<Turn>>,
    is_slow: AtomicBool,
    has_never_opened: AtomicBool,
}

impl GpuSlot {
    pub(crate) fn new(index: u32, turn: Arc<Turn>, earlier_turns: Vec<Arc<Turn>>) -> Self {
        Self {
            worker: Some(Box::new(GpuWorker::new(index))).into(),
            reader: ReaderId::default().0.into(),
            turn,
            earlier_turns,
            is_slow: false.into(),
            has_never_opened: false.into(),
        }
    }

    pub(crate) fn assign(&self, reader: ReaderId) {
        self.reader.store(reader.0, SeqCst);
    }

    pub(crate) fn is_slow(&self) -> bool {
        self.is_slow.load(Relaxed)
    }

    pub(crate) fn has_never_opened(&self) -> bool {
        self.has_never_opened.load(Relaxed)
    }

    fn take_turn(&self, session: &Session, reader: ReaderId) {
        if self.earlier_turns.iter().any(|turn| turn.began().is_some()) {
            return;
        }
        let Some(mut worker) = self.worker.take() else { return };
        let now = session.control.clock.now();

        // The lister marks its call and then looks for turns. With the opposite order here, at
        // least one of the two sees the other.
        self.turn.begin(reader, now);
        worker.take_turn(session, now, session.lister.allows(now));
        self.turn.end();

        self.is_slow.store(worker.load() > SLOW_LOAD, Relaxed);
        self.has_never_opened.store(worker.has_never_opened(), Relaxed);
        self.worker.store(Some(worker));
    }
}

/// Serves the GPUs that are assigned to `reader`, until there are none or the session closes.
pub(crate) fn run(session: &Session, slots: &[GpuSlot], reader: ReaderId) {
    while session.is_open() {
        let mut has_gpus = false;
        for (index, slot) in (0..).zip(slots) {
            if slot.reader.load(SeqCst) == reader.0 && session.is_open() {
                has_gpus = true;
                watchdog::set_gpu(index);
                slot.take_turn(session, reader);
            }
        }
        if !has_gpus && session.is_open() {
            return;
        }
        session.lister.wake_if_due(session.control.clock.now());
        session.sleep(session.control.options.interval);
    }

    // Another reader may be stuck, and keep the session for ever.
    for (index, slot) in (0..).zip(slots) {
        watchdog::set_gpu(index);
        drop(slot.worker.take());
    }
}
