//! Finds Slurm's pending GPU jobs that can never start, and chains that only waste their turns.

mod queue;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuwarden_model::format::span;
use gpuwarden_model::history::PastRun;
use regex_lite::Regex;

pub(crate) use self::queue::{Job, cancel, past, queue};

const RUNS: usize = 3;
const FAILURES: [&str; 2] = ["FAILED", "OUT_OF_MEMORY"];

/// A job breaks these whichever nodes it gets.
const TIME_LIMITS: [&str; 3] =
    ["PartitionTimeLimit", "QOSMaxWallDurationPerJobLimit", "AssocMaxWallDurationPerJobLimit"];

/// Slurm judges these by the nodes that it last tried, so others may do. `PartitionNodeLimit` is not
/// one, since it is also the reason while nodes are down.
const SIZE_LIMITS: &str = r"^((QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMinGRES)$";

/// These are never met by a job that never starts.
const NEED_SUCCESS: [&str; 2] = ["afterok", "aftercorr"];

fn is_pending(job: &Job) -> bool {
    job.state == "PENDING"
}

/// Cancelling one part of a heterogeneous job can cancel all.
fn is_ours(job: &Job) -> bool {
    is_pending(job) && job.has_gpus && !job.id.contains('+')
}

/// The doomed job that it needs, as in `afterok:7_*(unfulfilled),singleton`. With `?`, any one will do.
fn needs<'a>(job: &'a Job, doomed: &BTreeMap<&str, String>) -> Option<&'a str> {
    let hopeless = |term: &'a str| {
        let (kind, id) = term.split('(').next()?.split_once(':')?;
        let array = id.strip_suffix("_*");
        let task =
            array.zip(job.id.split_once('_')).map(|(array, (_, task))| format!("{array}_{task}"));
        let is_doomed = match (kind, array) {
            ("aftercorr", Some(_)) => doomed.contains_key(&*task?),
            (_, Some(array)) => doomed
                .range(&*format!("{array}_")..)
                .next()
                .is_some_and(|own| own.0.starts_with(&format!("{array}_"))),
            _ => doomed.contains_key(id),
        };
        (is_doomed && NEED_SUCCESS.contains(&kind)).then_some(id)
    };
    match job.dependency.contains('?') {
        true => job.dependency.split('?').map(hopeless).collect::<Option<Vec<_>>>()?.pop(),
        false => job.dependency.split(',').find_map(hopeless),
    }
}

/// Each with the reason.
pub(crate) fn never_starting(queue: &[Job]) -> Vec<(&Job, String)> {
    let mut doomed = BTreeMap::new();
    loop {
        let known = doomed.len();
        for job in queue.iter().filter(|job| is_pending(job)) {
            let why = match &*job.reason {
                _ if doomed.contains_key(&*job.id) => None,
                "DependencyNeverSatisfied" => {
                    Some(format!("its dependency has failed: {}", job.dependency))
                }
                reason if TIME_LIMITS.contains(&reason) && !job.has_choices => {
                    Some(format!("it breaks a limit: {reason}"))
                }
                _ => needs(job, &doomed).map(|id| format!("it needs {id}, which can never start")),
            };
            doomed.extend(why.map(|why| (&*job.id, why)));
        }
        if doomed.len() == known {
            return queue
                .iter()
                .filter(|job| is_ours(job))
                .filter_map(|job| Some((job, doomed.remove(&*job.id)?)))
                .collect();
        }
    }
}

/// Those that only a person can judge, each with the reason.
pub(crate) fn doubtful(queue: &[Job]) -> Vec<(&Job, String)> {
    let limits = Regex::new(SIZE_LIMITS).expect("a valid pattern");
    let jobs =
        queue.iter().filter(|job| is_ours(job) && !job.has_choices && limits.is_match(&job.reason));
    jobs.map(|job| {
        (job, format!("it breaks a limit on the nodes that Slurm last tried: {}", job.reason))
    })
    .collect()
}

/// Jobs of one user and one name that wait, with those that ran last.
pub(crate) struct Chain<'a> {
    pub(crate) pending: Vec<&'a Job>,
    runs: Vec<&'a Job>,
    running: Vec<&'a Job>,
}

/// The users whose past may tell of a chain.
pub(crate) fn users(queue: &[Job]) -> BTreeSet<&str> {
    queue.iter().filter(|job| is_ours(job)).map(|job| &*job.user).collect()
}

pub(crate) fn chains<'a>(queue: &'a [Job], past: &'a [Job]) -> Vec<Chain<'a>> {
    let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
    for job in past.iter().filter(|job| !is_pending(job)).chain(queue) {
        groups.entry((&job.user, &job.name)).or_default().insert(&job.id, job);
    }
    let chain = |jobs: BTreeMap<_, &'a Job>| {
        let those = |keep: &dyn Fn(&Job) -> bool| {
            Vec::from_iter(jobs.values().copied().filter(|job| keep(job)))
        };
        let running = those(&|job| job.state == "RUNNING");
        // What was cancelled while it waited has a start all the same.
        let has_run = |job: &Job| {
            job.started_at.is_some()
                && job.ended_at.is_some()
                && (job.state != "CANCELLED" || job.started_at < job.ended_at)
        };
        let mut runs = those(&|job| {
            !["PENDING", "RUNNING", "SUSPENDED", "COMPLETING"].contains(&&*job.state)
                && has_run(job)
        });
        runs.sort_by_key(|job| (job.ended_at, job.raw_id.len(), &job.raw_id));
        let runs = runs.split_off(runs.len().checked_sub(RUNS)?);
        let (first, last) = (runs[0], runs[RUNS - 1]);
        // What was submitted after the last run may be its owner's repair.
        let pending = those(&|job| is_ours(job) && Some(job.submitted_at) <= last.ended_at);
        let is_linked = pending.iter().any(|job| !job.dependency.is_empty());
        let is_own_child =
            |job: &&Job| Some(job.submitted_at) >= last.started_at && !job.id.contains('_');
        let is_last_link =
            |job: &&Job| Some(job.submitted_at) <= first.ended_at && !job.id.contains('_');
        let is_serial = runs.windows(2).all(|pair| pair[0].ended_at <= pair[1].started_at);
        let is_chain = // Several that wait for nothing are a sweep, of which each may well work.
        pending.iter().filter(|job| job.dependency.is_empty()).count() <= 1
            && (is_linked || (is_serial && pending.iter().any(|job| is_own_child(job) || is_last_link(job))));
        is_chain.then_some(Chain { pending, runs, running })
    };
    groups.into_values().filter_map(chain).collect()
}

impl Chain<'_> {
    /// Why it is defunct, if it is. `seen` is what the agents know of its runs.
    pub(crate) fn fault(&self, quickly: Duration, now: u64, seen: &[PastRun]) -> Option<String> {
        let is_brief = |start: Option<u64>, end: Option<u64>| {
            start
                .zip(end)
                .is_some_and(|(start, end)| end.saturating_sub(start) <= quickly.as_secs())
        };
        let has_failed =
            |job: &Job| FAILURES.contains(&&*job.state) && is_brief(job.started_at, job.ended_at);
        // Unknown is never idle.
        let left_gpus = |job: &Job| {
            let amounts = seen.iter().find(|run| run.id == job.raw_id).map(|run| run.amounts);
            amounts.is_some_and(|own| {
                own.active_seconds == 0.0 && own.inactive_seconds > 9.0 * own.unknown_seconds
            })
        };
        let is_mended =
            self.running.iter().any(|job| !is_brief(job.started_at, Some(now)) && !left_gpus(job));
        let what = match (
            self.runs.iter().all(|job| has_failed(job)),
            self.runs.iter().all(|job| left_gpus(job)),
        ) {
            (true, _) => format!("failed within {}", span(quickly.as_secs_f64())),
            (_, true) => "never used a GPU".into(),
            _ => "failed quickly or never used a GPU".into(),
        };
        let ids = Vec::from_iter(self.runs.iter().map(|job| &*job.id)).join(", ");
        (!is_mended && self.runs.iter().all(|job| has_failed(job) || left_gpus(job)))
            .then(|| format!("its last runs ({ids}) {what}"))
    }
}

#[cfg(test)]
mod tests;
