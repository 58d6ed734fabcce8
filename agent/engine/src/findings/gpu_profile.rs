//! How one job has used one GPU or MIG instance, in a few sums.
//!
//! Seconds here are those of the clock, not weighted by the job's share. The sums are stored across
//! a restart under their serde names.

use std::time::Duration;

use gpuwarden_config::FindingsSettings;
use gpuwarden_model::format::{gibibytes, span};
use gpuwarden_sampler::{Signal, ThrottleReason};
use serde::{Deserialize, Serialize};

use super::job_view::GpuView;
use crate::GpuSnapshot;
use crate::health::AnomalyKind;
use crate::ledger::GpuUsage;
use crate::usage::BurstTotals;

/// The power cap is not among them. Running at it is normal, and shows in the clock if only one GPU does.
const SLOWDOWN_REASONS: [&str; 4] = ["sw_thermal", "hw_thermal", "hw_slowdown", "power_brake"];

/// A GPU that was full must get this much emptier before it can fill up again.
const REFILL_MARGIN: f64 = 0.05;

/// Sums over the time in which a job had a GPU to itself.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct WorkSums {
    pub(super) seconds: f64,
    #[serde(rename = "busy")]
    pub(super) busy_seconds: f64,
    #[serde(rename = "waiting")]
    pub(super) waiting_seconds: f64,
    pub(super) bursts: f64,
    #[serde(rename = "throttled")]
    pub(super) throttled_seconds: f64,
    /// The cycles of the SM clock while the GPU was busy.
    pub(super) cycles: f64,
    /// The busy time in which the SM clock could be read.
    #[serde(rename = "clocked")]
    pub(super) clocked_seconds: f64,
}

impl WorkSums {
    fn add(&mut self, more: Self) {
        self.seconds += more.seconds;
        self.busy_seconds += more.busy_seconds;
        self.waiting_seconds += more.waiting_seconds;
        self.bursts += more.bursts;
        self.throttled_seconds += more.throttled_seconds;
        self.cycles += more.cycles;
        self.clocked_seconds += more.clocked_seconds;
    }
}

/// The time at which a GPU's memory filled up.
#[derive(Clone, Debug)]
struct MemoryFull {
    at: Duration,
    /// As in `GPU 0 filled 79.0 GiB of 80.0 GiB`.
    description: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct GpuProfile {
    /// The job's share of a whole GPU.
    pub(super) share: f64,
    #[serde(rename = "watched")]
    pub(super) watched_seconds: f64,
    #[serde(rename = "active")]
    pub(super) active_seconds: f64,
    /// Inactive time in which the GPU's processes could be listed.
    #[serde(rename = "listed")]
    pub(super) listed_seconds: f64,
    pub(super) has_had_process: bool,
    /// For how long the GPU has had the anomaly `stalled`.
    #[serde(rename = "stalled")]
    pub(super) stalled_seconds: f64,
    /// Without the job's start-up and its long pauses.
    pub(super) work: WorkSums,
    /// Since the last activity. It is added to `work` if the pause turns out to be short.
    pause: WorkSums,
    pub(super) peak_bytes: Option<f64>,
    pub(super) total_bytes: Option<f64>,
    is_full: bool,
    #[serde(skip)]
    last_rhythm: Option<BurstTotals>,
    #[serde(skip)]
    pids: Vec<u32>,
    #[serde(skip)]
    last_full: Option<MemoryFull>,
}

fn is_slowed_down(gpu: &GpuSnapshot) -> bool {
    let Some(mask) = gpu.readings.value(Signal::ThrottleReasons) else { return false };
    let mut reasons = ThrottleReason::ALL.iter().filter(|reason| reason.is_in(mask));
    reasons.any(|reason| SLOWDOWN_REASONS.contains(&reason.name()))
}

impl GpuProfile {
    pub(super) fn add_usage(
        &mut self,
        gpu: &GpuSnapshot,
        is_shared: bool,
        usage: &GpuUsage,
        elapsed_seconds: f64,
        settings: &FindingsSettings,
    ) {
        self.share = usage.held() / elapsed_seconds;
        self.watched_seconds += elapsed_seconds;
        self.active_seconds += usage.active / self.share;
        if gpu.processes.is_some() {
            self.listed_seconds += usage.inactive / self.share;
        }
        if gpu.anomalies.iter().any(|anomaly| anomaly.rule.kind() == AnomalyKind::Stalled) {
            self.stalled_seconds += elapsed_seconds;
        } else {
            self.stalled_seconds = 0.0;
        }

        let rhythm_before = self.last_rhythm.unwrap_or(gpu.rhythm);
        self.last_rhythm = Some(gpu.rhythm);
        let Some(busy) = usage.busy.filter(|_| !is_shared) else { return };
        let busy_seconds = busy / self.share;
        let seconds = (usage.active + usage.inactive) / self.share;
        let clock_hertz = gpu.readings.value(Signal::SmClock);
        let step = WorkSums {
            seconds,
            busy_seconds,
            waiting_seconds: gpu.rhythm.waiting_seconds - rhythm_before.waiting_seconds,
            bursts: gpu.rhythm.bursts - rhythm_before.bursts,
            throttled_seconds: if is_slowed_down(gpu) { seconds } else { 0.0 },
            cycles: clock_hertz.unwrap_or(0.0) * busy_seconds,
            clocked_seconds: if clock_hertz.is_some() { busy_seconds } else { 0.0 },
        };

        if usage.active == 0.0 {
            self.pause.add(step);
            return;
        }
        let pause = std::mem::take(&mut self.pause);
        if self.work.seconds > 0.0 && pause.seconds < settings.after.as_secs_f64() {
            self.work.add(pause);
        }
        self.work.add(step);
    }

    /// Returns the evidence of a likely OOM, if a process has ended just after the GPU filled up.
    pub(super) fn observe_processes(
        &mut self,
        pids: &[u32],
        now: Duration,
        settings: &FindingsSettings,
    ) -> Option<String> {
        self.has_had_process |= !pids.is_empty();
        let ended = self.pids.iter().copied().find(|pid| !pids.contains(pid));
        pids.clone_into(&mut self.pids);

        let pid = ended?;
        let full = self.last_full.take_if(|full| now <= full.at + settings.oom_within)?;
        let delay = span((now - full.at).as_secs_f64());
        let description = full.description;
        Some(format!(
            "process {pid} ended {delay} after {description}, so it may have run out of memory"
        ))
    }

    /// Returns whether the GPU has just filled up.
    pub(super) fn observe_memory(
        &mut self,
        view: &GpuView,
        now: Duration,
        settings: &FindingsSettings,
    ) -> bool {
        let Some(used) = view.gpu.readings.value(Signal::MemoryUsed) else { return false };
        let Some(total) = view.gpu.readings.value(Signal::MemoryTotal) else { return false };
        self.total_bytes = Some(total);

        let of_processes = view.memory_bytes.map(|bytes| bytes as f64);
        // The GPU's figure is read twice as often, and includes what the driver reserves.
        let of_gpu = (!view.is_shared).then_some(used);
        self.peak_bytes =
            [of_processes, of_gpu, self.peak_bytes].into_iter().flatten().reduce(f64::max);

        let was_full = self.is_full;
        let margin = if was_full { REFILL_MARGIN } else { 0.0 };
        self.is_full = used >= (settings.full_memory - margin) * total && !self.pids.is_empty();
        let has_just_filled = self.is_full && !was_full;
        if has_just_filled {
            let index = view.gpu.info.index;
            let description =
                format!("GPU {index} filled {} of {}", gibibytes(used), gibibytes(total));
            self.last_full = Some(MemoryFull { at: now, description });
        }
        has_just_filled
    }
}
