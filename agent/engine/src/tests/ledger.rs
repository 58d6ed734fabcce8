//! The ledger's rows and their prices. `EPOCH` is on the hour.

use super::*;

impl Rig {
    pub(super) fn ledger(&mut self) -> Vec<LedgerRow> {
        let LedgerUpdate { closed, open, .. } = self.engine.take_ledger_update();
        self.entries.extend(closed);
        [self.entries.clone(), open].concat()
    }

    /// The hour ends after that long.
    fn near_the_hour(seconds: f64) -> Self {
        let mut rig = Self::new();
        rig.restart(3_600.0 - seconds, "boot");
        rig
    }
}

/// Of job a1, in the first hour and in the second.
fn by_hour(entries: &[LedgerRow], of: fn(&Amounts) -> f64) -> [f64; 2] {
    let own = || entries.iter().filter(|own| own.job_id.as_deref() == Some("a1"));
    [false, true].map(|is_late| {
        own()
            .filter(|own| (own.ended_at >= EPOCH + 3_600.0) == is_late)
            .map(|own| of(&own.amounts))
            .sum()
    })
}

#[test]
fn a_stretch_is_credited_whole_to_the_hours_in_which_it_lay_and_a_broken_one_to_none() {
    for (rest, expected) in [(70.0, [20.0, 50.0]), (50.0, [0.0, 0.0])] {
        let mut rig = Rig::near_the_hour(30.0);
        rig.allocate(&[("a1", &[0])]).set(0, Signal::Utilization, 1.0).run(10.0);
        rig.set(0, Signal::Utilization, 0.0).run(rest);
        rig.set(0, Signal::Utilization, 1.0).run(5.0);
        let entries = rig.ledger();
        assert_near(by_hour(&entries, Amounts::seconds), [30.0, rest - 15.0]);
        assert_near(by_hour(&entries, |own| own.idle_seconds), expected);

        rig.set(0, Signal::Utilization, 0.0).run(65.0);
        assert_near(
            by_hour(&rig.ledger(), |own| own.idle_seconds),
            [expected[0], expected[1] + 65.0],
        );
    }
}

#[test]
fn a_stretch_across_restarts_is_credited_once_also_on_the_unused_gpu_of_a_busy_job() {
    let mut rig = Rig::near_the_hour(20.0);
    rig.set(1, Signal::Utilization, 1.0);
    for _ in 0..4 {
        rig.allocate(&[("a1", &[0, 1])]).run(25.0);
        rig.restart(0.0, "boot");
    }
    let entries = rig.ledger();
    assert_near(
        by_hour(&entries, |own| own.idle_seconds),
        by_hour(&entries, Amounts::seconds).map(|own| own / 2.0),
    );
    let ids: std::collections::BTreeSet<_> = entries.iter().map(|own| &own.id).collect();
    assert_eq!(ids.len(), entries.len());
}

#[test]
fn every_second_and_joule_is_in_one_row_and_a_job_of_one_step_has_its_own() {
    let mut rig = Rig::new();
    rig.lack_energy().allocate(&[]).run(10.0);
    rig.allocate(&[("a1", &[0])]).run(0.5);
    rig.allocate(&[("b1", &[0]), ("c1", &[0])]).run(20.0);
    rig.allocate(&[]).run(10.0);
    let entries = rig.ledger();
    let sum = |job: Option<&str>, of: fn(&Amounts) -> f64| {
        entries
            .iter()
            .filter(|own| own.job_id.as_deref() == job)
            .map(|own| of(&own.amounts))
            .sum::<f64>()
    };
    let owners = [Some("a1"), Some("b1"), Some("c1"), None];
    assert_eq!(owners.map(|own| sum(own, Amounts::seconds)), [0.5, 10.0, 10.0, 59.5]);
    // Two GPUs at 100 W, from the first reading of energy after one second.
    let joules: f64 = owners.map(|own| sum(own, |own| own.energy_joules.unwrap())).iter().sum();
    assert!((joules - 7_900.0).abs() < 1e-6, "{joules}");
}

#[test]
fn an_instance_costs_its_share_and_a_new_price_is_not_applied_to_the_past() {
    let mut rig = Rig::new();
    rig.details.qos = Some("low".into());
    rig.configure("cost = { gpu_hour.H100 = 7200, factor.'qos:low' = 0.5 }");
    rig.divide(&[(2, "MIG-a")]).allocate(&[("a1", &[3])]).run(70.0);
    let snapshot = rig.configure("cost.gpu_hour.H100 = 36000").run(35.0);
    let entries = rig.ledger();
    let own = entries.iter().filter(|own| own.job_id.is_some());
    let costs: Vec<_> =
        own.map(|own| own.amounts.seconds() * own.gpu_hour_price.unwrap() / 3_600.0).collect();
    assert_near(costs.try_into().unwrap(), [20.0, 100.0]);
    assert_near([job(&snapshot, "a1").totals.usage.cost.iter().flatten().sum()], [120.0]);
    assert_eq!(
        job(&rig.configure("").allocate(&[("b1", &[1])]).run(5.0), "b1").totals.usage.cost,
        [None; 3]
    );
}
