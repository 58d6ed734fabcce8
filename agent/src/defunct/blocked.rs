//! Pending jobs that a limit or a failed dependency keeps from starting.

use std::collections::BTreeMap;

use regex_lite::Regex;

use super::job::QueuedJob;

/// Slurm judges these by the nodes that it last tried, so other nodes may do. `PartitionNodeLimit` is
/// not among them, since it is also the reason while nodes are down.
const SIZE_LIMITS: &str = r"^((QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMinGRES)$";

pub(crate) struct BlockedJob<'a> {
    pub(crate) job: &'a QueuedJob,
    pub(crate) reason: String,
}

/// Why each job can never start, by its id.
type ReasonsById<'a> = BTreeMap<&'a str, String>;

pub(crate) fn never_starting(queue: &[QueuedJob]) -> Vec<BlockedJob<'_>> {
    // Each pass can find more jobs that depend on those found before.
    let mut reasons = ReasonsById::new();
    loop {
        let count_before = reasons.len();
        for job in queue.iter().filter(|job| job.is_pending()) {
            if !reasons.contains_key(job.id.as_str())
                && let Some(reason) = why_never_starting(job, &reasons)
            {
                reasons.insert(&job.id, reason);
            }
        }
        if reasons.len() == count_before {
            break;
        }
    }

    let mut blocked = Vec::new();
    for job in queue.iter().filter(|job| job.is_candidate()) {
        let Some(reason) = reasons.remove(job.id.as_str()) else { continue };
        blocked.push(BlockedJob { job, reason });
    }
    blocked
}

/// The jobs that only a person can judge.
pub(crate) fn doubtful(queue: &[QueuedJob]) -> Vec<BlockedJob<'_>> {
    let size_limits = Regex::new(SIZE_LIMITS).expect("a valid pattern");
    let mut blocked = Vec::new();
    for job in queue {
        if job.is_candidate() && !job.has_choices && size_limits.is_match(&job.reason) {
            let reason =
                format!("it breaks a limit on the nodes that Slurm last tried: {}", job.reason);
            blocked.push(BlockedJob { job, reason });
        }
    }
    blocked
}

fn why_never_starting(job: &QueuedJob, blocked: &ReasonsById) -> Option<String> {
    if job.reason == "DependencyNeverSatisfied" {
        return Some(format!("its dependency has failed: {}", job.dependency));
    }
    if job.breaks_time_limit() && !job.has_choices {
        return Some(format!("it breaks a limit: {}", job.reason));
    }
    let id = blocked_dependency(job, blocked)?;
    Some(format!("it needs {id}, which can never start"))
}

/// Reads a dependency such as `afterok:7_*(unfulfilled),singleton`. A job needs all the terms that `,`
/// separates, or any one of those that `?` separates.
fn blocked_dependency<'a>(job: &'a QueuedJob, blocked: &ReasonsById) -> Option<&'a str> {
    if !job.dependency.contains('?') {
        return job.dependency.split(',').find_map(|term| blocked_term(term, job, blocked));
    }
    let alternatives = job.dependency.split('?').map(|term| blocked_term(term, job, blocked));
    let ids_if_all_blocked: Vec<_> = alternatives.collect::<Option<_>>()?;
    ids_if_all_blocked.last().copied()
}

/// The id in one term of a dependency, if that term can never be met.
fn blocked_term<'a>(term: &'a str, job: &QueuedJob, blocked: &ReasonsById) -> Option<&'a str> {
    let (kind, id) = term.split('(').next()?.split_once(':')?;
    let is_blocked = match (kind, id.strip_suffix("_*")) {
        ("afterok" | "aftercorr", None) => blocked.contains_key(id),
        // It needs the task that has the same number.
        ("aftercorr", Some(array)) => {
            let (_, task) = job.id.split_once('_')?;
            blocked.contains_key(format!("{array}_{task}").as_str())
        }
        // It needs every task.
        ("afterok", Some(array)) => {
            let prefix = format!("{array}_");
            let (next_id, _) = blocked.range(prefix.as_str()..).next()?;
            next_id.starts_with(&prefix)
        }
        // The other kinds are met once the job is cancelled.
        _ => false,
    };
    is_blocked.then_some(id)
}
