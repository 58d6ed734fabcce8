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
            (0..90)
                .for_each(|second| _ = rig.set(0, signal, per_second * f64::from(second)).run(1.0));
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

#[test]
fn a_supplement_fills_gaps_but_neither_counts_time_twice_nor_keeps_a_gpu_up() {
    let mut rig = Rig::new();
    rig.fail(0, Signal::GraphicsActive, Unknown::Unsupported);
    let second = |rig: &mut Rig| {
        let mut sample = Sample::default();
        sample.at = rig.now.saturating_sub(4 * TICK);
        sample.readings.set(Signal::GraphicsActive, Ok(0.001));
        rig.engine.apply(Input::Sample { key: "0", role: DriverRole::Supplement, sample: &sample });
        rig.gpu_after(1.0)
    };
    let gpu = (0..10).map(|_| second(&mut rig)).last().unwrap();
    assert_eq!(
        (gpu.readings.value(Signal::GraphicsActive), tenths(gpu.idleness)),
        (Some(0.001), Some((false, 99)))
    );
    rig.hung[0] = true;
    assert!(!(0..6).map(|_| second(&mut rig)).last().unwrap().up);
}

#[test]
fn a_pause_raises_nothing_and_is_unknown_time() {
    let mut rig = Rig::new();
    rig.set(0, Signal::EccCorrected, 900.0).run(50.1);
    rig.engine.apply(Input::Driver(DriverRole::Main, DriverState::Paused));
    rig.hung = [true; 4];
    let paused = rig.gpu_after(60.0);
    assert_eq!((paused.up, paused.idleness, paused.health()), (false, None, None));

    rig.engine.apply(Input::Driver(DriverRole::Main, DriverState::Up { version: None, gpus: 2 }));
    rig.hung = [false; 4];
    assert_eq!(
        tenths(rig.set(0, Signal::EccCorrected, 0.0).gpu_after(5.1).idleness),
        Some((false, 550))
    );
    assert_eq!(rig.events, []);
}
