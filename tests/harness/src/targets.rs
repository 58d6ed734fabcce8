//! Judges a benchmark's figures against their targets.

use std::ops::RangeInclusive;
use std::process::ExitCode;

/// Prints each figure beside its target, and returns a failure if any target is missed.
///
/// Each entry holds the figure's name, its measured value, and the range that meets the target.
pub fn report_targets(targets: &[(&str, f64, RangeInclusive<f64>)]) -> ExitCode {
    let mut outcome = ExitCode::SUCCESS;
    for (name, value, target) in targets {
        if target.contains(value) {
            println!("{name}: {value:.3} (target {target:?}: met)");
        } else {
            println!("{name}: {value:.3} (target {target:?}: MISSED)");
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}
