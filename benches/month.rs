//! A simulated month of mixed jobs on four GPUs, with the default limit and grace.

mod simulation;

use std::process::ExitCode;
use std::time::Duration;

use gpuwarden_harness::report_targets;

use self::simulation::simulate;

fn main() -> ExitCode {
    let outcome = simulate(1, Duration::from_hours(30 * 24), Duration::from_hours(1));
    println!("A simulation, in GPU-seconds: {outcome:#?}");
    let jobs = f64::from(outcome.job_count());
    let mut targets = vec![
        ("working jobs ended", outcome.wrongly_ended.into(), 0.0..=0.0),
        ("idle jobs left", outcome.missed.into(), 0.0..=0.0),
        ("idle jobs ended", outcome.ended.into(), 1.0..=jobs),
        ("jobs in the ledger", outcome.jobs_in_ledger as f64, jobs..=jobs),
    ];
    let errors =
        outcome.errors().map(|(name, error)| (format!("error of {name}, in %"), 100.0 * error));
    targets.extend(errors.iter().map(|(name, error)| (&**name, *error, 0.0..=0.1)));
    report_targets(&targets)
}
