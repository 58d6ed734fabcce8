//! Which jobs hold which GPUs, and each job's idle clock.
//!
//! A job holds the GPUs on which it has a process. Its clock is the least of theirs, counted from
//! when it came, so any activity on any of them restarts it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::gpu::Gpu;
use super::idle::{Activity, IdleFlag, MAX_UNKNOWN};
use super::{Event, Idleness, JobGpu, JobSnapshot, Subject};
use crate::config::Config;
use crate::owners::{JobId, OwnedProcess};

type Gpus = BTreeMap<String, Gpu>;

#[derive(Default)]
pub(super) struct Jobs(BTreeMap<JobId, Job>);

#[derive(Default)]
struct Job {
    /// By UUID: the GPU's total of inactive time when the job's clock started on it.
    marks: BTreeMap<String, Duration>,
    last_seen: Duration,
    idle_flag: IdleFlag,
}

impl Jobs {
    /// Takes in a new list of the processes on one GPU.
    pub(super) fn observe(
        &mut self,
        uuid: &str,
        at: Duration,
        processes: &[OwnedProcess],
        gpus: &Gpus,
    ) {
        for process in processes {
            let job = self.0.entry(process.owner.job.clone()).or_default();
            job.last_seen = job.last_seen.max(at);
            if !job.marks.contains_key(uuid) {
                job.marks.insert(uuid.into(), gpus[uuid].idle_clock.total);
            }
        }
        self.0.retain(|id, job| {
            if job.marks.contains_key(uuid)
                && !processes.iter().any(|process| process.owner.job == *id)
            {
                job.release(uuid, gpus);
            }
            !job.marks.is_empty()
        });
    }

    pub(super) fn step(
        &mut self,
        now: Duration,
        gpus: &Gpus,
        config: &Config,
        events: &mut Vec<Event>,
    ) -> Vec<JobSnapshot> {
        // No list will ever end a job whose GPUs have all gone dark.
        self.0.retain(|_, job| now.saturating_sub(job.last_seen) <= MAX_UNKNOWN);
        let describe = |(id, job): (&JobId, &mut Job)| {
            let change = job.idle_flag.update(job.inactive_for(gpus), config.idle.after);
            events.extend(change.map(|change| change.about(Subject::Job(id.clone()), now)));
            job.snapshot(id, now, gpus, config)
        };
        self.0.iter_mut().filter_map(describe).collect()
    }
}

impl Job {
    fn inactive_for(&self, gpus: &Gpus) -> Duration {
        let on_gpu = |(uuid, &mark): (&String, &Duration)| {
            let clock = &gpus[uuid].idle_clock;
            clock.stretch.min(clock.total - mark)
        };
        self.marks.iter().map(on_gpu).min().unwrap_or_default()
    }

    /// The clock must not jump forward when the job lets go of the one GPU that it worked on.
    fn release(&mut self, uuid: &str, gpus: &Gpus) {
        let inactive_for = self.inactive_for(gpus);
        self.marks.remove(uuid);
        for (uuid, mark) in &mut self.marks {
            *mark = gpus[uuid].idle_clock.total - inactive_for;
        }
    }

    fn snapshot(
        &self,
        id: &JobId,
        now: Duration,
        gpus: &Gpus,
        config: &Config,
    ) -> Option<JobSnapshot> {
        let (mut held, mut active, mut unknown) = (Vec::new(), false, false);
        for gpu in self.marks.keys().map(|uuid| &gpus[uuid]) {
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
                user: own().find_map(|process| process.owner.user.clone()),
                memory_bytes: own()
                    .try_fold(0_u64, |sum, process| sum.checked_add(process.memory_bytes?)),
            });
        }
        held.sort_by_key(|gpu| gpu.info.index);
        let inactive_for = self.inactive_for(gpus);
        let idleness = Idleness { idle: inactive_for >= config.idle.after, inactive_for };
        let idleness = (active || !unknown).then_some(idleness);
        (!held.is_empty()).then(|| JobSnapshot { id: id.clone(), gpus: held, idleness })
    }
}
