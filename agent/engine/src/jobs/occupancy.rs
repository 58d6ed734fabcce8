//! The jobs on one GPU or MIG instance, and how long each has done nothing there.
//!
//! A job that is alone has the activity of the GPU. Jobs that share one are told apart by their
//! processes' utilization, which arrives a second or two later. Activity that no process explains
//! may be any job's, and restarts every job's idle clock.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::job::{JobId, OwnedProcess};

use super::claims::Claims;
use crate::activity::Activity;
use crate::idle::{ActivityTotals, IdleClock};
use crate::ledger::IdleCredit;

/// How far apart a GPU's activity and the list of processes that explains it may be.
const MAX_LIST_DELAY: Duration = Duration::from_millis(2500);

/// All the slices of a GPU can add up to a little less than 1.
const NEARLY_WHOLE: f64 = 1.0 - 1e-9;

/// Why a process should not be where it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MisuseKind {
    /// Its job has ended.
    Leaked,
    /// Its job was not given this GPU.
    Unallocated,
}

#[derive(Clone, Copy)]
pub(super) struct Misuse {
    pub(super) kind: MisuseKind,
    pub(super) since: Duration,
}

/// One job on one GPU or MIG instance.
#[derive(Default)]
pub(super) struct JobOnGpu {
    /// Whether the scheduler gave it this GPU.
    pub(super) allocated: bool,
    /// How much of the GPU the scheduler gave it, from 0 to 1.
    pub(super) share: f64,
    /// Whether it cannot work here, because it is suspended or the GPU is unusable. It is then neither
    /// billed nor idle.
    pub(super) is_held_up: bool,
    pub(super) pids: Vec<u32>,
    pub(super) memory_bytes: Option<u64>,
    pub(super) utilization: Option<f64>,
    pub(super) inactive_for: Duration,
    /// Its utilization when any job on the GPU was last seen to work.
    pub(super) load: f64,
    /// What it was doing at that time.
    activity: Activity,
    pub(super) idle_credit: IdleCredit,
    pub(super) misuse: Option<Misuse>,
}

impl JobOnGpu {
    /// Whether the scheduler gave it only a part of the GPU, so that others are meant to be there.
    pub(super) fn holds_a_part(&self) -> bool {
        self.allocated && self.share < 1.0
    }

    fn is_working(&self, threshold: f64) -> bool {
        self.utilization >= Some(threshold)
    }

    /// The GPU's last activity may have been this job's, so it is no more idle than the GPU.
    fn assume_it_may_have_worked(&mut self, clock: &IdleClock) {
        self.activity = Activity::Unknown;
        self.load = 0.0;
        self.inactive_for = self.inactive_for.min(clock.inactive_for);
    }
}

#[derive(Default)]
pub(super) struct GpuOccupancy {
    pub(super) jobs: BTreeMap<JobId, JobOnGpu>,
    /// Whether the GPU is known to be neither held nor in use.
    pub(super) is_free: bool,
    pub(super) shared_by_teams_since: Option<Duration>,
    pub(super) misuse_checked_at: Duration,
    /// The time of the list of processes, or `None` while that is stale.
    pub(super) listed_at: Option<Duration>,
    /// The totals of the GPU's idle clock at the last step.
    last_totals: Option<ActivityTotals>,
    /// Whether the last list had the utilization of every process.
    knows_utilization: bool,
    /// The time of the last list in which a job worked.
    worked_at: Option<Duration>,
    /// Since when the GPU has shown activity that no list explains.
    unexplained_since: Option<Duration>,
}

fn total_utilization(processes: &[&OwnedProcess]) -> Option<f64> {
    // `sum` would make -0.0 of an empty list, and that would be exported with its sign.
    processes.iter().try_fold(0.0, |total, process| Some(total + process.utilization?))
}

fn total_memory(processes: &[&OwnedProcess]) -> Option<u64> {
    processes.iter().try_fold(0_u64, |total, process| total.checked_add(process.memory_bytes?))
}

impl GpuOccupancy {
    pub(super) fn has(&self, job: &JobId) -> bool {
        self.jobs.contains_key(job)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.jobs.len() > 1
    }

    /// Whether the GPU's readings may be of others' work, or of more than the job was given.
    pub(super) fn is_shared_for(&self, job: &JobOnGpu) -> bool {
        self.is_shared() || job.holds_a_part()
    }

    /// Moves the jobs' idle clocks on by what the GPU has done since the last call.
    pub(super) fn advance_clocks(&mut self, now: Duration, clock: &IdleClock) {
        let totals = clock.totals;
        let before = self.last_totals.unwrap_or(totals);
        self.last_totals = Some(totals);
        let observed = totals.observed().saturating_sub(before.observed());
        let was_active = totals.active_at != before.active_at;
        let had_long_gap = totals.long_gaps != before.long_gaps;

        let is_explained = self.worked_at.is_some_and(|at| now <= at + MAX_LIST_DELAY);
        let can_tell_jobs_apart = self.is_shared() && self.knows_utilization;
        if was_active && can_tell_jobs_apart && !is_explained {
            self.unexplained_since.get_or_insert(now);
        }
        let stays_unexplained =
            self.unexplained_since.is_some_and(|since| now > since + MAX_LIST_DELAY);
        if stays_unexplained {
            self.unexplained_since = None;
        }

        for job in self.jobs.values_mut() {
            job.inactive_for += observed;
            let may_be_this_job =
                !can_tell_jobs_apart || (is_explained && job.activity == Activity::Active);
            if job.is_held_up {
                job.inactive_for = Duration::ZERO;
            } else if stays_unexplained || had_long_gap {
                job.assume_it_may_have_worked(clock);
            } else if was_active && may_be_this_job {
                job.inactive_for = job.inactive_for.min(clock.inactive_for);
            }
        }
    }

    /// `listed_at` is the time of the list of processes behind `claims`, if there is a fresh one.
    /// `memory_bytes` is the size of the GPU's memory.
    pub(super) fn update_jobs(
        &mut self,
        claims: &Claims,
        memory_bytes: Option<f64>,
        listed_at: Option<Duration>,
        clock: &IdleClock,
        threshold: f64,
    ) {
        let was_shared = self.is_shared();
        let is_new_list = self.listed_at != listed_at;
        self.listed_at = listed_at;
        self.apply_claims(claims, memory_bytes);

        let unattributed = total_utilization(&claims.unattributed);
        self.knows_utilization = listed_at.is_some()
            && unattributed.is_some()
            && self.jobs.values().all(|job| job.utilization.is_some());
        let work_may_be_anyones = !self.knows_utilization || unattributed >= Some(threshold);

        if (was_shared || self.is_shared()) && work_may_be_anyones {
            for job in self.jobs.values_mut() {
                job.assume_it_may_have_worked(clock);
            }
        } else if is_new_list && self.jobs.values().any(|job| job.is_working(threshold)) {
            self.worked_at = listed_at;
            self.unexplained_since = None;
            self.attribute_work(clock, threshold);
        }
    }

    fn apply_claims(&mut self, claims: &Claims, memory_bytes: Option<f64>) {
        let has_list = self.listed_at.is_some();
        // A job that is known only by its processes stays for as long as they cannot be listed.
        let may_have_process = |job: &JobOnGpu| !has_list && !job.pids.is_empty() && !job.allocated;
        self.jobs.retain(|id, job| claims.jobs.contains_key(id) || may_have_process(job));
        for job in self.jobs.values_mut() {
            job.memory_bytes = None;
            job.utilization = None;
            job.is_held_up = false;
        }

        for (id, claim) in &claims.jobs {
            let job = self.jobs.entry(id.clone()).or_default();
            job.allocated = !claim.shares.is_empty();
            job.is_held_up = claim.is_suspended;
            let fractions = claim.shares.iter().map(|share| share.fraction(memory_bytes));
            // While the size of the memory cannot be read, the last share stands.
            if let Some(share) = fractions.sum::<Option<f64>>() {
                job.share = if share > NEARLY_WHOLE { 1.0 } else { share };
            }
            if has_list {
                job.pids.clear();
                job.pids.extend(claim.processes.iter().map(|process| process.pid));
                job.memory_bytes = total_memory(&claim.processes);
                job.utilization = total_utilization(&claim.processes);
            }
        }
    }

    /// Decides from the latest list of processes which jobs the GPU's activity belongs to.
    fn attribute_work(&mut self, clock: &IdleClock, threshold: f64) {
        // A job's work can leave its cgroup, as a container started through dockerd does.
        let has_unallocated_work =
            self.jobs.values().any(|job| !job.allocated && job.is_working(threshold));
        for job in self.jobs.values_mut() {
            if job.is_working(threshold) {
                job.activity = Activity::Active;
                job.inactive_for = job.inactive_for.min(clock.inactive_for);
            } else if has_unallocated_work && job.allocated {
                job.assume_it_may_have_worked(clock);
            } else {
                job.activity = Activity::Inactive;
            }
            job.load = job.utilization.unwrap_or_default();
        }
    }

    /// What the job counts as doing while the GPU is active.
    pub(super) fn activity_on_active_gpu(&self, job: &JobOnGpu) -> Activity {
        if self.is_shared() { job.activity } else { Activity::Active }
    }

    pub(super) fn activity(&self, job: &JobOnGpu, of_gpu: Activity) -> Activity {
        let is_waiting = job.is_held_up && of_gpu != Activity::Active;
        if is_waiting || (!job.allocated && self.listed_at.is_none()) {
            return Activity::Unknown;
        }
        match of_gpu {
            Activity::Active if self.is_shared() && self.unexplained_since.is_some() => {
                Activity::Unknown
            }
            Activity::Active => self.activity_on_active_gpu(job),
            Activity::Inactive | Activity::Unknown => of_gpu,
        }
    }

    /// The job's utilization. Those of the jobs that share a GPU add up to no more than one.
    pub(super) fn utilization(&self, job: &JobOnGpu, of_gpu: Option<f64>) -> Option<f64> {
        if !self.is_shared() {
            return of_gpu;
        }
        if self.knows_utilization
            && let Some(utilization) = job.utilization
        {
            let total: f64 = self.jobs.values().filter_map(|job| job.utilization).sum();
            return Some(utilization / total.max(1.0));
        }
        of_gpu.filter(|&utilization| utilization == 0.0)
    }
}
