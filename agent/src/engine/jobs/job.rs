//! One job: who it is, and its idle clock, which is the least of those of its holds.

use std::sync::Arc;
use std::time::Duration;

use super::ledger::Bill;
use crate::config::Sampling;
use crate::engine::Idleness;
use crate::engine::activity::Activity;
use crate::engine::gpu::Gpu;
use crate::engine::gpus::Gpus;
use crate::engine::idle::{IdleFlag, MAX_UNKNOWN};
use crate::owners::Allocation;

pub(super) struct Job {
    pub(super) bill: Bill,
    /// The last that the scheduler told of it, which a process may outlive.
    pub(super) allocation: Option<Arc<Allocation>>,
    /// When it last had an allocation or a listed process.
    pub(super) seen_at: Duration,
    pub(super) idle_flag: IdleFlag,
    pub(super) stretch: Duration,
    first_seen: Duration,
    judged_at: Duration,
    known_at: Duration,
}

impl Job {
    pub(super) fn new(bill: Bill, now: Duration) -> Self {
        let (allocation, idle_flag, stretch) = Default::default();
        Self {
            bill,
            allocation,
            seen_at: now,
            idle_flag,
            stretch,
            first_seen: now,
            judged_at: now,
            known_at: now,
        }
    }

    /// `holds` has the activity and the stretch of each. `unseen` is whether it may work elsewhere.
    pub(super) fn judge(
        &mut self,
        now: Duration,
        holds: &[(Activity, Duration)],
        unseen: bool,
        after: Duration,
    ) -> Option<Idleness> {
        let any = |activity| holds.iter().any(|&(own, _)| own == activity);
        let known = any(Activity::Active) || !(unseen || any(Activity::Unknown));
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.judged_at, now));
        if now > self.known_at + MAX_UNKNOWN {
            self.stretch = Duration::ZERO;
        }
        if known {
            (self.known_at, self.stretch) = (now, self.stretch + elapsed);
        }
        // So the clock does not jump when the job lets go of the one GPU that it worked on.
        self.stretch = holds.iter().map(|&(_, stretch)| stretch).fold(self.stretch, Duration::min);
        known.then_some(Idleness { idle: self.stretch >= after, inactive_for: self.stretch })
    }

    /// Whether the GPU at `index` may be busy with this job, although no list of processes says so.
    pub(super) fn could_work_unseen(
        &self,
        index: u32,
        now: Duration,
        gpus: &Gpus,
        sampling: &Sampling,
    ) -> bool {
        let is_seen = |gpu: &Gpu| {
            let listed_since = gpu.processes.as_ref().is_some_and(|&(at, _)| at >= self.first_seen);
            // No job can move onto a GPU that has hung.
            let hung = listed_since && !gpu.is_up(now, sampling);
            hung || gpu.fresh_processes(now, sampling).is_some()
                || gpu.activity(now, sampling) == Activity::Inactive
        };
        !gpus.boards().filter(|board| board.info.index == index).any(|board| {
            let hung_and_divided = !board.is_up(now, sampling) && !board.instances.is_empty();
            let by_instances =
                gpus.knows_instances(board, now, sampling).unwrap_or(hung_and_divided);
            is_seen(board) || (by_instances && gpus.instances(board).all(is_seen))
        })
    }
}
