//! Windows, totals, and what becomes of readings that fail or go stale.

use super::*;

#[test]
fn a_spike_of_200_ms_is_the_maximum_for_a_whole_window() {
    let mut rig = Rig::new();
    rig.run(5.0);
    rig.set(0, Signal::Power, 700.0).run(0.2);
    rig.set(0, Signal::Power, 100.0);
    for _ in 0..120 {
        let window = rig.gpu_after(0.5).power_window.unwrap().stats().unwrap();
        assert_eq!((window.min, window.p95, window.max), (100.0, 100.0, 700.0));
    }
    assert_eq!(rig.gpu_after(0.1).power_window.unwrap().stats().unwrap().max, 100.0);
}

#[test]
fn busy_seconds_weigh_by_time_and_leave_out_gaps() {
    let mut rig = Rig::new();
    rig.set(0, Signal::Utilization, 0.5).run(10.1);
    rig.hung[0] = true;
    rig.run(0.9);
    rig.hung[0] = false;
    assert!((rig.gpu_after(0.1).busy_seconds.unwrap() - 5.5).abs() < 1e-9);
    rig.hung[0] = true;
    rig.run(30.0);
    rig.hung[0] = false;
    assert!((rig.gpu_after(0.1).busy_seconds.unwrap() - 5.5).abs() < 1e-9);
}

#[test]
fn a_silent_gpu_stays_listed_with_no_values() {
    let mut rig = Rig::new();
    rig.set(0, Signal::PowerLimit, 700.0).run(10.0);
    rig.hung[0] = true;
    assert!(rig.gpu_after(5.1).up);
    let snapshot = rig.run(0.1);
    let gpu = &snapshot.gpus[0];
    assert_eq!((gpu.up, snapshot.gpus[1].up, gpu.sample_age), (false, true, Some(TICK * 52)));
    assert_eq!(gpu.readings.iter().count(), 0);
    assert_eq!(
        (gpu.power_window.as_ref().map(drop), gpu.busy_seconds, gpu.idleness, gpu.health()),
        (None, None, None, None)
    );
}

#[test]
fn a_gpu_whose_every_call_fails_is_down() {
    let mut rig = Rig::new();
    rig.run(1.0);
    for signal in [Signal::Utilization, Signal::Power, Signal::ComputeProcesses] {
        rig.fail(0, signal, Unknown::Error(999));
    }
    let snapshot = rig.run(6.0);
    assert_eq!((snapshot.gpus[0].up, snapshot.counters.drivers[0].errors), (false, 60 + 60 + 6));
}

#[test]
fn a_failed_reading_goes_at_once_and_takes_only_its_own_series() {
    let mut rig = Rig::new();
    rig.run(1.0);
    let gpu = rig.fail(0, Signal::Power, Unknown::Denied).gpu_after(0.1);
    assert_eq!(
        (gpu.readings.get(Signal::Power), gpu.power_window.as_ref().map(drop)),
        (Some(Err(Unknown::Denied)), None)
    );
    assert!(gpu.up && gpu.utilization_window.is_some());
}

#[test]
fn counters_that_the_driver_lacks_are_integrated() {
    let mut rig = Rig::new();
    rig.fail(0, Signal::Energy, Unknown::Unsupported).fail(
        0,
        Signal::HwThermalTime,
        Unknown::Unsupported,
    );
    let gpu =
        rig.set(0, Signal::ThrottleReasons, 72.0).set(0, Signal::PowerCapTime, 7.0).gpu_after(11.0);
    assert!((gpu.energy_joules.unwrap() - 1090.0).abs() < 1e-6);
    let throttled: Vec<_> =
        gpu.throttle_seconds.iter().map(|(why, time)| (why.name(), *time)).collect();
    assert_eq!(throttled, [("power_cap", 7.0), ("hw_slowdown", 10.0), ("hw_thermal", 10.0)]);
}

#[test]
fn our_integral_never_stands_in_for_a_counter_that_the_driver_had() {
    let mut rig = Rig::new();
    assert_eq!(rig.set(0, Signal::Energy, 5e6).gpu_after(1.0).energy_joules, Some(5e6));
    assert_eq!(
        rig.fail(0, Signal::Energy, Unknown::Unsupported).gpu_after(1.0).energy_joules,
        None
    );
}
