//! A driver that fails for one GPU, hangs, or is not there.

use super::*;

const ERROR: Unknown = Unknown::Error(999);

fn stuck(call: &'static str, gpu: Option<u32>) -> Input<'static> {
    stuck_in(DriverRole::Main, call, gpu)
}

fn stuck_in(role: DriverRole, call: &'static str, gpu: Option<u32>) -> Input<'static> {
    Input::StuckCalls(role, vec![StuckCall { call, gpu, duration: Duration::from_secs(5) }])
}

fn driver_down() -> Input<'static> {
    Input::Driver(DriverRole::Main, DriverState::Down { reason: "the driver is not loaded".into() })
}

fn action_line(action: &str) -> Input<'static> {
    let message = format!("154, GPU recovery action changed from 0x0 (None) to {action}");
    Input::Xid { at: Duration::ZERO, xid: classify(log_line(0, 154, &message)) }
}

#[test]
fn a_gpu_that_is_lost_or_needs_a_reset_is_critical_at_once_and_its_job_is_never_idle() {
    for (cause, expected) in
        [(Unknown::Lost, "gpu_lost!"), (Unknown::ResetRequired, "recovery_action!")]
    {
        let mut rig = Rig::new();
        rig.configure("reaper.mode = 'enforce'").allocate(&[("a", &[0, 1])]).run(50.0);
        assert_eq!(rig.fail_gpu(0, cause).raised_after(0.0), [expected]);
        for _ in 0..100 {
            let snapshot = rig.run(5.0);
            assert!(!snapshot.gpus[0].up);
            assert_eq!(snapshot.gpus[0].readings.iter().count(), 0);
            assert_eq!(idle_jobs(&snapshot), [None]);
        }
        assert!(rig.engine.take_reaper_requests().is_empty());
        assert_eq!(rig.raised_after(0.0), [expected]);
        assert!(rig.uncordon(false).is_some(), "it is still there");
    }
}

#[test]
fn dcgms_old_values_are_not_served_for_a_gpu_that_nvml_knows_to_be_dead() {
    for (uuid, cause, expected) in [
        (Some("0"), Unknown::ResetRequired, "recovery_action!"),
        (None, Unknown::ResetRequired, "recovery_action!"),
        (Some("0"), Unknown::Lost, "gpu_lost!"),
    ] {
        let mut rig = Rig::new();
        rig.run(1.0);
        rig.apply(Input::GpuFailed { role: DriverRole::Supplement, index: 0, uuid, cause });
        rig.apply(Input::Driver(
            DriverRole::Supplement,
            DriverState::Up { version: None, gpus: 2 },
        ));
        assert_eq!(rig.raised_after(70.0), [expected]);
        let gpu = rig.gpu_after(0.0);
        assert_eq!((gpu.up, gpu.idleness), (false, None));

        let mut sample = Sample { at: rig.now, ..Sample::default() };
        sample.readings.set(Signal::ComputeProcesses, Ok(0.0));
        rig.apply(Input::Sample {
            key: &GpuKey::board("0"),
            role: DriverRole::Supplement,
            sample: &sample,
        });
        assert!(rig.gpu_after(1.0).up);
    }
}

#[test]
fn a_lost_gpu_stays_down_when_another_fails_at_the_index_that_nvml_had_for_it() {
    let mut rig = Rig::new();
    for uuid in [Some("0"), Some("1")] {
        rig.apply(Input::GpuFailed {
            role: DriverRole::Supplement,
            index: 0,
            uuid,
            cause: Unknown::Lost,
        });
    }
    assert!(rig.run(1.0).gpus.iter().all(|gpu| !gpu.up));
}

#[test]
fn nvmls_index_blames_no_gpu_while_dcgm_lists_other_gpus() {
    let mut rig = Rig::new();
    rig.apply(Input::Driver(DriverRole::Supplement, DriverState::Up { version: None, gpus: 3 }));
    rig.apply(Input::GpuFailed {
        role: DriverRole::Supplement,
        index: 0,
        uuid: None,
        cause: Unknown::Lost,
    });
    assert_eq!(rig.gpu_after(1.0).health(), Some(0));
}

#[test]
fn the_line_of_xid_154_is_judged_by_the_action_that_it_names() {
    for (action, expected) in [
        ("0x1 (GPU Reset Required)", &["recovery_action!"][..]),
        ("0x2 (Node Reboot Required)", &["recovery_action!"]),
        ("0x4 (Drain and Reset)", &["recovery_action!"]),
        ("0x3 (Drain P2P)", &["recovery_action"]),
        ("0x0 (None)", &[]),
    ] {
        let mut rig = Rig::new();
        rig.xid(event(), 154, 1).run(0.5);
        assert_eq!(rig.apply(action_line(action)).raised_after(60.0), expected, "{action}");
    }
}

#[test]
fn the_event_of_xid_154_alone_is_critical_unless_the_action_can_be_read() {
    assert_eq!(Rig::new().xid(event(), 154, 1).raised_after(6.0), ["recovery_action!"]);

    let mut rig = Rig::new();
    rig.set(0, Signal::RecoveryAction, 0.0).run(period(Signal::RecoveryAction));
    assert_eq!(rig.xid(event(), 154, 1).raised_after(60.0), NONE);
}

#[test]
fn an_unreadable_gpu_is_a_warning_and_after_five_minutes_critical() {
    for cause in [ERROR, Unknown::Denied] {
        let mut rig = Rig::new();
        assert_eq!(rig.fail_gpu(0, cause).raised_after(1.0), ["gpu_unreadable"]);
        assert_eq!(rig.raised_after(298.0), ["gpu_unreadable"]);
        assert_eq!(rig.raised_after(2.0), ["gpu_unreadable!"]);
    }
}

#[test]
fn a_gpu_that_gives_neither_readings_nor_errors_is_unreadable_until_it_answers() {
    let mut rig = Rig::new();
    rig.run(1.0);
    rig.hung[0] = true;
    assert_eq!(rig.raised_after(10.0), NONE);
    assert_eq!(rig.raised_after(10.0), ["gpu_unreadable"]);
    rig.hung[0] = false;
    assert_eq!(rig.raised_after(31.0), NONE);
}

#[test]
fn a_gpu_that_never_opens_turns_critical_although_the_library_is_started_again_and_again() {
    let mut rig = Rig::new();
    for _ in 0..31 {
        rig.apply(Input::Driver(DriverRole::Main, DriverState::Up { version: None, gpus: 3 }))
            .run(1.0);
        rig.list(&["0", "1", ""]).run(9.0);
    }
    let anomalies = rig.events.iter().filter(|event| event.severity.is_some());
    let changes: Vec<_> =
        anomalies.map(|event| (event.kind, event.severity, event.raised)).collect();
    let raised = |severity| ("gpu_unreadable", Some(severity), true);
    assert_eq!(changes, [raised(Severity::Warning), raised(Severity::Critical)]);
    assert_eq!(rig.incident_after(0.0).unwrap(), "GPU 2 gpu_unreadable");

    let opened = rig.list(&["0", "1", "2"]).run(0.5).gpus.remove(2);
    assert_eq!((&*opened.info.uuid, opened.health()), ("2", Some(2)));
}

#[test]
fn a_known_gpu_that_will_not_open_is_unreadable_and_not_missing() {
    let mut rig = Rig::new();
    rig.run(1.0);
    assert_eq!(rig.list(&["0", ""]).raised_after(301.0), ["gpu_unreadable!"]);
    rig.restart_before_discovery(5.0, "boot").list(&["0", ""]).run(1.0);
    assert_eq!(rig.uncordon(false).unwrap(), "GPU 1 gpu_unreadable");
}

#[test]
fn gpus_that_all_fail_alike_stay_a_warning_while_the_kernel_is_silent() {
    let mut rig = Rig::new();
    rig.fail_gpu(0, ERROR).fail_gpu(1, ERROR);
    assert_eq!(rig.xid(event(), 31, 1).raised_after(900.0), ["gpu_unreadable"; 2]);
    assert_eq!(rig.xid(event(), 38, 1).raised_after(1.0), ["gpu_unreadable!"; 2]);
}

#[test]
fn gpus_that_all_fail_in_different_ways_turn_critical() {
    let mut rig = Rig::new();
    rig.fail_gpu(0, ERROR).fail_gpu(1, Unknown::Denied);
    assert_eq!(rig.raised_after(301.0), ["gpu_unreadable!"; 2]);
}

#[test]
fn a_stuck_call_is_a_warning_and_after_five_minutes_critical() {
    let mut rig = Rig::new();
    rig.hung[0] = true;
    assert_eq!(rig.apply(stuck("nvmlCall", Some(0))).raised_after(299.0), ["driver_stalled"]);
    assert_eq!(rig.raised_after(2.0), ["driver_stalled!"]);
    assert_eq!(rig.run(0.0).gpus[1].health(), Some(0));
}

#[test]
fn a_stuck_call_of_no_one_gpu_is_the_nodes_fault() {
    let mut rig = Rig::new();
    let snapshot = rig.apply(stuck("nvmlCall", None)).run(301.0);
    assert_eq!(snapshot.cordon.open_incident().unwrap().summary, "the node driver_stalled");
    assert!(snapshot.gpus.iter().all(|gpu| gpu.health() == Some(0)));
}

#[test]
fn a_stuck_call_for_profiling_counters_stays_a_warning() {
    assert_eq!(
        Rig::new().apply(stuck_in(DriverRole::Supplement, "dcgmCall", None)).raised_after(400.0),
        ["driver_stalled"]
    );
}

#[test]
fn a_stuck_call_during_a_pause_stays_a_warning() {
    let mut rig = Rig::new();
    rig.hung = [true; 4];
    rig.apply(stuck("nvmlCall", Some(0)))
        .apply(Input::Driver(DriverRole::Main, DriverState::Paused));
    assert_eq!(rig.raised_after(400.0), ["driver_stalled"]);
}

#[test]
fn an_hour_in_which_the_agent_was_stopped_counts_towards_nothing() {
    let mut rig = Rig::new();
    rig.set(1, Signal::FabricReady, 0.0).run(20.0);
    rig.fail_gpu(0, ERROR).run(1.0);
    rig.now += Duration::from_hours(1);
    assert_eq!(rig.raised_after(0.0), ["gpu_unreadable"]);
    assert_eq!(rig.raised_after(20.0), ["gpu_unreadable"]);
}

#[test]
fn a_missing_driver_drains_a_slurm_node_until_it_is_back_with_its_gpus() {
    let mut rig = Rig::new();
    rig.allocate(&[]).run(1.0);
    for _ in 0..2 {
        rig.hung = [true; 4];
        assert_eq!(rig.apply(driver_down()).raised_after(299.0), NONE);
        assert_eq!(rig.incident_after(2.0).unwrap(), "the node driver_down");
        rig.restart_before_discovery(5.0, "boot").allocate(&[]).run(1.0);
        assert!(rig.apply(driver_down()).run(1.0).cordon.open_incident().is_some());
        assert!(rig.uncordon(false).is_some(), "it is still there");
        assert!(rig.list(&["0", "1"]).incident_after(2.0).is_some(), "no GPU has answered");

        rig.hung = [false; 4];
        let cordon = rig.run(1.0).cordon;
        assert_eq!(cordon.incidents.last().unwrap().resolution.as_deref(), Some("recovered"));
        assert_eq!(rig.raised_after(0.0), NONE);
    }
}

#[test]
fn the_drivers_return_does_not_end_an_incident_that_has_another_cause() {
    let mut rig = Rig::new();
    rig.allocate(&[]);
    rig.hung = [true; 4];
    rig.apply(driver_down()).run(301.0);
    rig.xid(XidOrigin::GpuLog(address(0)), 79, 1);
    rig.hung = [false; 4];
    assert_eq!(rig.list(&["0", "1"]).raised_after(5.0), ["xid:79!"]);
    assert_eq!(rig.incident_after(0.0).unwrap(), "the node driver_down");
}

#[test]
fn a_missing_driver_is_a_warning_without_slurm() {
    let mut rig = Rig::new();
    rig.report(AllocationSource::Kubernetes, Coverage::Complete, &[]);
    rig.hung = [true; 4];
    assert_eq!(rig.apply(driver_down()).raised_after(301.0), ["driver_down"]);
}

#[test]
fn a_missing_driver_is_a_fault_only_if_the_node_should_have_gpus() {
    let mut rig = Rig::new();
    rig.hung = [true; 4];
    rig.engine = Rig::engine_before_discovery(Config::default(), "boot", EPOCH, Default::default());
    assert_eq!(rig.allocate(&[]).apply(driver_down()).raised_after(400.0), NONE);
    assert_eq!(rig.configure("health.expected_gpus = 2").raised_after(301.0), ["driver_down!"]);
}

#[test]
fn a_pause_is_not_a_missing_driver() {
    let mut rig = Rig::new();
    rig.allocate(&[]);
    rig.hung = [true; 4];
    assert_eq!(
        rig.apply(Input::Driver(DriverRole::Main, DriverState::Paused)).raised_after(400.0),
        NONE
    );
}

#[test]
fn a_missing_host_engine_is_not_a_missing_driver() {
    let mut rig = Rig::new();
    rig.allocate(&[]).hung = [true; 4];
    rig.configure("sampling.source = 'dcgm'").apply(driver_down());
    rig.apply(Input::Driver(DriverRole::Supplement, DriverState::Up { version: None, gpus: 2 }));
    assert_eq!(rig.raised_after(400.0), NONE);
}
