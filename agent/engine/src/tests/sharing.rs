//! Jobs that share one GPU.

use super::*;

/// Two jobs, each with a share of the first GPU and a process on it.
fn rig() -> Rig {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0]), ("a2", &[0])]).jobs[0] = vec!["a1", "a2"];
    rig.loads = [("a1", 0.0), ("a2", 0.0)].into();
    rig
}

/// A burst of 300 ms, which the next list of processes credits to `worker`, and then a rest.
fn burst(rig: &mut Rig, worker: Option<&'static str>) -> Snapshot {
    rig.set(0, Signal::Utilization, 1.0).run(0.3);
    rig.loads.extend(worker.map(|job| (job, 0.3)));
    rig.set(0, Signal::Utilization, 0.0).run(0.7);
    rig.loads.extend(worker.map(|job| (job, 0.0)));
    rig.run(5.0)
}

#[test]
fn a_resting_job_beside_a_busy_job_is_idle_and_pays_for_time_but_not_for_work() {
    let mut rig = rig();
    rig.loads.insert("a1", 0.8);
    let snapshot = rig.lack_energy().set(0, Signal::Utilization, 0.8).run(100.0);
    assert_eq!(idle_jobs(&snapshot), [Some(false), Some(true)]);
    let [busy, resting_job] = ["a1", "a2"].map(|id| job(&snapshot, id));
    assert_eq!([busy, resting_job].map(|job| job.gpus[0].utilization), [Some(0.8), Some(0.0)]);
    let figures = |job: &JobSnapshot| {
        let GpuUsage { active, inactive, idle, busy, joules, .. } = job.totals.usage;
        [active, inactive, idle, busy.unwrap(), joules.unwrap() / 100.0]
    };
    assert_near(figures(busy), [50.0, 0.0, 0.0, 50.0, 99.0]);
    assert_near(figures(resting_job), [0.0, 50.0, 50.0, 0.0, 0.0]);
}

#[test]
fn a_resting_job_beside_a_bursty_job_is_idle_until_a_burst_is_its_own() {
    let mut rig = rig();
    for _ in 0..11 {
        burst(&mut rig, Some("a1"));
    }
    assert_eq!(idle_jobs(&burst(&mut rig, Some("a1"))), [Some(false), Some(true)]);
    assert_eq!(idle_jobs(&burst(&mut rig, Some("a2"))), [Some(false); 2]);
}

#[test]
fn a_burst_that_no_process_explains_may_be_anyones() {
    let mut rig = rig();
    assert_eq!(idle_jobs(&rig.run(90.0)), [Some(true); 2]);
    assert_eq!(idle_jobs(&burst(&mut rig, None)), [Some(false); 2]);
}

#[test]
fn without_each_processs_utilization_a_busy_gpu_leaves_its_sharers_unknown() {
    let mut rig = rig();
    rig.loads.clear();
    let snapshot = rig.set(0, Signal::Utilization, 1.0).run(100.0);
    assert_eq!(idle_jobs(&snapshot), [None; 2]);
    let GpuUsage { unknown, busy, idle, .. } = job(&snapshot, "a2").totals.usage;
    assert_near([unknown, busy.unwrap(), idle], [50.0, 50.0, 0.0]);
}

#[test]
fn work_from_outside_the_allocation_may_be_the_holders() {
    let mut rig = Rig::new();
    rig.allocate(&[("a", &[0])]).jobs[0] = vec!["container"];
    rig.loads.insert("container", 0.9);
    let snapshot = rig.set(0, Signal::Utilization, 0.9).run(100.0);
    assert_eq!(idle_jobs(&snapshot), [None, Some(false)]);
    assert_eq!(job(&snapshot, "a").totals.usage.idle, 0.0);
}
