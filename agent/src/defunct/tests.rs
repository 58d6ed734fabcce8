use gpuwarden_model::ledger::Amounts;

use super::*;

fn pending(id: &str, reason: &str, dependency: &str) -> Job {
    let [id, state, reason, dependency] = [id, "PENDING", reason, dependency].map(String::from);
    Job { raw_id: id.clone(), id, state, reason, dependency, has_gpus: true, ..Job::default() }
}

#[test]
fn only_what_can_never_start_is_doomed() {
    let queue = [
        pending("1", "Dependency", "afterok:2(unfulfilled),singleton(unfulfilled)"),
        pending("2", "Dependency", "afterok:3(unfulfilled)"),
        Job { has_gpus: false, ..pending("3", "DependencyNeverSatisfied", "afterok:0(failed)") },
        pending("4", "Dependency", "afterany:3(unfulfilled)"),
        pending("5", "Dependency", "afterok:3(unfulfilled)?afterok:4(unfulfilled)"),
        pending("6_1", "QOSMaxWallDurationPerJobLimit", ""),
        pending("6_2", "QOSMaxGRESPerUser", ""),
        pending("7_1", "Dependency", "aftercorr:6_*(unfulfilled)"),
        pending("7_2", "Dependency", "aftercorr:6_*(unfulfilled)"),
        pending("8", "Dependency", "afterok:6_*(unfulfilled)"),
        Job { has_choices: true, ..pending("9", "PartitionTimeLimit", "") },
        pending("10", "PartitionNodeLimit", ""),
        pending("11+0", "DependencyNeverSatisfied", ""),
        pending("12", "QOSMaxGRESPerJob", ""),
        pending("13", "Dependency", "afterok:12(unfulfilled)"),
    ];
    assert_eq!(
        Vec::from_iter(never_starting(&queue).iter().map(|own| &*own.0.id)),
        ["1", "2", "6_1", "7_1", "8"]
    );
    assert_eq!(Vec::from_iter(doubtful(&queue[6..]).iter().map(|own| &*own.0.id)), ["12"]);
}

#[test]
fn a_chain_is_defunct_only_on_three_bad_runs_in_a_row() {
    let ran = |id: u64, state: &str, seconds: u64| Job {
        state: state.into(),
        started_at: Some(id * 1_000),
        ended_at: Some(id * 1_000 + seconds),
        ..pending(&id.to_string(), "", "")
    };
    let seen = |id: &str, active_seconds, unknown_seconds| PastRun {
        id: id.into(),
        amounts: Amounts {
            active_seconds,
            inactive_seconds: 500.0,
            unknown_seconds,
            ..Amounts::default()
        },
        ..PastRun::default()
    };
    let is_defunct = |past: &[Job], submitted_at, seen: &[PastRun]| {
        let queue = [Job { submitted_at, ..pending("9", "Dependency", "singleton") }];
        chains(&queue, past)
            .iter()
            .any(|own| own.fault(Duration::from_mins(5), 5_000, seen).is_some())
    };
    let with = |last: &[Job]| [&[ran(1, "FAILED", 9), ran(2, "OUT_OF_MEMORY", 9)], last].concat();
    let [failed, completed] = ["FAILED", "COMPLETED"].map(|state| ran(3, state, 9));
    assert!(is_defunct(&with(&[failed.clone(), ran(4, "CANCELLED", 0)]), 0, &[]));
    assert!(is_defunct(&with(std::slice::from_ref(&completed)), 0, &[seen("3", 0.0, 1.0)]));
    let sweep = ["7", "8"].map(|id| pending(id, "Resources", ""));
    let past = with(std::slice::from_ref(&failed));
    assert_eq!([1, 2].map(|count| chains(&sweep[..count], &past).len()), [1, 0]);
    for (case, (last, submitted_at, seen)) in [
        (vec![], 0, vec![]),
        (vec![failed.clone()], 3_010, vec![]),
        (vec![ran(3, "FAILED", 301)], 0, vec![]),
        (vec![ran(3, "NODE_FAIL", 9)], 0, vec![]),
        (vec![failed, ran(4, "RUNNING", 9_999)], 0, vec![]),
        (vec![completed.clone()], 0, vec![seen("3", 0.1, 0.0)]),
        (vec![completed], 0, vec![seen("3", 0.0, 400.0)]),
    ]
    .into_iter()
    .enumerate()
    {
        assert!(!is_defunct(&with(&last), submitted_at, &seen), "case {case}");
    }
}
