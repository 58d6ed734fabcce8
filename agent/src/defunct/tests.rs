//! Which jobs of a queue are found to be defunct.

use std::time::Duration;

use gpuwarden_model::history::PastRun;
use gpuwarden_model::ledger::Amounts;

use super::blocked::{BlockedJob, doubtful, never_starting};
use super::chains::chains;
use super::job::QueuedJob;

fn pending(id: &str, reason: &str, dependency: &str) -> QueuedJob {
    QueuedJob {
        id: id.into(),
        raw_id: id.into(),
        state: "PENDING".into(),
        reason: reason.into(),
        dependency: dependency.into(),
        has_gpus: true,
        ..QueuedJob::default()
    }
}

fn mixed_queue() -> Vec<QueuedJob> {
    vec![
        pending("1", "Dependency", "afterok:2(unfulfilled),singleton(unfulfilled)"),
        pending("2", "Dependency", "afterok:3(unfulfilled)"),
        QueuedJob {
            has_gpus: false,
            ..pending("3", "DependencyNeverSatisfied", "afterok:0(failed)")
        },
        pending("4", "Dependency", "afterany:3(unfulfilled)"),
        pending("5", "Dependency", "afterok:3(unfulfilled)?afterok:4(unfulfilled)"),
        pending("6_1", "QOSMaxWallDurationPerJobLimit", ""),
        pending("6_2", "QOSMaxGRESPerUser", ""),
        pending("7_1", "Dependency", "aftercorr:6_*(unfulfilled)"),
        pending("7_2", "Dependency", "aftercorr:6_*(unfulfilled)"),
        pending("8", "Dependency", "afterok:6_*(unfulfilled)"),
        QueuedJob { has_choices: true, ..pending("9", "PartitionTimeLimit", "") },
        pending("10", "PartitionNodeLimit", ""),
        pending("11+0", "DependencyNeverSatisfied", ""),
        pending("12", "QOSMaxGRESPerJob", ""),
        pending("13", "Dependency", "afterok:12(unfulfilled)"),
    ]
}

fn ids(blocked: Vec<BlockedJob<'_>>) -> Vec<&str> {
    blocked.iter().map(|blocked| blocked.job.id.as_str()).collect()
}

#[test]
fn only_what_can_never_start_is_to_be_cancelled() {
    assert_eq!(ids(never_starting(&mixed_queue())), ["1", "2", "6_1", "7_1", "8"]);
}

#[test]
fn only_a_limit_on_the_size_of_one_job_is_doubtful() {
    // The command asks only about the jobs that it does not already know will never start.
    let mut queue = mixed_queue();
    queue.retain(|job| !job.breaks_time_limit());
    assert_eq!(ids(doubtful(&queue)), ["12"]);
}

/// Job N starts at second N * 1000.
fn ran(id: u64, state: &str, seconds: u64) -> QueuedJob {
    QueuedJob {
        state: state.into(),
        started_at: Some(id * 1_000),
        ended_at: Some(id * 1_000 + seconds),
        ..pending(&id.to_string(), "", "")
    }
}

fn after_two_quick_failures(later_runs: &[QueuedJob]) -> Vec<QueuedJob> {
    [&[ran(1, "FAILED", 9), ran(2, "OUT_OF_MEMORY", 9)], later_runs].concat()
}

/// Judges a chain of two quick failures, those later runs, and one job that waits.
fn is_defunct(later_runs: &[QueuedJob], submitted_at: u64, history: &[PastRun]) -> bool {
    let past = after_two_quick_failures(later_runs);
    let queue = [QueuedJob { submitted_at, ..pending("9", "Dependency", "singleton") }];
    chains(&queue, &past)
        .iter()
        .any(|chain| chain.why_defunct(Duration::from_mins(5), 5_000, history).is_some())
}

/// The third run completes, and its GPUs were inactive for 500 seconds besides these.
fn is_defunct_after_completed_run(active_seconds: f64, unknown_seconds: f64) -> bool {
    let amounts =
        Amounts { active_seconds, inactive_seconds: 500.0, unknown_seconds, ..Amounts::default() };
    let history = [PastRun { id: "3".into(), amounts, ..PastRun::default() }];
    is_defunct(&[ran(3, "COMPLETED", 9)], 0, &history)
}

#[test]
fn a_chain_is_defunct_after_three_quick_failures_and_not_two() {
    assert!(is_defunct(&[ran(3, "FAILED", 9)], 0, &[]));
    assert!(!is_defunct(&[], 0, &[]));
}

#[test]
fn a_job_that_was_cancelled_while_it_waited_is_no_run() {
    assert!(is_defunct(&[ran(3, "FAILED", 9), ran(4, "CANCELLED", 0)], 0, &[]));
}

#[test]
fn a_completed_run_is_bad_only_if_it_is_known_never_to_have_used_a_gpu() {
    assert!(is_defunct_after_completed_run(0.0, 1.0));
    assert!(!is_defunct_after_completed_run(0.1, 0.0));
    assert!(!is_defunct_after_completed_run(0.0, 400.0));
}

#[test]
fn a_late_failure_or_a_failed_node_is_no_bad_run() {
    assert!(!is_defunct(&[ran(3, "FAILED", 301)], 0, &[]));
    assert!(!is_defunct(&[ran(3, "NODE_FAIL", 9)], 0, &[]));
}

#[test]
fn a_job_that_was_submitted_after_the_last_run_is_left_alone() {
    assert!(!is_defunct(&[ran(3, "FAILED", 9)], 3_010, &[]));
}

#[test]
fn a_chain_with_a_job_that_keeps_running_is_left_alone() {
    assert!(!is_defunct(&[ran(3, "FAILED", 9), ran(4, "RUNNING", 9_999)], 0, &[]));
}

#[test]
fn several_jobs_that_wait_for_nothing_are_a_sweep_and_no_chain() {
    let past = after_two_quick_failures(&[ran(3, "FAILED", 9)]);
    let sweep = ["7", "8"].map(|id| pending(id, "Resources", ""));
    assert_eq!(chains(&sweep[..1], &past).len(), 1);
    assert_eq!(chains(&sweep, &past).len(), 0);
}
