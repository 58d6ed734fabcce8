//! Knows which library call each sampler thread is in, so that a stuck one can be named.

use std::cell::OnceCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use crate::Clock;

/// A reference to a name is one word, which an atomic can hold.
type Name = &'static &'static str;

const _: () = assert!(AtomicCell::<Option<Name>>::is_lock_free());

const NO_GPU: u32 = u32::MAX;

/// Longer than a wait for events, which is the longest call that is meant to last.
const SURELY_STUCK: Duration = Duration::from_secs(1);

/// A longer time between two checks means that the whole program was stopped, as by SIGSTOP or a
/// frozen cgroup. The driver is not to blame for that time.
const MAX_CHECK_GAP: Duration = Duration::from_millis(1_500);

/// A call that has not returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StuckCall {
    /// The library's function.
    pub call: &'static str,
    /// The index of the GPU that it is about. `None` if it is about the whole driver.
    pub gpu: Option<u32>,
    /// For how long the program has been waiting for it.
    pub duration: Duration,
}

impl std::fmt::Display for StuckCall {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let place = self.gpu.map(|index| format!(" on GPU {index}")).unwrap_or_default();
        write!(formatter, "{}{place} has not returned for {}s", self.call, self.duration.as_secs())
    }
}

#[derive(Debug)]
struct WatchedThread {
    clock: Clock,
    gpu: AtomicU32,
    call: AtomicCell<Option<Name>>,
    since_microseconds: AtomicU64,
}

impl WatchedThread {
    fn current_call(&self) -> Option<StuckCall> {
        // In this order, a call that ends in between can only look younger.
        let now = self.clock.now();
        let call = *self.call.load()?;
        let gpu = Some(self.gpu.load(SeqCst)).filter(|&gpu| gpu != NO_GPU);
        let since = Duration::from_micros(self.since_microseconds.load(SeqCst));
        Some(StuckCall { call, gpu, duration: now.saturating_sub(since) })
    }

    /// Takes the time from `stopped_at` to `now` off the age of the call under way.
    fn discount_stop(&self, stopped_at: Duration, now: Duration) {
        let gap = (now - stopped_at).as_micros() as u64;
        let later = |since: u64| Some((since + gap).min(now.as_micros() as u64).max(since));
        let _ = self.since_microseconds.fetch_update(SeqCst, SeqCst, later);
    }
}

thread_local! {
    static THIS_THREAD: OnceCell<Arc<WatchedThread>> = const { OnceCell::new() };
}

/// Makes a call into a driver under its name, so that it can be reported as a [`StuckCall`]. This
/// takes no lock and does not allocate. Calls must not be nested.
pub fn watch_call<T>(name: Name, call: impl FnOnce() -> T) -> T {
    THIS_THREAD.with(|thread| {
        let Some(thread) = thread.get() else { return call() };
        thread.since_microseconds.store(thread.clock.now().as_micros() as u64, SeqCst);
        thread.call.store(Some(name));
        let answer = call();
        thread.call.store(None);
        answer
    })
}

/// Says which GPU this thread's calls are about from now on.
pub(crate) fn set_gpu(gpu: u32) {
    THIS_THREAD.with(|thread| {
        if let Some(thread) = thread.get() {
            thread.gpu.store(gpu, Relaxed);
        }
    });
}

#[derive(Debug, Default)]
pub(crate) struct Watchdog(Mutex<Watched>);

#[derive(Debug, Default)]
struct Watched {
    threads: Vec<Weak<WatchedThread>>,
    checked_at: Option<Duration>,
}

impl Watchdog {
    fn watched(&self) -> MutexGuard<'_, Watched> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Watches the calling thread until it ends.
    pub(crate) fn watch_this_thread(&self, clock: Clock) {
        let thread = WatchedThread {
            clock,
            gpu: NO_GPU.into(),
            call: None.into(),
            since_microseconds: 0.into(),
        };
        let thread = THIS_THREAD.with(|cell| Arc::downgrade(cell.get_or_init(|| thread.into())));
        let mut watched = self.watched();
        watched.threads.retain(|thread| thread.strong_count() > 0);
        watched.threads.push(thread);
    }

    pub(crate) fn has_stuck_call(&self) -> bool {
        let watched = self.watched();
        let mut calls =
            watched.threads.iter().filter_map(|thread| thread.upgrade()?.current_call());
        calls.any(|call| call.duration >= SURELY_STUCK)
    }

    pub(crate) fn stuck(&self, after: Duration, now: Duration) -> Vec<StuckCall> {
        let mut watched = self.watched();
        let stopped_at = watched.checked_at.filter(|&then| now > then + MAX_CHECK_GAP);
        watched.checked_at = Some(now);
        let mut stuck = Vec::new();
        for thread in watched.threads.iter().filter_map(Weak::upgrade) {
            if let Some(stopped_at) = stopped_at {
                thread.discount_stop(stopped_at, now);
            }
            stuck.extend(thread.current_call().filter(|call| call.duration >= after));
        }
        stuck
    }
}
