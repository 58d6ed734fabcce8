//! The engine, the reaper and the ledger together, against a simulation that knows the truth.

#[path = "../benches/simulation/mod.rs"]
mod simulation;

use std::time::Duration;

use self::simulation::simulate;

/// `benches/run month` runs a month of it, with the default limit.
#[test]
fn over_hours_of_mixed_jobs_only_the_idle_ones_end_and_the_ledger_holds_the_truth() {
    let outcome = simulate(1, Duration::from_hours(4), Duration::from_mins(3));
    assert_eq!((outcome.wrongly_ended, outcome.missed), (0, 0), "{outcome:#?}");
    assert!(
        outcome.jobs.len() == 9 && outcome.ended > 5 && outcome.woke_in_grace > 0,
        "{outcome:#?}"
    );
    assert_eq!(outcome.jobs_in_ledger as u32, outcome.jobs.values().sum::<u32>());
    // Each job's first and last step weigh twenty times what they do at the default limit.
    assert!(outcome.errors().iter().all(|&(_, error)| error < 0.005), "{outcome:#?}");
    assert!(!outcome.sampler_wrongly_ended.is_empty() && outcome.sampler_idle > outcome.truth.idle);
}
