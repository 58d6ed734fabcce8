//! Which signals show that a GPU is working.

use super::*;

#[test]
fn any_one_engine_keeps_a_gpu_active_although_utilization_is_zero() {
    for signal in
        [Signal::GraphicsActive, Signal::SmActive, Signal::TensorActive, Signal::DramActive]
    {
        assert_eq!(
            tenths(Rig::new().set(0, signal, 0.02).gpu_after(90.0).idleness),
            Some((false, 0))
        );
        assert!(Rig::new().set(0, signal, 0.005).gpu_after(90.0).idleness.unwrap().idle);
    }
}

#[test]
fn traffic_over_ten_megabytes_a_second_is_activity() {
    for &signal in Signal::TRAFFIC {
        for (per_second, idle) in [(9e6, true), (11e6, false)] {
            let mut rig = Rig::new();
            for second in 0..90 {
                rig.set(0, signal, per_second * f64::from(second)).run(1.0);
            }
            assert_eq!(rig.gpu_after(0.1).idleness.unwrap().idle, idle, "{signal:?}");
        }
    }
}

#[test]
fn traffic_totals_never_fall_when_the_gpu_is_opened_anew() {
    let mut rig = Rig::new();
    let totals = [0.0, 70.0, 0.0, 5.0].map(|count| {
        rig.set(0, Signal::PcieRx, count).gpu_after(1.0).readings.value(Signal::PcieRx)
    });
    assert_eq!(totals, [0.0, 70.0, 70.0, 75.0].map(Some));
}

/// The first GPU after that many seconds, in each of which a second library reads `GraphicsActive`.
fn gpu_after_supplement(rig: &mut Rig, seconds: u32) -> GpuSnapshot {
    rig.fail(0, Signal::GraphicsActive, Unknown::Unsupported);
    for _ in 0..seconds {
        let mut sample = Sample { at: rig.now.saturating_sub(4 * TICK), ..Sample::default() };
        sample.readings.set(Signal::GraphicsActive, Ok(0.001));
        rig.engine.apply(Input::Sample {
            key: &GpuKey::board("0"),
            role: DriverRole::Supplement,
            sample: &sample,
        });
        rig.run(1.0);
    }
    rig.gpu_after(0.0)
}

#[test]
fn a_supplement_fills_gaps_and_counts_no_time_twice() {
    let gpu = gpu_after_supplement(&mut Rig::new(), 10);
    assert_eq!(gpu.readings.value(Signal::GraphicsActive), Some(0.001));
    assert_eq!(tenths(gpu.idleness), Some((false, 99)));
}

#[test]
fn a_supplement_does_not_keep_a_hung_gpu_up() {
    let mut rig = Rig::new();
    gpu_after_supplement(&mut rig, 10);
    rig.hung[0] = true;
    assert!(!gpu_after_supplement(&mut rig, 6).up);
}

#[test]
fn a_pause_raises_nothing_and_is_unknown_time() {
    let mut rig = Rig::new();
    rig.set(0, Signal::EccCorrected, 900.0).run(50.1);
    rig.engine.apply(Input::Driver(DriverRole::Main, DriverState::Paused));
    rig.hung = [true; 4];
    let paused = rig.gpu_after(60.0);
    assert!(!paused.up);
    assert_eq!(paused.idleness, None);
    assert_eq!(paused.health(), None);

    rig.engine.apply(Input::Driver(DriverRole::Main, DriverState::Up { version: None, gpus: 2 }));
    rig.hung = [false; 4];
    assert_eq!(
        tenths(rig.set(0, Signal::EccCorrected, 0.0).gpu_after(5.1).idleness),
        Some((false, 550))
    );
    assert_eq!(rig.events, []);
}
