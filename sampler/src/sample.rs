//! The fixed-size value that travels from the sampler's threads to the engine.

use std::time::Duration;

use crate::{Pace, Readings};

/// What one GPU or MIG instance answered at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// When, on the sampler's [`Clock`](crate::Clock) or the trace's.
    pub at: Duration,
    /// The signals that were due.
    pub readings: Readings,
    /// The time that the driver took to answer.
    pub driver_time: Duration,
    /// How often the signals are being read.
    pub pace: Pace,
}
