//! What outlasts a restart of the agent.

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
            .map(|idleness| idleness.unwrap().inactive_for.as_secs_f64());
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
    assert_eq!(rig.restart(1e6, "next").run(60.0).cordon.open_incident().unwrap().id, 1);
}

#[test]
fn what_the_first_release_stored_is_restored_whole() {
    let stored = r#"{
        "facts": {
            "boot_id": "boot",
            "gpus": [{
                "uuid": "0", "index": 0, "model": null, "pci_bus_id": "00000000:0A:00.0",
                "serial": null, "uncorrected_errors": 1.0, "on_notice_until": null,
                "most_links_up": 18.0, "counters_in_doubt": false
            }],
            "anomalies": [[{"gpu": "0"}, {"rule": "retired_pages", "severity": "critical", "evidence": ""}]],
            "accepted": [[{"gpu": "0"}, "retired_pages"]],
            "cordon": {"goal": "rest", "last_incident": 4, "open": null, "lifting": false, "recovered_at": null}
        },
        "clocks": {"at": 1.8e9, "inactive_seconds": {}, "corrected_errors": {"0": 0.0}, "warnings": []}
    }"#;
    let mut rig = Rig::new();
    let checkpoint = serde_json::from_str(stored).unwrap();
    rig.engine = Rig::engine(Config::default(), "boot", EPOCH, (checkpoint, Carryover::default()));
    rig.set(0, Signal::RetiredCorrected, 64.0).set(0, Signal::RetiredUncorrected, 0.0);
    rig.set(0, Signal::NvlinksUp, 17.0);
    assert_eq!(rig.raised_after(period(Signal::NvlinksUp)), ["retired_pages!", "nvlink_degraded"]);
    assert_eq!(rig.incident_after(0.0), None);
    assert_eq!(
        rig.set(0, Signal::EccUncorrected, 2.0).run(4.0).cordon.open_incident().unwrap().id,
        5
    );
}

#[test]
fn a_restored_xid_has_the_advice_for_its_code() {
    let mut rig = Rig::new();
    rig.xid(event(), 79, 1).xid(XidOrigin::SwitchLog(address(5)), 20034, 1).run(1.0);

    let snapshot = rig.restart(5.0, "boot").run(1.0);
    assert_eq!(snapshot.gpus[0].anomalies[0].advice(), (CATALOG.describe_xid)(79).advice);
    assert_eq!(snapshot.switches[0].anomalies[0].advice(), (CATALOG.describe_sxid)(20034).advice);
}

#[test]
fn a_gpu_that_was_accepted_as_gone_may_log_that_again_after_a_restart() {
    let mut rig = Rig::new();
    rig.xid(event(), 79, 1).run(1.0);
    assert_eq!(rig.uncordon(true), None);

    rig.restart(5.0, "boot").run(1.0);
    assert_eq!(rig.xid(event(), 79, 1).incident_after(1.0), None);
}
