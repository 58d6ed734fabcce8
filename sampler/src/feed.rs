//! The rings between the threads that read one GPU and whoever drains them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;

use crate::signal::SignalSet;
use crate::{ProcessList, Readings, Sample, Signal, Unknown};

/// How long the reader may stay away before samples are dropped.
const BACKLOG: Duration = Duration::from_secs(5);

/// Two lists are used in turn, so that one can be written while the other is read.
const PROCESS_LISTS: usize = 2;

/// One GPU's samples, oldest first. A full ring drops its oldest sample and counts it.
#[derive(Clone, Debug)]
pub struct Feed(Arc<Rings>);

#[derive(Debug)]
struct Rings {
    samples: ArrayQueue<Sample>,
    processes: ArrayQueue<ProcessList>,
    spare: ArrayQueue<ProcessList>,
    /// These wait for the next sample, so that samples have one writer and stay in order.
    process_counts: ArrayQueue<ProcessCounts>,
    is_shared: AtomicBool,
    dropped: AtomicU64,
    call_nanoseconds: [AtomicU64; Signal::ALL.len()],
    recheck: AtomicBool,
}

/// What the lister has counted.
#[derive(Debug)]
pub(crate) struct ProcessCounts {
    /// In the order of [`SignalSet::LISTED`].
    pub(crate) counts: [Option<Result<f64, Unknown>>; 4],
    pub(crate) driver_time: Duration,
}

impl Feed {
    /// An empty feed, with room for some seconds of samples that come every `interval`.
    pub fn new(interval: Duration) -> Self {
        let capacity = (BACKLOG.div_duration_f64(interval) as usize).clamp(8, 1024);
        let spare = ArrayQueue::new(PROCESS_LISTS);
        for _ in 0..PROCESS_LISTS {
            spare.force_push(ProcessList::with_room());
        }
        Self(Arc::new(Rings {
            spare,
            samples: ArrayQueue::new(capacity),
            processes: ArrayQueue::new(1),
            process_counts: ArrayQueue::new(1),
            is_shared: AtomicBool::new(false),
            dropped: AtomicU64::new(0),
            call_nanoseconds: [const { AtomicU64::new(0) }; _],
            recheck: AtomicBool::new(false),
        }))
    }

    pub(crate) fn push(&self, sample: Sample) {
        let oldest = self.0.samples.force_push(sample);
        if oldest.is_some() {
            self.0.dropped.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn replace_processes(&self, list: &ProcessList) {
        let Rings { processes, spare, .. } = &*self.0;
        if let Some(mut free) = spare.pop().or_else(|| processes.pop()) {
            free.copy_from(list);
            if let Some(unread) = processes.force_push(free) {
                spare.force_push(unread);
            }
        }
    }

    pub(crate) fn replace_process_counts(&self, counts: ProcessCounts) {
        self.0.process_counts.force_push(counts);
    }

    /// Adds any new counts to `readings`, and returns the time that the driver took for them.
    pub(crate) fn take_process_counts(&self, readings: &mut Readings) -> Duration {
        let Some(ProcessCounts { counts, driver_time }) = self.0.process_counts.pop() else {
            return Duration::ZERO;
        };
        for (signal, count) in SignalSet::LISTED.iter().zip(counts) {
            if let Some(count) = count {
                readings.set(signal, count);
            }
        }
        driver_time
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.0.is_shared.load(Relaxed)
    }

    /// Says whether jobs share the GPU. If so, each process's utilization is read more often.
    pub fn set_shared(&self, is_shared: bool) {
        self.0.is_shared.store(is_shared, Relaxed);
    }

    pub(crate) fn record_call(&self, signal: Signal, took: Duration) {
        self.0.call_nanoseconds[signal as usize].store(took.as_nanos() as u64, Relaxed);
    }

    pub(crate) fn take_recheck(&self) -> bool {
        // Most ticks find no request, and a load is cheaper than a swap.
        if !self.0.recheck.load(Relaxed) {
            return false;
        }
        self.0.recheck.swap(false, Relaxed)
    }

    /// Asks for the slow signals to be read soon, as after a fault.
    pub fn recheck(&self) {
        self.0.recheck.store(true, Relaxed);
    }

    /// How long the last call for this signal took. One call may answer several.
    pub fn call_time(&self, signal: Signal) -> Duration {
        Duration::from_nanos(self.0.call_nanoseconds[signal as usize].load(Relaxed))
    }

    /// The oldest sample not yet taken.
    pub fn take_sample(&self) -> Option<Sample> {
        self.0.samples.pop()
    }

    /// The newest list of processes, if it has not been taken yet.
    pub fn take_processes(&self) -> Option<ProcessList> {
        let list = self.0.processes.pop()?;
        let copy = list.clone();
        self.0.spare.force_push(list);
        Some(copy)
    }

    /// The number of samples dropped since this was last called.
    pub fn take_dropped(&self) -> u64 {
        self.0.dropped.swap(0, Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_ring_drops_its_oldest_and_counts_them() {
        let feed = Feed::new(Duration::from_millis(100));
        for second in 0..53 {
            feed.push(Sample { at: Duration::from_secs(second), ..Sample::default() });
        }
        assert_eq!(feed.take_dropped(), 3);
        assert_eq!(feed.take_dropped(), 0);
        assert_eq!(feed.take_sample().unwrap().at, Duration::from_secs(3));
    }
}
