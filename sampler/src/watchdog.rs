//! Knows which library call each sampler thread is in, so that a stuck one can be named.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use crate::Clock;

/// A reference to a name is one word, which an atomic can hold.
type Name = &'static &'static str;

const _: () = assert!(AtomicCell::<Option<Name>>::is_lock_free());

/// A call that has not returned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StuckCall {
    /// The library's function.
    pub call: &'static str,
    /// The index of the GPU whose thread made it.
    pub gpu: Option<u32>,
    /// How long ago it was made.
    pub duration: Duration,
}

#[derive(Debug)]
struct Slot {
    clock: Clock,
    gpu: Option<u32>,
    call: AtomicCell<Option<Name>>,
    since_microseconds: AtomicU64,
}

thread_local! {
    static SLOT: OnceCell<Arc<Slot>> = const { OnceCell::new() };
}

/// Makes a call under its name. Takes no lock and does not allocate.
pub(crate) fn during<T>(name: Name, call: impl FnOnce() -> T) -> T {
    SLOT.with(|slot| {
        let Some(slot) = slot.get() else { return call() };
        slot.since_microseconds.store(slot.clock.now().as_micros() as u64, SeqCst);
        slot.call.store(Some(name));
        let answer = call();
        slot.call.store(None);
        answer
    })
}

#[derive(Debug, Default)]
pub(crate) struct Watchdog(Mutex<Vec<Weak<Slot>>>);

impl Watchdog {
    /// Watches the calling thread until it ends.
    pub(crate) fn enrol(&self, gpu: Option<u32>, clock: Clock) {
        let slot = Slot { clock, gpu, call: None.into(), since_microseconds: 0.into() };
        let slot = SLOT.with(|own| Arc::downgrade(own.get_or_init(|| slot.into())));
        let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        slots.retain(|slot| slot.strong_count() > 0);
        slots.push(slot);
    }

    pub(crate) fn stuck(&self, after: Duration) -> Vec<StuckCall> {
        let describe = |slot: &Weak<Slot>| {
            let slot = slot.upgrade()?;
            // In this order, a call that ends in between can only look younger.
            let (now, &call) = (slot.clock.now(), slot.call.load()?);
            let since = Duration::from_micros(slot.since_microseconds.load(SeqCst));
            let duration = now.saturating_sub(since);
            (duration >= after).then_some(StuckCall { call, gpu: slot.gpu, duration })
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(describe).collect()
    }
}
