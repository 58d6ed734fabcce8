//! What time and energy are counted in.

use std::ops::AddAssign;
use std::time::Duration;

use gpuwarden_model::ledger::{Amounts, add_known};

/// A job's or a team's. Seconds are GPU-seconds, weighted by its share.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuUsage {
    pub active: f64,
    pub inactive: f64,
    pub unknown: f64,
    /// A part of `inactive`.
    pub idle: f64,
    /// These two are `None` until they have been read.
    pub busy: Option<f64>,
    pub joules: Option<f64>,
    /// Of each of `states`, and of `idle`. `None` with no price.
    pub cost: [Option<f64>; 3],
    pub idle_cost: Option<f64>,
}

impl GpuUsage {
    pub fn states(&self) -> [(&'static str, f64); 3] {
        [("active", self.active), ("inactive", self.inactive), ("unknown", self.unknown)]
    }

    pub fn held(&self) -> f64 {
        self.active + self.inactive + self.unknown
    }

    pub(super) fn times(self, share: f64) -> Self {
        let [active, inactive, unknown, idle] =
            [self.active, self.inactive, self.unknown, self.idle].map(|own| own * share);
        let [busy, joules] = [self.busy, self.joules].map(|own| own.map(|own| own * share));
        Self { active, inactive, unknown, idle, busy, joules, ..Self::default() }
    }

    pub(super) fn priced(self, gpu_hour: Option<f64>) -> Self {
        let cost = |seconds: f64| Some(seconds * gpu_hour? / 3_600.0);
        Self {
            cost: self.states().map(|(_, seconds)| cost(seconds)),
            idle_cost: cost(self.idle),
            ..self
        }
    }

    /// Without the idle seconds, which the ledger puts into the hours in which they lay.
    pub(super) fn amounts(&self) -> Amounts {
        Amounts {
            active_seconds: self.active,
            inactive_seconds: self.inactive,
            unknown_seconds: self.unknown,
            busy_seconds: self.busy,
            energy_joules: self.joules,
            ..Amounts::default()
        }
    }
}

impl AddAssign for GpuUsage {
    fn add_assign(&mut self, more: Self) {
        self.active += more.active;
        self.inactive += more.inactive;
        self.unknown += more.unknown;
        self.idle += more.idle;
        add_known(&mut self.busy, more.busy);
        add_known(&mut self.joules, more.joules);
        add_known(&mut self.idle_cost, more.idle_cost);
        self.cost.iter_mut().zip(more.cost).for_each(|(sum, more)| add_known(sum, more));
    }
}

/// Every second of one GPU since it was found. MIG instances count by their slices.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuTime {
    pub active: f64,
    pub inactive: f64,
    pub unallocated: f64,
    pub unhealthy: f64,
    pub unknown: f64,
    /// A part of `inactive`.
    pub idle: f64,
}

impl GpuTime {
    pub fn states(&self) -> [(&'static str, f64); 5] {
        let Self { active, inactive, unallocated, unhealthy, unknown, .. } = *self;
        [
            ("active", active),
            ("inactive", inactive),
            ("unallocated", unallocated),
            ("unhealthy", unhealthy),
            ("unknown", unknown),
        ]
    }
}

/// Holds a stretch's inactive seconds back until it is long enough to count as idle.
#[derive(Default)]
pub(crate) struct IdleCredit {
    pub(crate) stretch: Duration,
    pub(crate) pending: f64,
}

impl IdleCredit {
    /// Returns the seconds that count as idle now.
    pub(crate) fn add(&mut self, seconds: f64, stretch: Duration, after: Duration) -> f64 {
        if stretch < std::mem::replace(&mut self.stretch, stretch) {
            self.pending = 0.0;
        }
        // Bursts can come so often that the stretch is never seen to fall.
        self.pending = (self.pending + seconds).min(stretch.as_secs_f64());
        if stretch >= after { std::mem::take(&mut self.pending) } else { 0.0 }
    }
}
