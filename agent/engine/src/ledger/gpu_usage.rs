//! The sums in which GPU time, energy and cost are counted.

use std::ops::AddAssign;

use gpuwarden_model::ledger::{Amounts, add_known};

/// What a job or a team has used. Seconds are GPU-seconds, weighted by its share of each GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuUsage {
    pub active: f64,
    pub inactive: f64,
    pub unknown: f64,
    /// A part of `inactive`.
    pub idle: f64,
    /// `busy` and `joules` are `None` until they have been read.
    pub busy: Option<f64>,
    pub joules: Option<f64>,
    /// The cost of each of `states`, in that order. Costs are `None` if no price is set.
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

    /// That share of the usage, without its cost.
    pub(crate) fn times(self, share: f64) -> Self {
        Self {
            active: self.active * share,
            inactive: self.inactive * share,
            unknown: self.unknown * share,
            idle: self.idle * share,
            busy: self.busy.map(|seconds| seconds * share),
            joules: self.joules.map(|joules| joules * share),
            ..Self::default()
        }
    }

    pub(crate) fn priced(self, gpu_hour_price: Option<f64>) -> Self {
        let cost_of = |seconds: f64| gpu_hour_price.map(|price| seconds * price / 3_600.0);
        Self {
            cost: self.states().map(|(_, seconds)| cost_of(seconds)),
            idle_cost: cost_of(self.idle),
            ..self
        }
    }

    /// Without the idle seconds, which the ledger puts into the hours in which they lay.
    pub(crate) fn amounts(&self) -> Amounts {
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
        for (sum, cost) in self.cost.iter_mut().zip(more.cost) {
            add_known(sum, cost);
        }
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
