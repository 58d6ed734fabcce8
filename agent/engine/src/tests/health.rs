//! The rules that judge a board's readings and its Xids, and the settings that override them.

use Signal::*;

use super::*;

fn rig_with(readings: &[(Signal, f64)]) -> Rig {
    let mut rig = Rig::new();
    for &(signal, value) in readings {
        rig.set(0, signal, value);
    }
    rig
}

/// Raises a reading by that much each second, and returns the anomalies at the end.
fn rising(rig: &mut Rig, signal: Signal, per_second: f64, seconds: u32) -> Vec<String> {
    for _ in 0..seconds {
        let before = rig.readings[0].get(&signal).map_or(0.0, |reading| reading.unwrap());
        rig.set(0, signal, before + per_second).run(1.0);
    }
    rig.raised_after(0.0)
}

/// Logs an Xid at the first GPU's address, and returns the anomalies.
fn logged(
    rig: &mut Rig,
    origin: fn(PciAddress) -> XidOrigin,
    code: u32,
    fatal: Option<bool>,
) -> Vec<String> {
    let report = XidReport { fatal, ..XidReport::new(origin(address(0)), code) };
    rig.add_xid(report).raised_after(0.0)
}

#[test]
fn the_drivers_flags_raise_their_kinds_and_only_warnings_clear_by_themselves() {
    for (signal, good, bad, expected) in [
        (RemapFailed, 0.0, 1.0, "row_remap_failed!"),
        (SramThresholdExceeded, 0.0, 1.0, "sram_threshold!"),
        (MemoryUnrepairable, 0.0, 1.0, "memory_unrepairable!"),
        (RetiredCorrected, 60.0, 61.0, "retired_pages!"),
        (RecoveryAction, 0.0, 1.0, "recovery_action!"),
        (RecoveryAction, 0.0, 2.0, "recovery_action!"),
        (RecoveryAction, 0.0, 3.0, "recovery_action"),
        (RecoveryAction, 0.0, 99.0, "recovery_action"),
        (RemapPending, 0.0, 1.0, "row_remap_pending"),
        (RetirementPending, 0.0, 1.0, "row_remap_pending"),
        (EccEnabled, 1.0, 0.0, "ecc_disabled"),
        (FabricHealth, 1.0, 3.0, "fabric_unhealthy"),
    ] {
        let mut rig = rig_with(&[(signal, good), (RetiredUncorrected, 2.0)]);
        assert_eq!(rig.raised_after(10.0), NONE);
        assert_eq!(rig.set(0, signal, bad).raised_after(10.0), [expected]);
        assert_eq!(rig.set(0, signal, good).raised_after(35.0), [expected]);
        assert_eq!(rig.raised_after(10.0).is_empty(), !expected.ends_with('!'), "{expected}");
    }
}

#[test]
fn an_xid_is_judged_by_its_code() {
    let critical = [
        46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158, 167, 169, 173,
    ];
    for code in 1..200 {
        let raised = logged(&mut Rig::new(), XidOrigin::GpuLog, code, None);
        assert_eq!(raised == [format!("xid:{code}!")], critical.contains(&code), "{code}");
        assert!(raised.is_empty() || ![13, 31, 43, 45].contains(&code));
    }
}

#[test]
fn an_xid_that_the_log_calls_non_fatal_is_a_warning_for_an_hour() {
    let mut rig = Rig::new();
    assert_eq!(logged(&mut rig, XidOrigin::GpuLog, 145, Some(false)), ["xid:145"]);
    assert_eq!(
        logged(&mut rig, XidOrigin::SwitchLog, 12028, Some(false)),
        ["xid:145", "sxid:12028"]
    );
    assert_eq!(rig.raised_after(3_599.0).len(), 2);
    assert_eq!(rig.raised_after(2.0), NONE);
}

#[test]
fn an_xid_that_the_log_calls_fatal_is_critical() {
    let mut rig = Rig::new();
    logged(&mut rig, XidOrigin::GpuLog, 145, Some(true));
    assert_eq!(
        logged(&mut rig, XidOrigin::SwitchLog, 20034, Some(true)),
        ["xid:145!", "sxid:20034!"]
    );
}

#[test]
fn an_applications_xid_counts_against_its_job() {
    let mut rig = Rig::new();
    rig.allocate(&[("a", &[0]), ("b", &[1])]).run(1.0);
    let snapshot = rig.xid(event(), 31, 2).xid(event(), 63, 1).run(2.0);
    assert_eq!(
        ["a", "b"].map(|id| job(&snapshot, id).totals.xids.clone()),
        [[(31, 2)].into(), BTreeMap::new()]
    );
}

/// The first GPU had seven uncorrected errors before the agent started.
fn rig_with_old_errors() -> Rig {
    let mut rig = rig_with(&[(EccUncorrected, 7.0)]);
    assert_eq!(rig.raised_after(5.0), NONE);
    rig
}

#[test]
fn only_a_rise_of_the_uncorrected_errors_is_critical() {
    assert_eq!(
        rig_with_old_errors().set(0, EccUncorrected, 8.0).raised_after(3.0),
        ["ecc_uncorrected!"]
    );
    assert_eq!(rig_with_old_errors().set(0, EccUncorrected, 0.0).raised_after(3.0), NONE);
    assert_eq!(rig_with_old_errors().xid(event(), 94, 1).raised_after(9.0), ["xid:94"]);
}

#[test]
fn an_uncorrected_error_is_a_warning_if_an_xid_near_it_says_that_it_was_contained() {
    for (xid_first, apart, expected) in [
        (true, 1.5, "ecc_uncorrected"),
        (false, 2.0, "ecc_uncorrected"),
        (true, 4.0, "ecc_uncorrected!"),
        (false, 4.0, "ecc_uncorrected!"),
    ] {
        let mut rig = rig_with_old_errors();
        for is_xid in [xid_first, !xid_first] {
            if is_xid {
                rig.xid(event(), 94, 1);
            } else {
                rig.set(0, EccUncorrected, 8.0);
            }
            rig.run(apart);
        }
        assert!(rig.raised_after(3.0).contains(&expected.into()), "{xid_first} {apart}");
    }
}

#[test]
fn a_second_contained_error_within_a_day_is_critical() {
    for (hours, is_critical) in [(23.0, true), (25.0, false)] {
        let mut rig = rig_with_old_errors();
        rig.xid(event(), 94, 1).set(0, EccUncorrected, 8.0).run(0.5);
        assert!(
            !rig.set(0, EccUncorrected, 9.0).raised_after(5.0).concat().contains('!'),
            "one fault"
        );
        rig.restart(hours * 3_600.0, "boot").run(5.0);
        let raised = rig.xid(event(), 94, 1).set(0, EccUncorrected, 10.0).raised_after(3.0);
        assert_eq!(raised.contains(&"ecc_uncorrected!".into()), is_critical);
    }
}

#[test]
fn throttling_counts_from_a_tenth_of_the_window_and_the_power_cap_never() {
    for (mask, expected) in [
        (0x20, &["thermal_throttle"][..]),
        (0x40, &["thermal_throttle"]),
        (0x80, &["power_brake"]),
        (0x4, &[]),
    ] {
        let mut rig = rig_with(&[(ThrottleReasons, f64::from(mask))]);
        for counter in [SwThermalTime, HwThermalTime, PowerBrakeTime] {
            rig.fail(0, counter, Unknown::Unsupported);
        }
        assert_eq!(rig.raised_after(5.0), NONE);
        assert_eq!(rig.raised_after(3.0), expected);
        assert_eq!(rig.set(0, ThrottleReasons, 0.0).raised_after(100.0), NONE);
    }
}

#[test]
fn memory_that_is_full_is_under_pressure_only_while_it_keeps_growing() {
    let mut rig = rig_with(&[(MemoryTotal, 1e5), (MemoryUsed, 0.0)]);
    rig.run(70.0);
    for _ in 0..70 {
        assert_eq!(rig.set(0, MemoryUsed, 96e3).raised_after(1.0), NONE);
    }
    assert_eq!(rising(&mut rig, MemoryUsed, 20.0, 50), ["memory_pressure"]);
    assert_eq!(rig.raised_after(70.0), NONE);
}

#[test]
fn a_gpu_that_spins_at_low_power_for_five_minutes_has_stalled() {
    let mut rig = rig_with(&[(Utilization, 1.0), (MemoryUtilization, 0.0), (PowerLimit, 700.0)]);
    rig.run(200.1);
    rig.set(0, MemoryUtilization, 0.4).run(0.1);
    assert_eq!(rig.set(0, MemoryUtilization, 0.0).raised_after(299.0), NONE);
    assert_eq!(rig.raised_after(2.0), ["stalled"]);
    assert_eq!(rig.set(0, Power, 400.0).raised_after(31.0), NONE);
}

#[test]
fn a_pause_itself_raises_nothing() {
    let mut rig = rig_with(&[(EccUncorrected, 0.0)]);
    rig.run(1.0);
    rig.engine.apply(Input::Driver(DriverRole::Main, DriverState::Paused));
    assert_eq!(logged(&mut rig, XidOrigin::GpuLog, 79, None), NONE);
    assert_eq!(rig.set(0, EccUncorrected, 3.0).raised_after(9.0), NONE);
    assert_eq!(logged(&mut rig, XidOrigin::GpuLog, 48, None), ["xid:48!"], "no reset causes this");
}

#[test]
fn a_setting_overrides_one_rule_and_only_caps_one_with_two_levels() {
    let mut rig = rig_with(&[(EccEnabled, 0.0), (RemapPending, 1.0), (RecoveryAction, 3.0)]);
    rig.configure("health.severity = { 'xid:119' = 'warning', 'xid:31' = 'critical', ecc_disabled = 'off', row_remap_pending = 'critical', recovery_action = 'critical' }");
    rig.xid(event(), 119, 1).xid(event(), 120, 1).xid(event(), 31, 1).xid(event(), 13, 1);
    assert_eq!(
        rig.raised_after(10.0),
        ["xid:119", "xid:120!", "xid:31!", "recovery_action", "row_remap_pending!"]
    );
    rig.configure("health.severity = { xid = 'off' }").run(0.5);
    assert!(!rig.raised_after(0.5).concat().contains("xid"));
}

#[test]
fn more_uncorrected_errors_than_were_accepted_open_a_new_incident() {
    let mut rig = rig_with(&[(EccUncorrected, 0.0)]);
    rig.run(1.0);
    assert!(rig.set(0, EccUncorrected, 1.0).incident_after(4.0).is_some());
    assert_eq!(rig.uncordon(true), None);
    assert_eq!(rig.restart(5.0, "boot").incident_after(60.0), None);

    let snapshot = rig.set(0, EccUncorrected, 5_001.0).run(4.0);
    assert_eq!(
        snapshot.cordon.open_incident().unwrap().causes[0].evidence,
        "5000 new uncorrected errors"
    );
}

#[test]
fn more_retired_pages_than_were_accepted_open_a_new_incident() {
    let mut rig = rig_with(&[(RetiredCorrected, 63.0), (RetiredUncorrected, 0.0)]);
    assert!(rig.incident_after(period(RetiredCorrected)).is_some());
    assert_eq!(rig.uncordon(true), None);
    assert_eq!(rig.restart(5.0, "next").incident_after(60.0), None);

    let snapshot = rig.restart(5.0, "next").set(0, RetiredCorrected, 70.0).run(60.0);
    let evidence = &snapshot.cordon.open_incident().unwrap().causes[0].evidence;
    assert_eq!(evidence, "70 pages are retired; the limit is 63");
}

#[test]
fn an_accepted_xid_that_comes_again_opens_a_new_incident_but_its_late_line_does_not() {
    let mut rig = Rig::new();
    rig.xid(event(), 48, 1).run(1.0);
    assert_eq!(rig.uncordon(true), None);
    assert_eq!(rig.xid(XidOrigin::GpuLog(address(0)), 48, 1).incident_after(5.0), None);
    assert_eq!(rig.xid(event(), 48, 1).incident_after(1.0).unwrap(), "GPU 0 xid:48");
}
