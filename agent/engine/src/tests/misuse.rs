//! Processes that should not be on the GPU where they are.

use super::*;

#[test]
fn a_process_that_outlives_its_job_by_a_minute_has_leaked() {
    let mut rig = Rig::new();
    rig.allocate(&[("a", &[0])]).jobs[0] = vec!["a"];
    assert!(rig.raised_after(100.0).is_empty());
    assert!(rig.allocate(&[]).raised_after(59.0).is_empty());
    assert_eq!(rig.raised_after(2.0), ["leaked_process"]);
    assert!(rig.events.last().unwrap().evidence.contains("slurm job a has ended"));
    rig.jobs[0].clear();
    assert!(rig.raised_after(1.0).is_empty());
}

#[test]
fn a_process_on_a_gpu_that_its_job_was_not_given_is_flagged_there() {
    let mut rig = Rig::new();
    rig.allocate(&[("a", &[0])]).jobs[..2].fill(vec!["a"]);
    assert!(rig.raised_after(9.0).is_empty());
    let snapshot = rig.run(3.0);
    assert_eq!(snapshot.gpus[0].health(), Some(0));
    assert_eq!(snapshot.gpus[1].anomalies[0].rule.kind().as_str(), "unallocated_use");
    assert_eq!(snapshot.gpus[1].allocated, Some(false));
}

#[test]
fn nothing_is_flagged_on_the_word_of_a_scheduler_that_cannot_tell() {
    for coverage in [Coverage::Partial, Coverage::Processes] {
        let mut rig = Rig::new();
        rig.report(AllocationSource::Slurm, coverage, &[]).jobs[0] = vec!["a"];
        assert!(rig.raised_after(300.0).is_empty());
    }
}

#[test]
fn two_teams_are_flagged_only_with_processes_and_no_mig_between_them() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0]), ("a2", &[0]), ("b", &[0])]).jobs[0] = vec!["a1", "a2"];
    assert!(rig.raised_after(30.0).is_empty());
    rig.jobs[0].push("b");
    assert_eq!(rig.raised_after(12.0), ["cross_team_sharing"]);

    rig.divide(&[(1, "x"), (2, "y")]).allocate(&[("a1", &[2]), ("b", &[3])]);
    rig.jobs = [vec![], vec![], vec!["a1"], vec!["b"]];
    assert!(rig.raised_after(30.0).is_empty());
}

#[test]
fn time_in_which_the_scheduler_cannot_tell_does_not_count_towards_a_leak() {
    let mut rig = Rig::new();
    rig.allocate(&[]).jobs[0] = vec!["a"];
    rig.run(50.0);
    assert!(
        rig.report(AllocationSource::Slurm, Coverage::Partial, &[]).raised_after(300.0).is_empty()
    );
    assert_eq!(rig.allocate(&[]).raised_after(12.0), ["leaked_process"]);
    assert_eq!(
        rig.report(AllocationSource::Slurm, Coverage::Partial, &[]).raised_after(30.0),
        ["leaked_process"]
    );
}
