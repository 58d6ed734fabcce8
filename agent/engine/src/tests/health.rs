use Signal::*;

use super::*;

fn rig_with(readings: &[(Signal, f64)]) -> Rig {
    let mut rig = Rig::new();
    readings.iter().for_each(|&(signal, value)| _ = rig.set(0, signal, value));
    rig
}

/// A counter or a level that gains that much each second.
fn rising(rig: &mut Rig, signal: Signal, per_second: f64, seconds: u32) -> Vec<String> {
    for _ in 0..seconds {
        let before = rig.readings[0].get(&signal).map_or(0.0, |own| own.unwrap());
        rig.set(0, signal, before + per_second).run(1.0);
    }
    rig.raised_after(0.0)
}

fn logged(
    rig: &mut Rig,
    origin: fn(PciAddress) -> XidOrigin,
    code: u32,
    fatal: Option<bool>,
) -> Vec<String> {
    let origin = origin(PciAddress::parse("0000:0a:00").unwrap());
    let report = XidReport { origin, code, count: 1, fatal, pid: None, line: None };
    rig.engine.apply(Input::Xid { at: rig.now, report });
    rig.raised_after(0.0)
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
fn an_xid_is_judged_by_its_code_and_by_the_logs_word() {
    let critical = [
        46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158, 167, 169, 173,
    ];
    for code in 1..200 {
        let raised = logged(&mut Rig::new(), XidOrigin::GpuLog, code, None);
        assert_eq!(raised == [format!("xid:{code}!")], critical.contains(&code), "{code}");
        assert!(raised.is_empty() || ![13, 31, 43, 45].contains(&code));
    }
    let mut rig = Rig::new();
    assert_eq!(logged(&mut rig, XidOrigin::GpuLog, 145, Some(false)), ["xid:145"]);
    assert_eq!(
        logged(&mut rig, XidOrigin::SwitchLog, 12028, Some(false)),
        ["xid:145", "sxid:12028"]
    );
    assert_eq!((rig.raised_after(3_599.0).len(), rig.raised_after(2.0).len()), (2, 0));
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

#[test]
fn an_uncorrected_error_is_critical_unless_it_is_the_days_first_contained_one() {
    let started = || {
        let mut rig = rig_with(&[(EccUncorrected, 7.0)]);
        assert_eq!(rig.raised_after(5.0), NONE);
        rig
    };
    assert_eq!(started().set(0, EccUncorrected, 8.0).raised_after(3.0), ["ecc_uncorrected!"]);
    assert_eq!(started().set(0, EccUncorrected, 0.0).raised_after(3.0), NONE);
    assert_eq!(started().xid(event(), 94, 1).raised_after(9.0), ["xid:94"]);

    for (xid_first, apart, expected) in [
        (true, 1.5, "ecc_uncorrected"),
        (false, 2.0, "ecc_uncorrected"),
        (true, 4.0, "ecc_uncorrected!"),
        (false, 4.0, "ecc_uncorrected!"),
    ] {
        let mut rig = started();
        for is_xid in [xid_first, !xid_first] {
            if is_xid { rig.xid(event(), 94, 1) } else { rig.set(0, EccUncorrected, 8.0) }
                .run(apart);
        }
        assert!(rig.raised_after(3.0).contains(&expected.into()), "{xid_first} {apart}");
    }

    for (hours, is_critical) in [(23.0, true), (25.0, false)] {
        let mut rig = started();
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
        [SwThermalTime, HwThermalTime, PowerBrakeTime]
            .into_iter()
            .for_each(|own| _ = rig.fail(0, own, Unknown::Unsupported));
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
