//! The ledger's account of the time in which the agent was down.

use proptest::prelude::*;

use super::*;

/// The seconds of that job, or of nobody, and how many of them are unknown.
fn held_and_unknown(rows: &[LedgerRow], job: Option<&str>) -> [f64; 2] {
    let mut sum = Amounts::default();
    for row in rows.iter().filter(|row| row.job_id.as_deref() == job) {
        sum.add(&row.amounts, 1.0);
    }
    [sum.seconds(), sum.unknown_seconds]
}

#[test]
fn a_job_that_outlasts_the_downtime_is_billed_for_it_as_unknown_time() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0])]).run(20.0);
    rig.restart(25.0, "boot").allocate(&[("a1", &[0])]).run(25.0);

    let rows = rig.ledger();
    assert_near(held_and_unknown(&rows, Some("a1")), [70.0, 25.0]);
    assert_near(held_and_unknown(&rows, None), [70.0, 25.0]);
    assert!(rows.iter().all(|row| row.job_id.is_none() || row.team.as_deref() == Some("a")));
}

#[test]
fn a_job_that_started_meanwhile_is_billed_from_its_start_and_one_that_ended_is_not() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0, 1])]).run(20.0);
    rig.details.started_at = Some(EPOCH + 50.0);
    rig.restart(40.0, "boot").allocate(&[("b2", &[0, 1])]).run(20.0);

    let rows = rig.ledger();
    assert_near([held_and_unknown(&rows, Some("a1"))[0] / 2.0], [20.0]);
    assert_near(held_and_unknown(&rows, Some("b2")).map(|both| both / 2.0), [30.0, 10.0]);
    assert_near([held_and_unknown(&rows, None)[1] / 2.0], [30.0]);
}

#[test]
fn a_sharer_pays_no_more_than_its_share_of_the_downtime() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0]), ("b2", &[0])]).run(20.0);
    rig.restart(100.0, "boot").allocate(&[("a1", &[0])]).run(10.0);
    assert_near(held_and_unknown(&rig.ledger(), Some("a1")), [70.0, 50.0]);
}

#[test]
fn the_downtime_of_an_upgrade_from_schema_2_is_billed_too() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0])]).run(20.0);
    let LedgerUpdate { open, carryover, .. } = rig.engine.take_ledger_update();
    let mut stored = serde_json::to_value(carryover).unwrap();
    stored.as_object_mut().unwrap().remove("handover").unwrap();
    let stored = (rig.engine.checkpoint(rig.now), serde_json::from_value(stored).unwrap());
    rig.engine = Rig::engine(rig.engine.config.clone(), "boot", EPOCH + 45.0, stored);
    rig.now = Duration::ZERO;
    rig.entries = open;

    rig.allocate(&[("a1", &[0])]).run(25.0);
    assert_near(held_and_unknown(&rig.ledger(), Some("a1")), [70.0, 25.0]);
}

#[test]
fn a_reboot_is_billed_to_nobody() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0])]).run(20.0);
    rig.restart(600.0, "another").allocate(&[("a1", &[0])]).run(10.0);
    assert_near(held_and_unknown(&rig.ledger(), Some("a1")), [30.0, 0.0]);
}

#[test]
fn a_long_downtime_goes_to_the_hours_in_which_it_lay() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0])]).run(10.0);
    rig.restart(9_000.0, "boot").allocate(&[("a1", &[0])]).run(10.0);

    let mut rows = rig.ledger();
    rows.retain(|row| row.job_id.is_some() && row.amounts.unknown_seconds > 100.0);
    let hours: Vec<f64> = rows.iter().map(|row| row.amounts.unknown_seconds).collect();
    assert_near(<[f64; 3]>::try_from(hours).unwrap(), [3_590.0, 3_600.0, 1_810.0]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Some runs end before the scheduler has answered.
    #[test]
    fn however_the_agent_stops_and_starts_every_second_is_in_one_row(
        runs in proptest::collection::vec((1..8_u8, 0..200_u8, any::<bool>()), 1..6),
    ) {
        let mut rig = Rig::new();
        rig.allocate(&[("a1", &[0])]).run(5.0);
        let mut elapsed = 5.0;
        let mut down = 0.0;
        for (length, downtime, is_answered) in runs.into_iter().chain([(10, 1, true)]) {
            rig.restart(downtime.into(), "boot").apply(Input::Allocations(Allocations::awaited()));
            rig.run(0.0);
            if is_answered {
                rig.allocate(&[("a1", &[0])]);
            }
            rig.run(length.into());
            elapsed += f64::from(length) + f64::from(downtime);
            down += f64::from(downtime);
        }
        let rows = rig.ledger();
        let total: f64 = rows.iter().map(|row| row.amounts.seconds()).sum();
        prop_assert!((total - 2.0 * elapsed).abs() <= 1.0, "{total} in {elapsed} s");
        prop_assert!(held_and_unknown(&rows, Some("a1"))[1] >= down - 1e-3);
    }
}
