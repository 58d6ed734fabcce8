//! One job's history on one GPU or MIG instance, in a few sums. Its seconds are the clock's.

use std::time::Duration;

use gpuwarden_config::FindingsSettings;
use gpuwarden_model::format::{gibibytes, span};
use gpuwarden_sampler::{Signal, ThrottleReason};
use serde::{Deserialize, Serialize};

use super::Place;
use crate::health::AnomalyKind;
use crate::usage::Rhythm;
use crate::{GpuSnapshot, GpuUsage};

/// Running at the power cap is normal, and shows in the clock if only one GPU does.
const SLOWDOWNS: [&str; 4] = ["sw_thermal", "hw_thermal", "hw_slowdown", "power_brake"];

/// A GPU that was full must get this much emptier before it can fill up again.
const REFILL_MARGIN: f64 = 0.05;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Work {
    pub(super) seconds: f64,
    pub(super) busy: f64,
    pub(super) waiting: f64,
    pub(super) bursts: f64,
    pub(super) throttled: f64,
    /// The clock's cycles while busy, and the busy time in which the clock could be read.
    pub(super) cycles: f64,
    pub(super) clocked: f64,
}

impl Work {
    fn add(&mut self, more: Self) {
        self.seconds += more.seconds;
        self.busy += more.busy;
        self.waiting += more.waiting;
        self.bursts += more.bursts;
        self.throttled += more.throttled;
        self.cycles += more.cycles;
        self.clocked += more.clocked;
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Track {
    /// Of a whole GPU.
    pub(super) share: f64,
    pub(super) watched: f64,
    pub(super) active: f64,
    /// Inactive, while the GPU's processes could be listed.
    pub(super) listed: f64,
    pub(super) has_had_process: bool,
    /// Since the GPU was last flagged as `stalled`.
    pub(super) stalled: f64,
    /// While it had the GPU to itself, without its start-up and its long pauses.
    pub(super) work: Work,
    pause: Work,
    pub(super) peak_bytes: Option<f64>,
    pub(super) total_bytes: Option<f64>,
    is_full: bool,
    #[serde(skip)]
    rhythm: Option<Rhythm>,
    #[serde(skip)]
    pids: Vec<u32>,
    /// When it last filled up, and how far.
    #[serde(skip)]
    filled: Option<(Duration, String)>,
}

impl Track {
    pub(super) fn spend(
        &mut self,
        gpu: &GpuSnapshot,
        is_shared: bool,
        spend: &GpuUsage,
        elapsed: f64,
        rules: &FindingsSettings,
    ) {
        self.share = spend.held() / elapsed;
        self.watched += elapsed;
        self.active += spend.active / self.share;
        self.listed += if gpu.processes.is_some() { spend.inactive / self.share } else { 0.0 };
        let is_stalled = gpu.anomalies.iter().any(|own| own.rule.kind() == AnomalyKind::Stalled);
        self.stalled = if is_stalled { self.stalled + elapsed } else { 0.0 };
        let before = self.rhythm.replace(gpu.rhythm).unwrap_or(gpu.rhythm);
        let Some(busy) = spend.busy.filter(|_| !is_shared).map(|own| own / self.share) else {
            return;
        };
        let (seconds, value) =
            ((spend.active + spend.inactive) / self.share, |own| gpu.readings.value(own));
        let is_slowed = |mask| {
            ThrottleReason::ALL.iter().any(|own| own.is_in(mask) && SLOWDOWNS.contains(&own.name()))
        };
        let step = Work {
            seconds,
            busy,
            waiting: gpu.rhythm.waiting_seconds - before.waiting_seconds,
            bursts: gpu.rhythm.bursts - before.bursts,
            throttled: if value(Signal::ThrottleReasons).is_some_and(is_slowed) {
                seconds
            } else {
                0.0
            },
            cycles: value(Signal::SmClock).unwrap_or(0.0) * busy,
            clocked: value(Signal::SmClock).map_or(0.0, |_| busy),
        };
        if spend.active == 0.0 {
            return self.pause.add(step);
        }
        let pause = std::mem::take(&mut self.pause);
        if self.work.seconds > 0.0 && pause.seconds < rules.after.as_secs_f64() {
            self.work.add(pause);
        }
        self.work.add(step);
    }

    /// Returns the evidence, if it has lost a process just after the GPU filled up.
    pub(super) fn follow(
        &mut self,
        pids: &[u32],
        now: Duration,
        rules: &FindingsSettings,
    ) -> Option<String> {
        self.has_had_process |= !pids.is_empty();
        let lost = self.pids.iter().copied().find(|own| !pids.contains(own));
        pids.clone_into(&mut self.pids);
        let (pid, (at, memory)) =
            (lost?, self.filled.take_if(|(at, _)| now <= *at + rules.oom_within)?);
        Some(format!(
            "process {pid} ended {} after {memory}, so it may have run out of memory",
            span((now - at).as_secs_f64())
        ))
    }

    /// Returns whether the GPU has just filled up.
    pub(super) fn weigh(&mut self, place: &Place, now: Duration, rules: &FindingsSettings) -> bool {
        let value = |signal| place.gpu.readings.value(signal);
        let (Some(used), Some(total)) = (value(Signal::MemoryUsed), value(Signal::MemoryTotal))
        else {
            return false;
        };
        self.total_bytes = Some(total);
        // The GPU's own figure is read twice as often, and includes what the driver reserves.
        let own =
            [place.memory_bytes.map(|bytes| bytes as f64), (!place.is_shared).then_some(used)];
        self.peak_bytes = own.into_iter().chain([self.peak_bytes]).flatten().reduce(f64::max);
        let limit = rules.full_memory - if self.is_full { REFILL_MARGIN } else { 0.0 };
        let is_full = used >= limit * total && !self.pids.is_empty();
        let has_filled = !std::mem::replace(&mut self.is_full, is_full) && is_full;
        if has_filled {
            let (index, [used, total]) = (place.gpu.info.index, [used, total].map(gibibytes));
            self.filled = Some((now, format!("GPU {index} filled {used} of {total}")));
        }
        has_filled
    }
}
