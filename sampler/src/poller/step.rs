//! Signals that are read together: the queries that can answer them, and when they are due.

use std::time::Duration;

use crate::Clock;
use crate::budget::{Demand, Pressure, QueryCost};
use crate::driver::Query;
use crate::signal::{SignalSet, Tier};

/// Each GPU's slow queries come this much before those of the one before it. That is a tick apart
/// within every second, and a second apart within every ten.
const STAGGER: Duration = Duration::from_millis(1_100);

pub(super) struct Step {
    pub(super) due_at: Duration,
    pub(super) tier: Tier,
    pub(super) signals: SignalSet,
    /// The preferred query, and then its fallbacks.
    pub(super) attempts: Vec<Attempt>,
    /// `None` before the first reading.
    pub(super) read_at: Option<Duration>,
    /// At the full rate, the step is made once in this many of its tier's periods.
    every: u8,
    slowdown: u8,
    tier_period: Duration,
    offset: Duration,
    cost: QueryCost,
}

pub(super) struct Attempt {
    /// The query's place among the GPU's.
    pub(super) query: usize,
    pub(super) signals: SignalSet,
    pub(super) unsupported: SignalSet,
}

impl Step {
    /// One step for each query and tier, with memory use first, ECC second and the fast tier third.
    /// The others keep the order of their queries.
    /// `place` tells this GPU from the others on the node.
    pub(super) fn plan(
        queries: &[Query],
        scope: SignalSet,
        interval: Duration,
        place: u32,
    ) -> Vec<Self> {
        let mut steps = Vec::new();
        let mut unplanned = scope;
        for query in queries {
            for tier in Tier::ALL {
                let signals = query.signals & tier.signals() & unplanned;
                if signals.is_empty() {
                    continue;
                }
                unplanned = unplanned - signals;
                steps.push(Self {
                    due_at: Duration::ZERO,
                    tier,
                    signals,
                    attempts: attempts(queries, signals),
                    read_at: None,
                    every: query.every,
                    slowdown: 1,
                    tier_period: tier.period(interval),
                    offset: if tier.is_slow() { STAGGER * place } else { Duration::ZERO },
                    cost: QueryCost::default(),
                });
            }
        }
        steps.sort_by_key(|step| {
            (step.tier != Tier::Memory, step.tier != Tier::Ecc, step.tier.is_slow())
        });
        steps
    }

    pub(super) fn is_vital(&self) -> bool {
        matches!(self.tier, Tier::Memory | Tier::Ecc)
    }

    /// The period, as a multiple of the tier's.
    pub(super) fn multiple(&self) -> u8 {
        self.every.saturating_mul(self.slowdown)
    }

    pub(super) fn full_rate_period(&self) -> Duration {
        self.tier_period * self.every.into()
    }

    pub(super) fn is_slowed(&self) -> bool {
        self.slowdown > 1
    }

    pub(super) fn demand(&self) -> Demand {
        Demand { load: self.cost.load, is_vital: self.is_vital() }
    }

    fn deadline_after(&self, time: Duration) -> Duration {
        let period = self.tier_period * self.multiple().into();
        Clock::next_deadline(time + self.offset, period) - self.offset
    }

    pub(super) fn finish(&mut self, began: Duration, ended: Duration) {
        self.cost.record(ended - began, self.full_rate_period());
        self.read_at = Some(ended);
        self.due_at = self.deadline_after(ended);
    }

    pub(super) fn slow_down(&mut self, pressure: Pressure) {
        let slowdown = pressure.slowdown(self.demand());
        if slowdown == self.slowdown {
            return;
        }
        self.slowdown = slowdown;
        // A reading is never later than its sample promised, and may come sooner.
        if let Some(read_at) = self.read_at {
            self.due_at = self.due_at.min(self.deadline_after(read_at));
        }
    }
}

fn attempts(queries: &[Query], signals: SignalSet) -> Vec<Attempt> {
    let attempt = |(place, query): (usize, &Query)| Attempt {
        query: place,
        signals: query.signals & signals,
        unsupported: SignalSet::default(),
    };
    let all = queries.iter().enumerate().map(attempt);
    all.filter(|attempt| !attempt.signals.is_empty()).collect()
}
