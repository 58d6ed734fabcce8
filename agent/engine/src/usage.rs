//! Readings integrated over time: busy seconds, traffic, and the counters that an older GPU lacks.

use std::time::Duration;

use gpuwarden_config::MAX_ACTIVITY_GAP;
use gpuwarden_sampler::{Readings, Sample, Signal, ThrottleReason, Unknown};

use super::DriverRole;
use super::latest::Latest;

/// The longest step between two readings that is not a gap.
pub fn reach(interval: Duration) -> Duration {
    MAX_ACTIVITY_GAP.max(interval + interval / 4)
}

/// The area under a signal, by the trapezoid rule. Gaps add nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Integral {
    last: Option<(Duration, f64)>,
    /// `None` before the first reading.
    pub(super) total: Option<f64>,
}

impl Integral {
    fn add(&mut self, at: Duration, value: Option<f64>, reach: Duration) {
        let Some(value) = value else { return };
        let total = self.total.get_or_insert(0.0);
        if let Some((then, before)) = self.last.replace((at, value))
            && at.saturating_sub(then) <= reach
        {
            *total += (before + value) / 2.0 * at.saturating_sub(then).as_secs_f64();
        }
    }
}

/// The sampler's count of bytes starts again whenever the GPU is opened. This one does not.
#[derive(Clone, Copy, Default)]
struct Traffic {
    /// By role, since each source counts from its own zero.
    last: [Option<(Duration, f64)>; 2],
    total: f64,
    per_second: Option<f64>,
}

impl Traffic {
    fn add(&mut self, at: Duration, count: f64, role: DriverRole) {
        let last = std::mem::take(&mut self.last)[role as usize];
        self.last[role as usize] = Some((at, count));
        let last = last.filter(|&(then, before)| then < at && before <= count);
        self.total += last.map_or(0.0, |(_, before)| count - before);
        self.per_second = last.map(|(then, before)| (count - before) / (at - then).as_secs_f64());
    }
}

/// A GPU waits from when its utilization falls below the first of these until it reaches the second.
const WAITING: std::ops::Range<f64> = 0.1..0.5;

/// How a GPU has alternated between work and waiting.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rhythm {
    pub(super) waiting_seconds: f64,
    pub(super) bursts: f64,
}

#[derive(Default)]
pub(super) struct Usage {
    waiting: Integral,
    is_waiting: bool,
    bursts: f64,
    traffic: [Traffic; Signal::TRAFFIC.len()],
    pub(super) busy: Integral,
    pub(super) energy: Integral,
    throttled: [Integral; ThrottleReason::ALL.len()],
    /// The driver's counters that have ever answered. Ours never stand in for these, or the
    /// series would jump between two origins.
    driver_counts: Vec<Signal>,
}

impl Usage {
    pub(super) fn observe(&mut self, sample: &Sample, role: DriverRole, latest: &Latest) {
        let reach = |signal| reach(sample.pace.period(signal));
        let value = |signal| sample.readings.value(signal);
        self.busy.add(sample.at, value(Signal::Utilization), reach(Signal::Utilization));
        if let Some(load) = value(Signal::Utilization) {
            self.waiting.add(
                sample.at,
                Some((load < WAITING.start).into()),
                reach(Signal::Utilization),
            );
            self.bursts += f64::from(self.is_waiting && load >= WAITING.end);
            self.is_waiting = load < if self.is_waiting { WAITING.end } else { WAITING.start };
        }
        self.energy.add(sample.at, value(Signal::Power), reach(Signal::Power));
        if let Some(mask) = value(Signal::ThrottleReasons) {
            for (reason, integral) in ThrottleReason::ALL.iter().zip(&mut self.throttled) {
                integral.add(
                    sample.at,
                    Some(reason.is_in(mask).into()),
                    reach(Signal::ThrottleReasons),
                );
            }
        }
        for (&signal, traffic) in Signal::TRAFFIC.iter().zip(&mut self.traffic) {
            if let Some(count) =
                value(signal).filter(|_| role == DriverRole::Main || latest.lacks(signal))
            {
                traffic.add(sample.at, count, role);
            }
        }
        let counters = ThrottleReason::ALL.iter().filter_map(|reason| reason.counter());
        for counter in counters.chain([Signal::Energy]) {
            if value(counter).is_some() && !self.driver_counts.contains(&counter) {
                self.driver_counts.push(counter);
            }
        }
    }

    pub(super) fn rhythm(&self) -> Rhythm {
        Rhythm { waiting_seconds: self.waiting.total.unwrap_or(0.0), bursts: self.bursts }
    }

    fn traffic(&self, signal: Signal) -> Option<&Traffic> {
        Some(&self.traffic[Signal::TRAFFIC.iter().position(|&own| own == signal)?])
    }

    pub(super) fn bytes_per_second(&self, signal: Signal) -> Option<f64> {
        self.traffic(signal)?.per_second
    }

    /// Puts our totals in the place of the sampler's.
    pub(super) fn carry_traffic(&self, fresh: &mut Readings) {
        for (&signal, traffic) in Signal::TRAFFIC.iter().zip(&self.traffic) {
            if fresh.value(signal).is_some() {
                fresh.set(signal, Ok(traffic.total));
            }
        }
    }

    pub(super) fn energy_joules(&self, fresh: &Readings) -> Option<f64> {
        self.counter(fresh, Some(Signal::Energy), fresh.value(Signal::Power).and(self.energy.total))
    }

    pub(super) fn throttle_seconds(&self, fresh: &Readings) -> Vec<(ThrottleReason, f64)> {
        let seconds = |(&reason, integral): (&ThrottleReason, &Integral)| {
            let ours = fresh.value(Signal::ThrottleReasons).and(integral.total);
            Some((reason, self.counter(fresh, reason.counter(), ours)?))
        };
        ThrottleReason::ALL.iter().zip(&self.throttled).filter_map(seconds).collect()
    }

    /// The driver's counter, or ours where the driver has none.
    fn counter(&self, fresh: &Readings, drivers: Option<Signal>, ours: Option<f64>) -> Option<f64> {
        let Some(signal) = drivers else { return ours };
        match fresh.get(signal)? {
            Err(Unknown::Unsupported) if !self.driver_counts.contains(&signal) => ours,
            reading => reading.ok(),
        }
    }
}
