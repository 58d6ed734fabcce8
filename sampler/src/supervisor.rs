//! Decides which reader serves which GPU. It never calls the driver, so it cannot hang with it.
//!
//! A GPU whose call is stuck keeps its reader, and the others move to a new one. A slow GPU gets a
//! reader of its own. Each returns to the shared reader once it has been quick for a while.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::Clock;
use crate::reader::{self, GpuSlot};
use crate::session::Session;
use crate::threads::{SpawnError, Task};
use crate::turn::{ReaderId, STUCK_AFTER};

/// Each check comes half a period after the readers have entered the kernel for memory use, which is
/// where a hang first shows.
const CHECK_PERIOD: Duration = Duration::from_millis(500);

/// After a move the next GPU may prove stuck too, so the next check comes as soon as that can show.
const CHECK_AFTER_MOVE: Duration = Duration::from_millis(220);

const RETURN_AFTER: Duration = Duration::from_secs(5);

pub(crate) fn run(session: &Arc<Session>, slots: &Arc<[GpuSlot]>) {
    let mut plan = ReaderPlan::new(slots.len());
    let mut started = BTreeSet::new();
    while session.is_open() {
        let now = session.control.clock.now();
        for (gpu, slot) in slots.iter().enumerate() {
            plan.update(gpu, Responsiveness::of(slot, now), now);
        }
        for (slot, gpu) in slots.iter().zip(&plan.gpus) {
            slot.assign(gpu.reader);
        }

        // A reader with no GPU ends by itself, and its id is never used again.
        started.retain(|reader| plan.gpus.iter().any(|gpu| gpu.reader == *reader));
        let mut pause = time_to_next_check(now);
        for &GpuPlan { reader, .. } in &plan.gpus {
            if started.contains(&reader) {
                continue;
            }
            // If a thread cannot be started, the next check tries again.
            let spawned = start_reader(session, slots.clone(), reader);
            if spawned.is_ok() {
                started.insert(reader);
                pause = CHECK_AFTER_MOVE;
            }
        }
        thread::park_timeout(pause);
    }
}

fn time_to_next_check(now: Duration) -> Duration {
    let offset = CHECK_PERIOD / 2;
    Clock::next_deadline(now + offset, CHECK_PERIOD) - offset - now
}

fn start_reader(
    session: &Arc<Session>,
    slots: Arc<[GpuSlot]>,
    reader: ReaderId,
) -> Result<(), SpawnError> {
    session.spawn(Task::Reader, move |session| reader::run(session, &slots, reader))
}

#[derive(Clone, Copy)]
enum Responsiveness {
    Quick,
    Slow,
    StuckOn(ReaderId),
}

impl Responsiveness {
    fn of(slot: &GpuSlot, now: Duration) -> Self {
        match slot.turn.began() {
            Some(began) if now >= began + STUCK_AFTER => Self::StuckOn(slot.turn.reader()),
            _ if slot.is_slow() => Self::Slow,
            _ => Self::Quick,
        }
    }
}

struct ReaderPlan {
    gpus: Vec<GpuPlan>,
    /// The reader of the healthy GPUs.
    shared: ReaderId,
    newest: ReaderId,
}

#[derive(Clone, Copy, Default)]
struct GpuPlan {
    reader: ReaderId,
    last_slow_at: Duration,
}

impl ReaderPlan {
    fn new(gpus: usize) -> Self {
        let first = ReaderId::default();
        Self { gpus: vec![GpuPlan::default(); gpus], shared: first, newest: first }
    }

    fn update(&mut self, gpu: usize, responsiveness: Responsiveness, now: Duration) {
        let is_on_shared = self.gpus[gpu].reader == self.shared;
        match responsiveness {
            Responsiveness::StuckOn(reader) => {
                self.gpus[gpu].last_slow_at = now;
                if reader == self.shared {
                    self.move_all_but(gpu);
                }
            }
            Responsiveness::Slow => {
                self.gpus[gpu].last_slow_at = now;
                if is_on_shared {
                    self.move_all_but(gpu);
                }
            }
            Responsiveness::Quick if !is_on_shared => {
                if now >= self.gpus[gpu].last_slow_at + RETURN_AFTER {
                    self.gpus[gpu].reader = self.shared;
                }
            }
            Responsiveness::Quick => {}
        }
    }

    /// Leaves the shared reader to that GPU. The new one is started when it has a GPU.
    fn move_all_but(&mut self, stays: usize) {
        let old = self.shared;
        self.newest = ReaderId(self.newest.0 + 1);
        self.shared = self.newest;
        for (place, gpu) in self.gpus.iter_mut().enumerate() {
            if gpu.reader == old && place != stays {
                gpu.reader = self.shared;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readers(plan: &ReaderPlan) -> Vec<u32> {
        plan.gpus.iter().map(|gpu| gpu.reader.0).collect()
    }

    #[test]
    fn a_stuck_gpu_keeps_its_reader_and_the_others_move_once() {
        let mut plan = ReaderPlan::new(3);
        for second in 0..10 {
            plan.update(1, Responsiveness::StuckOn(ReaderId(0)), Duration::from_secs(second));
        }
        assert_eq!(readers(&plan), [1, 0, 1]);
    }

    #[test]
    fn each_slow_gpu_has_one_reader_of_its_own() {
        let mut plan = ReaderPlan::new(3);
        for gpu in [0, 1, 2, 0, 1, 2] {
            plan.update(gpu, Responsiveness::Slow, Duration::ZERO);
        }
        assert_eq!(readers(&plan), [0, 1, 2]);
    }

    #[test]
    fn gpus_share_a_reader_again_after_five_quick_seconds() {
        let mut plan = ReaderPlan::new(2);
        plan.update(0, Responsiveness::Slow, Duration::from_secs(10));
        plan.update(1, Responsiveness::Slow, Duration::from_secs(10));
        plan.update(0, Responsiveness::Quick, Duration::from_secs(14));
        assert_eq!(readers(&plan), [0, 1]);
        plan.update(0, Responsiveness::Quick, Duration::from_secs(15));
        plan.update(1, Responsiveness::Quick, Duration::from_secs(15));
        assert_eq!(readers(&plan), [2, 2]);
    }
}
