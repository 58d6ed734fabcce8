//! One tick of one GPU: which queries are due, which to skip, and what falls back on what.
//!
//! Nothing here takes a lock or allocates after `Poller::new`.

use std::time::Duration;

use crate::signal::{Signal, SignalSet, Tier};
use crate::source::{Gpu, Harvest, Query};
use crate::{Feed, Sample, Unknown};

/// A call that ends this long after its sample began starts a new sample, so that what was read
/// before a stall is not taken for fresh, nor a counter read after it for old.
const STALL: Duration = Duration::from_millis(250);

const PROCESS_LISTS: [Signal; 3] =
    [Signal::ComputeProcesses, Signal::GraphicsProcesses, Signal::MpsProcesses];

pub(crate) struct Poller {
    gpu: Box<dyn Gpu>,
    /// Each query, with the signals that it has called unsupported.
    queries: Vec<(Query, SignalSet)>,
    tiers: [Schedule; Tier::ALL.len()],
    harvest: Box<Harvest>,
}

struct Schedule {
    signals: SignalSet,
    period: Duration,
    due_at: Duration,
}

impl Poller {
    pub(crate) fn new(gpu: Box<dyn Gpu>, interval: Duration) -> Self {
        Self {
            queries: gpu.queries().into_iter().map(|q| (q, SignalSet::default())).collect(),
            gpu,
            tiers: Tier::ALL.map(|tier| Schedule {
                signals: tier.signals(),
                period: tier.period(interval),
                due_at: Duration::ZERO,
            }),
            harvest: Box::default(),
        }
    }

    /// Reads what is due into `feed`. Fails only when the GPU or its driver has gone.
    pub(crate) fn tick(&mut self, now: impl Fn() -> Duration, feed: &Feed) -> Result<(), Unknown> {
        let mut at = now();
        let mut open = self.due(at);
        let mut driver_time = Duration::ZERO;
        let mut call_began = at;
        let (mut listed, mut incomplete) = (false, false);
        self.harvest.processes.clear();

        for (number, (query, unsupported)) in self.queries.iter_mut().enumerate() {
            let wanted = (query.signals & open) - *unsupported;
            if wanted.is_empty() {
                continue;
            }
            self.gpu.read(number, wanted, &mut self.harvest);
            let call_ended = now();
            for signal in wanted.iter() {
                match self.harvest.readings.get(signal) {
                    Some(Err(gone @ (Unknown::Lost | Unknown::DriverGone))) => return Err(gone),
                    Some(Err(Unknown::Unsupported)) => unsupported.insert(signal),
                    Some(Err(_)) if PROCESS_LISTS.contains(&signal) => incomplete = true,
                    _ => {}
                }
            }
            // An unsupported signal stays open for a later query, which is thereby its fallback.
            open = open - (wanted - *unsupported);

            if call_ended - at > STALL {
                let readings = self.harvest.readings.take_except(wanted);
                if readings.iter().next().is_some() {
                    feed.push(Sample { at, readings, driver_time });
                }
                (at, driver_time) = (call_ended, Duration::ZERO);
            }
            listed |= self.harvest.readings.value(Signal::ComputeProcesses).is_some();
            driver_time += call_ended - call_began;
            call_began = call_ended;
        }

        if listed && !incomplete {
            self.harvest.processes.at = at;
            feed.replace_processes(self.harvest.processes.clone());
        }
        feed.push(Sample { at, readings: std::mem::take(&mut self.harvest.readings), driver_time });
        Ok(())
    }

    fn due(&mut self, now: Duration) -> SignalSet {
        // Support changes with the MIG and ECC modes, so it is probed anew with the slowest tier.
        if self.tiers[Tier::TenSeconds as usize].due_at <= now {
            self.queries
                .iter_mut()
                .for_each(|(_, unsupported)| *unsupported = SignalSet::default());
        }
        let mut due = SignalSet::default();
        for tier in self.tiers.iter_mut().filter(|tier| tier.due_at <= now) {
            tier.due_at = crate::Clock::next_deadline(now, tier.period);
            due = due | tier.signals;
        }
        due
    }
}

#[cfg(test)]
mod tests;
