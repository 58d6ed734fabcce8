//! Which jobs hold which GPUs, and each job's idle clock.
//!
//! A job holds the GPUs and MIG instances on which it has a process. Its clock is the least of theirs, counted from
//! when it came, so any activity on any of them restarts it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::activity::Activity;
use super::gpu::Gpu;
use super::gpus::Gpus;
use super::idle::{IdleFlag, MAX_UNKNOWN};
use super::{Event, Idleness, JobGpu, JobSnapshot, Subject};
use crate::config::Config;
use crate::owners::{JobId, OwnedProcess};

#[derive(Default)]
pub(super) struct Jobs(BTreeMap<JobId, Job>);

#[derive(Default)]
struct Job {
    /// By key: the GPU's total of inactive time when the job's clock started on it.
    marks: BTreeMap<String, Duration>,
    first_seen: Duration,
    last_seen: Duration,
    idle_flag: IdleFlag,
}

impl Jobs {
    /// Takes in a new list of the processes on one GPU.
    pub(super) fn observe(
        &mut self,
        key: &str,
        at: Duration,
        processes: &[OwnedProcess],
        gpus: &Gpus,
    ) {
        for process in processes {
            let job = self
                .0
                .entry(process.owner.job.clone())
                .or_insert_with(|| Job { first_seen: at, ..Job::default() });
            job.last_seen = job.last_seen.max(at);
            if !job.marks.contains_key(key) {
                job.marks.insert(key.into(), gpus.all[key].idle_clock.total);
            }
        }
        self.0.retain(|id, job| {
            if job.marks.contains_key(key)
                && !processes.iter().any(|process| process.owner.job == *id)
            {
                job.release(key, gpus);
            }
            !job.marks.is_empty()
        });
    }

    /// `working` holds the index of every GPU that could be running anything, answering or not.
    pub(super) fn step(
        &mut self,
        now: Duration,
        gpus: &Gpus,
        working: &[u32],
        config: &Config,
        events: &mut Vec<Event>,
    ) -> Vec<JobSnapshot> {
        // No list will ever end a job whose GPUs have all gone dark.
        self.0.retain(|_, job| now.saturating_sub(job.last_seen) <= MAX_UNKNOWN);
        let describe = |(id, job): (&JobId, &mut Job)| {
            let unseen =
                working.iter().any(|&index| job.could_work_unseen(index, now, gpus, config));
            let snapshot = job.snapshot(id, now, gpus, unseen, config)?;
            let inactive_for = job.inactive_for(gpus);
            if snapshot.idleness.is_some() || inactive_for < config.idle.after {
                let change = job.idle_flag.update(inactive_for, config.idle.after);
                events.extend(change.map(|change| change.about(Subject::Job(id.clone()), now)));
            }
            Some(snapshot)
        };
        self.0.iter_mut().filter_map(describe).collect()
    }
}

impl Job {
    fn inactive_for(&self, gpus: &Gpus) -> Duration {
        let on_gpu = |(key, &mark): (&String, &Duration)| {
            let clock = &gpus.all[key].idle_clock;
            clock.stretch.min(clock.total - mark)
        };
        self.marks.iter().map(on_gpu).min().unwrap_or_default()
    }

    /// The clock must not jump forward when the job lets go of the one GPU that it worked on.
    fn release(&mut self, key: &str, gpus: &Gpus) {
        let inactive_for = self.inactive_for(gpus);
        self.marks.remove(key);
        for (key, mark) in &mut self.marks {
            *mark = gpus.all[key].idle_clock.total - inactive_for;
        }
    }

    /// Whether the GPU at `index` may be busy with this job, although no list of processes says so.
    fn could_work_unseen(&self, index: u32, now: Duration, gpus: &Gpus, config: &Config) -> bool {
        let sampling = &config.sampling;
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

    fn snapshot(
        &self,
        id: &JobId,
        now: Duration,
        gpus: &Gpus,
        unseen: bool,
        config: &Config,
    ) -> Option<JobSnapshot> {
        let (mut held, mut active, mut unknown) = (Vec::new(), false, unseen);
        for gpu in self.marks.keys().map(|key| &gpus.all[key]) {
            let Some(processes) = gpu.fresh_processes(now, &config.sampling) else {
                unknown = true;
                continue;
            };
            let own = || processes.iter().filter(|process| process.owner.job == *id);
            match gpu.activity(now, &config.sampling) {
                Activity::Inactive => {}
                Activity::Active if own().count() == processes.len() => active = true,
                // On a shared GPU, the work may be another job's.
                Activity::Active | Activity::Unknown => unknown = true,
            }
            held.push(JobGpu {
                info: gpu.info.clone(),
                mig_instance: gpu.mig.as_ref().map(|mig| mig.id),
                user: own().find_map(|process| process.owner.user.clone()),
                memory_bytes: own()
                    .try_fold(0_u64, |sum, process| sum.checked_add(process.memory_bytes?)),
            });
        }
        held.sort_by_key(|gpu| (gpu.info.index, gpu.mig_instance));
        let inactive_for = self.inactive_for(gpus);
        let idleness = Idleness { idle: inactive_for >= config.idle.after, inactive_for };
        let idleness = (active || !unknown).then_some(idleness);
        (!held.is_empty()).then(|| JobSnapshot { id: id.clone(), gpus: held, idleness })
    }
}
