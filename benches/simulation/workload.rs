//! Made-up jobs, each of which knows the truth about itself. Time is in ticks of 100 ms.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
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

use Kind::*;

const KINDS: [Kind; 9] =
    [Short, Steady, Lopsided, Bursty, Sparse, Pausing, Patient, Abandoned, Unreadable];

pub(super) struct Workload {
    pub(super) kind: Kind,
    pub(super) length: u64,
    /// The usual one.
    limit: u64,
    pause: std::ops::Range<u64>,
    burst: std::ops::Range<u64>,
    period: u64,
    load: f64,
}

impl Workload {
    pub(super) fn draw(rng: &mut Rng, limit: u64) -> Self {
        let (kind, start) = (KINDS[rng.usize(..KINDS.len())], rng.u64(limit / 10..limit));
        let (length, pause) = match kind {
            Short => (rng.u64(20..600), 0),
            Pausing => (4 * limit, rng.u64(limit / 2..3 * limit / 2)),
            Patient | Unreadable => (4 * limit, 2 * limit),
            Abandoned => (8 * limit, 8 * limit),
            _ => (rng.u64(limit / 2..6 * limit), 0),
        };
        let (period, load) = (rng.u64(20..100), 0.2 + 0.8 * rng.f64());
        Self { kind, length, limit, pause: start..start + pause, burst: 0..0, period, load }
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit * if self.kind == Patient { 3 } else { 1 }
    }

    pub(super) fn is_readable(&self, age: u64) -> bool {
        self.kind != Unreadable || !self.pause.contains(&age)
    }

    /// The utilization of its first GPU and of any other. Call it once for each tick.
    pub(super) fn load(&mut self, age: u64, rng: &mut Rng) -> [f64; 2] {
        if age >= self.burst.end && matches!(self.kind, Bursty | Sparse) {
            let (wait, length) = match self.kind {
                Bursty => (self.period + rng.u64(..10) - 5, 3),
                _ => (rng.u64(self.limit / 20..self.limit / 2), rng.u64(10..100)),
            };
            self.burst = age + wait..age + wait + length;
        }
        let works = match self.kind {
            Bursty | Sparse => self.burst.contains(&age),
            _ => self.kind == Unreadable || !self.pause.contains(&age),
        };
        let load = if works { self.load } else { 0.0 };
        [load, if self.kind == Lopsided { 0.0 } else { load }]
    }
}
