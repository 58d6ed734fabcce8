//! Decides which GPU's call is made next.

use std::time::Duration;

use super::gpu_lists::{CallRequest, GpuLists, ROUND};
use super::rate_limit::CallAllowance;
use crate::Clock;

/// The clock, and the permission to lock the driver.
pub(super) trait Gate {
    fn now(&self) -> Duration;

    /// Makes the call, unless it could end up waiting behind a stuck one.
    fn pass<T>(&self, call: impl FnOnce() -> T) -> Option<T>;
}

pub(super) struct CallQueue {
    gpus: Vec<GpuLists>,
    rate_limit: CallAllowance,
}

impl CallQueue {
    pub(super) fn new(gpus: u32, driver_budget: f64) -> Self {
        Self {
            gpus: Vec::with_capacity(gpus as usize),
            rate_limit: CallAllowance::new(gpus, driver_budget),
        }
    }

    pub(super) fn add(&mut self, gpu: GpuLists) {
        self.gpus.push(gpu);
    }

    /// Makes the calls that are due and allowed, publishes the lists, and tells when to come again.
    pub(super) fn serve(&mut self, gate: &impl Gate) -> Duration {
        let began = gate.now();
        self.rate_limit.advance(began);
        self.gpus.retain(GpuLists::is_subscribed);
        for gpu in &mut self.gpus {
            gpu.note_memory_change(began);
        }

        let mut is_held_off = false;
        while let Some((place, request)) = self.next_request(began) {
            let gpu = &mut self.gpus[place];
            let call_began = gate.now();
            let Some(calls) = gate.pass(|| gpu.call(request, began)) else {
                is_held_off = true;
                break;
            };
            let took = gate.now() - call_began;
            gpu.record_time(request, took);
            self.rate_limit.charge(calls, took);
        }

        let now = gate.now();
        for gpu in &mut self.gpus {
            gpu.publish_if_due(now);
        }
        if is_held_off {
            // The turn that was in the way may be over in a moment, and its reader will wake us.
            return now;
        }
        let due_at = self.gpus.iter().filter_map(GpuLists::due_at).min();
        due_at.unwrap_or(now + ROUND * 10).max(Clock::next_deadline(began, ROUND))
    }

    /// The urgent ones first, and then the one that has waited longest.
    fn next_request(&self, now: Duration) -> Option<(usize, CallRequest)> {
        let requests = self
            .gpus
            .iter()
            .enumerate()
            .flat_map(|(place, gpu)| gpu.requests().map(move |request| (place, request)));
        requests
            .filter(|(_, request)| request.due_at <= now)
            .min_by_key(|(_, request)| (!request.is_urgent, request.due_at))
            .filter(|(_, request)| self.rate_limit.covers(request.is_urgent))
    }
}
