//! A sampler's settings.

use std::sync::Arc;
use std::time::Duration;

use crate::{Connector, Fields};

/// What to sample, and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where samples come from.
    pub connector: Arc<dyn Connector>,
    /// The time between ticks.
    pub interval: Duration,
    /// The share of the wall clock that one GPU's calls to the driver may take.
    pub driver_budget: f64,
    /// A GPU has failed once the kernel has answered only with errors for this long.
    pub give_up_after: Duration,
    /// Leave the driver alone until [`Sampler::resume`](crate::Sampler::resume).
    pub paused: bool,
    /// What is read beside the signals. Nothing is, until some fields are wanted.
    pub fields: Fields,
}

impl Options {
    /// Everything that the driver has, within a budget of 5%.
    pub fn new(connector: Arc<dyn Connector>, interval: Duration) -> Self {
        Self {
            connector,
            interval,
            driver_budget: 0.05,
            give_up_after: Duration::from_secs(5),
            paused: false,
            fields: Fields::default(),
        }
    }
}
