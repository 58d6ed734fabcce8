use super::*;

#[test]
fn a_restart_stops_the_idle_clocks_and_a_long_one_restarts_them() {
    for (downtime, boot, expected) in
        [(100.0, "boot", 52.0), (130.0, "boot", 2.0), (10.0, "next", 2.0), (-50.0, "boot", 2.0)]
    {
        let mut rig = Rig::new();
        rig.run(30.0);
        rig.allocate(&[("a", &[0])]).run(50.0);
        let snapshot = rig.restart(downtime, boot).allocate(&[("a", &[0])]).run(2.0);
        let seconds = [snapshot.jobs[0].idleness, snapshot.gpus[0].idleness]
            .map(|own| own.unwrap().inactive_for.as_secs_f64());
        assert_near(seconds, [expected, if expected > 2.0 { expected + 30.0 } else { expected }]);
    }
}

#[test]
fn a_gpu_that_works_after_a_restart_gives_its_job_no_old_idleness() {
    let mut rig = Rig::new();
    rig.allocate(&[("a", &[0, 1])]).run(100.0);
    rig.restart(1.0, "boot").set(1, Signal::Utilization, 1.0).run(0.1);
    let snapshot = rig.set(1, Signal::Utilization, 0.0).allocate(&[("a", &[0, 1])]).run(2.0);
    assert_eq!(idle_jobs(&snapshot), [Some(false)]);
}

#[test]
fn an_error_during_a_restart_is_seen_and_a_reboots_new_count_is_a_baseline() {
    for (boot, expected) in [("boot", &["ecc_uncorrected!"][..]), ("next", &[])] {
        let mut rig = Rig::new();
        rig.set(0, Signal::EccUncorrected, 1.0).run(1.0);
        assert_eq!(
            rig.restart(5.0, boot).set(0, Signal::EccUncorrected, 2.0).raised_after(3.0),
            expected
        );
    }
}

#[test]
fn an_error_that_still_waits_for_its_xid_outlasts_a_restart() {
    let mut rig = Rig::new();
    rig.set(0, Signal::EccUncorrected, 0.0).run(1.0);
    assert_eq!(rig.set(0, Signal::EccUncorrected, 1.0).raised_after(1.0), NONE);
    assert_eq!(rig.restart(1.0, "boot").raised_after(3.0), ["ecc_uncorrected!"]);
}

#[test]
fn anomalies_outlast_a_restart_and_a_warning_keeps_its_end() {
    let mut rig = Rig::new();
    rig.xid(event(), 79, 1).xid(event(), 63, 1).run(600.0);
    assert_eq!(rig.restart(2_900.0, "boot").raised_after(90.0), ["xid:79!", "xid:63"]);
    assert_eq!(rig.raised_after(20.0), ["xid:79!"]);
    assert_eq!(rig.restart(1e6, "next").run(60.0).cordon.open().unwrap().id, 1);
}
