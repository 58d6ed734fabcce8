//! Which GPUs a job holds, and when it is idle.

use super::*;

fn job_after(rig: &mut Rig, seconds: f64, id: &str) -> Option<(bool, u128)> {
    tenths(job(&rig.run(seconds), id).idleness)
}

#[test]
fn a_jobs_clock_starts_when_it_comes_to_a_gpu_that_was_idle_already() {
    let mut rig = Rig::new();
    rig.run(300.0);
    rig.jobs[0] = vec!["a"];
    assert_eq!(job_after(&mut rig, 60.0, "a"), Some((false, 590)));
    assert_eq!(job_after(&mut rig, 1.0, "a"), Some((true, 600)));
    assert_eq!(
        rig.events.last().unwrap().subject,
        FlagSubject::Job(JobId::new(SchedulerKind::Slurm, "a"))
    );
}

#[test]
fn a_job_is_idle_only_when_all_its_gpus_are_and_not_by_letting_one_go() {
    let mut rig = Rig::new();
    rig.jobs[..2].fill(vec!["a"]);
    rig.set(1, Signal::Utilization, 1.0);
    assert_eq!(job_after(&mut rig, 300.0, "a"), Some((false, 0)));
    rig.jobs[1].clear();
    assert_eq!(job_after(&mut rig, 11.0, "a"), Some((false, 105)));
}

#[test]
fn a_job_with_an_unreadable_gpu_is_unknown_unless_it_is_seen_to_work() {
    let mut rig = Rig::new();
    rig.jobs[..2].fill(vec!["a"]);
    rig.run(5.0);
    rig.hung[1] = true;
    assert_eq!(job_after(&mut rig, 300.0, "a"), None);
    assert_eq!(job_after(rig.set(0, Signal::Utilization, 1.0), 1.0, "a"), Some((false, 0)));
    assert!(rig.events.iter().all(|event| matches!(event.subject, FlagSubject::Gpu(..))));
}

#[test]
fn bursts_on_a_shared_gpu_may_be_anyones_so_nobody_is_idle() {
    let mut rig = Rig::new();
    rig.jobs[0] = vec!["a", "b"];
    rig.run(1.0);
    for _ in 0..50 {
        assert_eq!(job_after(rig.set(0, Signal::Utilization, 1.0), 0.2, "a"), None);
        assert_eq!(job_after(rig.set(0, Signal::Utilization, 0.0), 4.8, "a"), Some((false, 47)));
    }
    assert_eq!(job_after(&mut rig, 60.0, "b"), Some((true, 647)));
}

#[test]
fn a_jobs_memory_is_the_sum_of_its_processes_and_goes_with_them() {
    let mut rig = Rig::new();
    rig.jobs[0] = vec!["a", "b", "a"];
    let memory: Vec<_> = rig.run(1.0).jobs.iter().map(|job| job.gpus[0].memory_bytes).collect();
    assert_eq!(memory, [Some(2_000), Some(1_000)]);
    rig.jobs[0].clear();
    assert!(rig.run(1.0).jobs.is_empty());
}

#[test]
fn no_job_is_idle_while_it_could_be_working_on_a_gpu_that_we_cannot_see_into() {
    let mut rig = Rig::new();
    rig.jobs[0] = vec!["a"];
    rig.hung[1] = true;
    assert_eq!(job_after(&mut rig, 100.0, "a"), None);
    rig.hung[1] = false;
    rig.set(1, Signal::Utilization, 1.0).fail(1, Signal::ComputeProcesses, Unknown::Denied);
    assert_eq!(job_after(&mut rig, 1.0, "a"), None);
    assert!(rig.events.iter().all(|event| matches!(event.subject, FlagSubject::Gpu(..))));
    assert_eq!(job_after(rig.set(1, Signal::Utilization, 0.0), 61.0, "a"), Some((true, 610)));
}

#[test]
fn a_gpu_that_is_lost_or_hangs_later_does_not_hide_other_gpus_idle_jobs() {
    let mut rig = Rig::new();
    rig.jobs[0] = vec!["a"];
    rig.run(1.0);
    rig.hung[1] = true;
    assert_eq!(job_after(&mut rig, 100.0, "a"), Some((true, 1000)));
    rig.jobs[0] = vec!["b"];
    rig.engine.apply(Input::GpuFailed {
        role: DriverRole::Main,
        index: 1,
        uuid: Some("1"),
        cause: Unknown::Lost,
    });
    assert_eq!(job_after(&mut rig, 61.0, "b"), Some((true, 600)));
}

#[test]
fn a_job_with_no_process_is_idle_from_its_allocation_and_goes_with_it() {
    let mut rig = Rig::new();
    rig.run(300.0);
    assert_eq!(idle_jobs(&rig.allocate(&[("a", &[0, 1])]).run(59.0)), [Some(false)]);
    assert_eq!(idle_jobs(&rig.run(2.0)), [Some(true)]);
    assert_eq!(idle_jobs(&rig.set(1, Signal::Utilization, 1.0).run(0.5)), [Some(false)]);
    assert!(rig.allocate(&[]).run(0.1).jobs.is_empty());
}

#[test]
fn a_job_with_a_gpu_that_we_cannot_find_is_never_idle_and_no_gpu_is_free() {
    let snapshot = Rig::new().allocate(&[("a", &[0, 4])]).run(90.0);
    assert_eq!(idle_jobs(&snapshot), vec![None]);
    assert_eq!(snapshot.gpus[1].allocated, None);
}

#[test]
fn a_process_joins_its_job_by_another_name_even_after_the_job() {
    let mut rig = Rig::new();
    rig.jobs[0] = vec!["sa"];
    assert_eq!(job(&rig.allocate(&[("a", &[0])]).run(2.0), "a").memory_bytes(), Some(1_000));
    assert_eq!(&*job(&rig.allocate(&[]).run(2.0), "a").totals.team, "a");
}

#[test]
fn a_job_from_the_mapping_folder_is_credited_with_the_processes_on_its_gpu() {
    let mut rig = Rig::new();
    rig.jobs[0] = vec!["shepherd"];
    let snapshot =
        rig.report(AllocationSource::Folder, Coverage::Complete, &[("a", &[0])]).run(90.0);
    assert_eq!(snapshot.jobs.len(), 1);
    assert_eq!(job(&snapshot, "a").memory_bytes(), Some(1_000));
    assert!(snapshot.gpus[0].anomalies.is_empty());
}
