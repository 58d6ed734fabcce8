//! Chains of jobs, in which one run follows another, that keep failing or never use their GPUs.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::format::span;
use gpuwarden_model::history::{PastRun, RunQuery};

use super::job::QueuedJob;

/// This many bad runs in a row make a chain defunct.
const JUDGED_RUNS: usize = 3;

const FAILED_STATES: [&str; 2] = ["FAILED", "OUT_OF_MEMORY"];
const UNFINISHED_STATES: [&str; 4] = ["PENDING", "RUNNING", "SUSPENDED", "COMPLETING"];

/// Jobs of one user and one name that wait, with those that ran last.
pub(crate) struct JobChain<'a> {
    pub(crate) pending: Vec<&'a QueuedJob>,
    last_runs: [&'a QueuedJob; JUDGED_RUNS],
    running: Vec<&'a QueuedJob>,
}

pub(crate) fn chains<'a>(queue: &'a [QueuedJob], past: &'a [QueuedJob]) -> Vec<JobChain<'a>> {
    // A job that is in both lists is taken from the queue, which is more recent.
    let mut by_user_and_name = BTreeMap::<_, BTreeMap<&str, &QueuedJob>>::new();
    for job in past.iter().filter(|job| !job.is_pending()).chain(queue) {
        by_user_and_name.entry((&job.user, &job.name)).or_default().insert(&job.id, job);
    }
    by_user_and_name.values().filter_map(JobChain::among).collect()
}

fn has_finished_running(job: &QueuedJob) -> bool {
    let Some((started_at, ended_at)) = job.started_at.zip(job.ended_at) else { return false };
    // A job that was cancelled while it waited has a start all the same.
    let never_started = job.state == "CANCELLED" && started_at >= ended_at;
    !never_started && !UNFINISHED_STATES.contains(&job.state.as_str())
}

/// Whether the job had run for at most `limit` at that time.
fn is_brief(job: &QueuedJob, end: Option<u64>, limit: Duration) -> bool {
    job.started_at.zip(end).is_some_and(|(start, end)| end.saturating_sub(start) <= limit.as_secs())
}

fn failed_quickly(job: &QueuedJob, limit: Duration) -> bool {
    FAILED_STATES.contains(&job.state.as_str()) && is_brief(job, job.ended_at, limit)
}

/// Time in an unknown state is never taken for idle, so over nine tenths of the run must be known.
fn never_used_gpus(job: &QueuedJob, history: &[PastRun]) -> bool {
    let Some(PastRun { amounts, .. }) = history.iter().find(|run| run.id == job.raw_id) else {
        return false;
    };
    amounts.active_seconds == 0.0 && amounts.inactive_seconds > 9.0 * amounts.unknown_seconds
}

impl<'a> JobChain<'a> {
    /// The chain among the jobs of one user and one name, if they form one.
    fn among(jobs_by_id: &BTreeMap<&str, &'a QueuedJob>) -> Option<Self> {
        let jobs = || jobs_by_id.values().copied();
        let mut runs: Vec<_> = jobs().filter(|job| has_finished_running(job)).collect();
        runs.sort_by_key(|job| (job.ended_at, job.raw_id.len(), &job.raw_id));
        let last_runs = *runs.last_chunk()?;
        let last_end = runs.last()?.ended_at?;

        // What was submitted after the last run may be its owner's repair.
        let pending =
            jobs().filter(|job| job.is_candidate() && job.submitted_at <= last_end).collect();
        let running = jobs().filter(|job| job.state == "RUNNING").collect();
        let chain = Self { pending, last_runs, running };
        chain.is_linked().then_some(chain)
    }

    /// Whether the pending jobs follow from the runs, through dependencies or one after another.
    fn is_linked(&self) -> bool {
        // Several jobs that wait for nothing are a sweep, of which each may well work.
        let independent = self.pending.iter().filter(|job| job.dependency.is_empty()).count();
        if independent > 1 {
            return false;
        }
        let has_dependencies = independent < self.pending.len();
        if has_dependencies {
            return true;
        }

        let [first_run, .., last_run] = self.last_runs;
        let is_serial =
            self.last_runs.windows(2).all(|pair| pair[0].ended_at <= pair[1].started_at);
        let continues_the_runs = |job: &&QueuedJob| {
            let was_submitted_by_last_run = Some(job.submitted_at) >= last_run.started_at;
            let was_submitted_with_the_runs = Some(job.submitted_at) <= first_run.ended_at;
            !job.is_array_task() && (was_submitted_by_last_run || was_submitted_with_the_runs)
        };
        is_serial && self.pending.iter().any(continues_the_runs)
    }

    pub(crate) fn run_query(&self) -> RunQuery {
        let job = self.last_runs[0];
        RunQuery::Named { user: job.user.clone(), name: job.name.clone() }
    }

    /// `history` is what the agents know of its runs, and `now` is a Unix time.
    pub(crate) fn why_defunct(
        &self,
        quickly: Duration,
        now: u64,
        history: &[PastRun],
    ) -> Option<String> {
        let is_repaired = self
            .running
            .iter()
            .any(|job| !is_brief(job, Some(now), quickly) && !never_used_gpus(job, history));
        if is_repaired {
            return None;
        }

        let runs = self.last_runs;
        let symptom = if runs.iter().all(|job| failed_quickly(job, quickly)) {
            format!("failed within {}", span(quickly.as_secs_f64()))
        } else if runs.iter().all(|job| never_used_gpus(job, history)) {
            "never used a GPU".into()
        } else if runs
            .iter()
            .all(|job| failed_quickly(job, quickly) || never_used_gpus(job, history))
        {
            "failed quickly or never used a GPU".into()
        } else {
            return None;
        };
        let ids = runs.map(|job| job.id.as_str()).join(", ");
        Some(format!("its last runs ({ids}) {symptom}"))
    }
}
