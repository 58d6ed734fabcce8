//! The idle clock of a GPU.

use super::*;

#[test]
fn a_gpu_is_idle_after_unbroken_inactivity_and_one_sample_ends_it() {
    let mut rig = Rig::new();
    assert_eq!(
        tenths(rig.set(0, Signal::Utilization, 0.009).gpu_after(60.0).idleness),
        Some((false, 599))
    );
    assert_eq!(tenths(rig.gpu_after(0.1).idleness), Some((true, 600)));
    rig.set(0, Signal::Utilization, 0.01).run(0.1);
    assert_eq!(
        tenths(rig.set(0, Signal::Utilization, 0.0).gpu_after(0.1).idleness),
        Some((false, 0))
    );

    let first =
        |event: &&FlagChange| matches!(&event.subject, FlagSubject::Gpu(gpu, _) if gpu.index == 0);
    let flags: Vec<_> = rig
        .events
        .iter()
        .filter(first)
        .map(|change| (change.kind, change.raised, change.at))
        .collect();
    assert_eq!(flags, [("idle", true, TICK * 601), ("idle", false, TICK * 602)]);
}

#[test]
fn a_gpu_that_works_briefly_every_few_seconds_is_never_idle() {
    let mut rig = Rig::new();
    rig.set(1, Signal::Utilization, 1.0);
    for _ in 0..100 {
        rig.set(0, Signal::Utilization, 1.0).run(0.2);
        assert_eq!(
            tenths(rig.set(0, Signal::Utilization, 0.0).gpu_after(4.8).idleness),
            Some((false, 47))
        );
    }
    assert_eq!(rig.events, []);
}

#[test]
fn video_work_alone_is_activity() {
    for signal in [Signal::Encoder, Signal::Decoder] {
        assert_eq!(
            tenths(Rig::new().set(0, signal, 0.3).gpu_after(90.5).idleness),
            Some((false, 0))
        );
    }
}

#[test]
fn unreadable_utilization_is_neither_idle_nor_zero() {
    let mut rig = Rig::new();
    rig.set(1, Signal::Utilization, 1.0).set(0, Signal::Encoder, 0.0);
    let gpu = rig.fail(0, Signal::Utilization, Unknown::Unsupported).gpu_after(300.0);
    assert!(gpu.up);
    assert_eq!(gpu.idleness, None);
    assert_eq!(gpu.busy_seconds, None);
    assert_eq!(gpu.utilization_window.map(drop), None);
    assert_eq!(rig.events, []);
}

#[test]
fn unknown_time_stops_the_clock_and_over_two_minutes_restarts_it() {
    for (blind_for, expected) in [(0.9, 410), (2.0, 400), (119.0, 400), (121.0, 100)] {
        for by_hanging in [true, false] {
            let mut rig = Rig::new();
            rig.run(30.1);
            rig.hung[0] = by_hanging;
            let blind = rig.fail(0, Signal::Utilization, Unknown::Error(999)).gpu_after(blind_for);
            assert!(blind.idleness.is_none() || blind_for < 1.0);
            rig.hung[0] = false;
            let gpu = rig.set(0, Signal::Utilization, 0.0).gpu_after(10.1);
            assert_eq!(tenths(gpu.idleness), Some((false, expected)), "blind for {blind_for} s");
        }
    }
}
