//! Whether a reader is calling a GPU at this moment, and since when.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

/// A turn that has lasted this long is stuck.
pub(crate) const STUCK_AFTER: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReaderId(pub(crate) u32);

/// When the work that is under way began. Other threads read it without a lock.
#[derive(Default)]
pub(crate) struct BusySince {
    /// One more than the microsecond in which the work began, or zero if there is none.
    encoded: AtomicU64,
}

impl BusySince {
    pub(crate) fn set(&self, now: Duration) {
        self.encoded.store(now.as_micros() as u64 + 1, SeqCst);
    }

    pub(crate) fn clear(&self) {
        self.encoded.store(0, SeqCst);
    }

    pub(crate) fn get(&self) -> Option<Duration> {
        self.encoded.load(SeqCst).checked_sub(1).map(Duration::from_micros)
    }
}

/// The turn that a GPU is taking, if it is taking one.
#[derive(Default)]
pub(crate) struct Turn {
    began: BusySince,
    reader: AtomicU32,
}

impl Turn {
    pub(crate) fn begin(&self, reader: ReaderId, now: Duration) {
        self.reader.store(reader.0, Relaxed);
        self.began.set(now);
    }

    pub(crate) fn end(&self) {
        self.began.clear();
    }

    pub(crate) fn began(&self) -> Option<Duration> {
        self.began.get()
    }

    pub(crate) fn reader(&self) -> ReaderId {
        ReaderId(self.reader.load(Relaxed))
    }
}
