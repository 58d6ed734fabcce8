//! An energy counter that jumps.

use super::*;

const START: f64 = 5e6;

fn metered() -> Rig {
    let mut rig = Rig::new();
    rig.set(0, Signal::PowerLimit, 700.0).set(0, Signal::Energy, START);
    rig.allocate(&[("a", &[0])]).run(period(Signal::PowerLimit));
    rig
}

/// The counter gains that much each second. Returns the most that was exported, less `START`.
fn draw(rig: &mut Rig, watts: f64, seconds: u32) -> f64 {
    let mut most: f64 = 0.0;
    for _ in 0..seconds {
        let joules = rig.readings[0][&Signal::Energy].unwrap() + watts;
        let exported = rig.set(0, Signal::Energy, joules).gpu_after(1.0).energy_joules;
        most = most.max(exported.unwrap_or(0.0));
    }
    most - START
}

fn billed(rig: &mut Rig) -> f64 {
    job(&rig.run(0.0), "a").totals.usage.joules.unwrap()
}

#[test]
fn a_draw_at_the_limit_counts_in_full() {
    let mut rig = metered();
    assert_eq!(draw(&mut rig, 700.0, 30), 21_000.0);
    assert_eq!(billed(&mut rig), 21_000.0);
    assert_eq!(rig.run(0.0).counters.discarded, 0);
}

#[test]
fn a_jump_is_neither_exported_nor_billed_also_after_a_restart() {
    let mut rig = metered();
    draw(&mut rig, 500.0, 10);
    assert!(draw(&mut rig, 26e6 / 12.0, 12) <= 5_000.0);
    assert_eq!(draw(&mut rig, 500.0, 10), 10_000.0);
    assert!((9_500.0..=10_000.0).contains(&billed(&mut rig)));
    assert_eq!(rig.run(0.0).counters.discarded, 12);
    assert_eq!(draw(rig.restart(1.0, "boot"), 500.0, 2), 11_000.0);
}

#[test]
fn one_wild_reading_leaves_no_trace() {
    let mut rig = metered();
    rig.set(0, Signal::Energy, 9e9).run(1.0);
    rig.set(0, Signal::Energy, START);
    assert_eq!(draw(&mut rig, 500.0, 10), 5_000.0);
    assert!(billed(&mut rig) <= 5_000.0);
}

#[test]
fn a_counter_that_catches_up_is_believed() {
    let mut rig = metered();
    rig.run(60.0);
    assert_eq!(draw(&mut rig, 60.0 * 700.0, 1), 42_000.0);
}

#[test]
fn a_counter_that_starts_again_is_believed() {
    let mut rig = metered();
    draw(&mut rig, 700.0, 1);
    assert_eq!(rig.set(0, Signal::Energy, 10.0).gpu_after(1.0).energy_joules, Some(10.0));
}
