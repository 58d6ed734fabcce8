//! Made-up jobs, each of which knows the truth about itself. Time is in ticks of 100 ms.

use std::ops::Range;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkloadKind {
    /// From two seconds to a minute.
    Short,
    Steady,
    /// Steady on its first GPU, and nothing on any other.
    Lopsided,
    /// 300 ms of work every 2 to 10 s.
    Bursty,
    /// A few seconds of work now and then, always within its limit.
    Sparse,
    /// One pause, which may end before its warning, within its grace or too late.
    Pausing,
    /// Asks for three times the limit, and pauses for twice.
    Patient,
    /// Works, and then never again.
    Abandoned,
    /// Steady, but its GPUs cannot be read for twice the limit.
    Unreadable,
}

use WorkloadKind::*;

const KINDS: [WorkloadKind; 9] =
    [Short, Steady, Lopsided, Bursty, Sparse, Pausing, Patient, Abandoned, Unreadable];

pub(super) struct Workload {
    pub(super) kind: WorkloadKind,
    pub(super) length: u64,
    /// The idle limit of a job that asks for none.
    default_limit: u64,
    /// The ages at which it pauses, or at which its GPUs cannot be read.
    pause: Range<u64>,
    next_burst: Range<u64>,
    burst_period: u64,
    /// Its utilization while it works.
    load: f64,
}

impl Workload {
    pub(super) fn random(rng: &mut Rng, limit: u64) -> Self {
        let kind = KINDS[rng.usize(..KINDS.len())];
        let pause_start = rng.u64(limit / 10..limit);
        let (length, pause_length) = match kind {
            Short => (rng.u64(20..600), 0),
            Pausing => (4 * limit, rng.u64(limit / 2..3 * limit / 2)),
            Patient | Unreadable => (4 * limit, 2 * limit),
            Abandoned => (8 * limit, 8 * limit),
            Steady | Lopsided | Bursty | Sparse => (rng.u64(limit / 2..6 * limit), 0),
        };
        Self {
            kind,
            length,
            default_limit: limit,
            pause: pause_start..pause_start + pause_length,
            next_burst: 0..0,
            burst_period: rng.u64(20..100),
            load: 0.2 + 0.8 * rng.f64(),
        }
    }

    pub(super) fn limit(&self) -> u64 {
        if self.kind == Patient { 3 * self.default_limit } else { self.default_limit }
    }

    pub(super) fn is_readable(&self, age: u64) -> bool {
        self.kind != Unreadable || !self.pause.contains(&age)
    }

    /// The utilization of its first GPU and of any other. Call it once for each tick.
    pub(super) fn utilization(&mut self, age: u64, rng: &mut Rng) -> [f64; 2] {
        if age >= self.next_burst.end {
            self.plan_burst(age, rng);
        }
        let is_working = match self.kind {
            Bursty | Sparse => self.next_burst.contains(&age),
            Unreadable => true,
            Short | Steady | Lopsided | Pausing | Patient | Abandoned => !self.pause.contains(&age),
        };
        let first = if is_working { self.load } else { 0.0 };
        let other = if self.kind == Lopsided { 0.0 } else { first };
        [first, other]
    }

    fn plan_burst(&mut self, age: u64, rng: &mut Rng) {
        if self.kind == Bursty {
            let start = age + self.burst_period + rng.u64(..10) - 5;
            self.next_burst = start..start + 3;
        } else if self.kind == Sparse {
            let start = age + rng.u64(self.default_limit / 20..self.default_limit / 2);
            self.next_burst = start..start + rng.u64(10..100);
        }
    }
}
