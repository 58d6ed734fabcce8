//! The `DCGM_EXP_` counts of Xids and of clock events, which depend on earlier snapshots.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpuwarden_engine::{GpuSnapshot, Snapshot};
use gpuwarden_sampler::Signal;

use super::fields::CountPeriod;
use super::options::ExporterOptions;

/// By bit of the driver's mask.
const CLOCK_EVENTS: [&str; 9] = [
    "gpu_idle",
    "clocks_setting",
    "power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal",
    "hw_thermal",
    "hw_power_brake",
    "display_clocks",
];

/// The most entries that a window holds.
const MAX_KEPT: usize = 10_000;

/// By the GPU's UUID.
#[derive(Default)]
pub(super) struct EventCounts(BTreeMap<String, GpuEvents>);

/// How often one kind of event has happened.
pub(super) struct EventCount {
    pub(super) name: String,
    pub(super) count: u64,
}

#[derive(Default)]
struct GpuEvents {
    /// By code.
    xid_totals: BTreeMap<u32, u64>,
    recent_xids: VecDeque<XidIncrease>,
    /// One for each collect interval.
    recent_masks: VecDeque<MaskSample>,
    mask_sampled_at: Option<Duration>,
    last_mask: u32,
    /// How often each clock event has begun.
    onsets: [u64; CLOCK_EVENTS.len()],
}

struct XidIncrease {
    at: Duration,
    code: u32,
    count: u64,
}

struct MaskSample {
    at: Duration,
    mask: u32,
}

fn trim<T>(window: &mut VecDeque<T>, is_old: impl Fn(&T) -> bool) {
    while window.len() > MAX_KEPT || window.front().is_some_and(&is_old) {
        window.pop_front();
    }
}

fn has_bit(mask: u32, bit: usize) -> bool {
    mask & (1 << bit) != 0
}

impl GpuEvents {
    fn observe_xids(&mut self, gpu: &GpuSnapshot, now: Duration) {
        for xid in &gpu.xids {
            let total = self.xid_totals.entry(xid.code).or_default();
            if xid.count > *total {
                self.recent_xids.push_back(XidIncrease {
                    at: now,
                    code: xid.code,
                    count: xid.count - *total,
                });
            }
            *total = xid.count;
        }
    }

    fn observe_mask(&mut self, mask: u32, now: Duration, interval: Duration) {
        let begun = mask & !self.last_mask;
        self.last_mask = mask;
        for (bit, onsets) in self.onsets.iter_mut().enumerate() {
            *onsets += u64::from(has_bit(begun, bit));
        }

        let due = self.mask_sampled_at.map_or(now, |at| at + interval);
        if now >= due {
            // Samples keep to their schedule, but do not catch up after a long gap.
            self.mask_sampled_at = Some(due.max(now.saturating_sub(interval)));
            self.recent_masks.push_back(MaskSample { at: now, mask });
        }
    }
}

impl EventCounts {
    pub(super) fn observe(&mut self, snapshot: &Snapshot, options: &ExporterOptions) {
        let now = snapshot.at;
        self.0.retain(|uuid, _| snapshot.gpus.iter().any(|gpu| gpu.info.uuid == *uuid));
        for gpu in &snapshot.gpus {
            let events = self.0.entry(gpu.info.uuid.clone()).or_default();
            events.observe_xids(gpu, now);
            if let Some(mask) = gpu.readings.value(Signal::ThrottleReasons) {
                events.observe_mask(mask as u32, now, options.collect_interval);
            }
            trim(&mut events.recent_xids, |xid| xid.at + options.xid_window <= now);
            trim(&mut events.recent_masks, |sample| sample.at + options.clock_window <= now);
        }
    }

    /// Each Xid is named by its code.
    pub(super) fn xids(&self, gpu: &GpuSnapshot, period: CountPeriod) -> Vec<EventCount> {
        let Some(events) = self.0.get(&gpu.info.uuid) else { return Vec::new() };
        let count_of = |(&code, &total): (&u32, &u64)| {
            let count = match period {
                CountPeriod::SinceStart => total,
                CountPeriod::Window => events
                    .recent_xids
                    .iter()
                    .filter(|xid| xid.code == code)
                    .map(|xid| xid.count)
                    .sum(),
            };
            EventCount { name: code.to_string(), count }
        };
        events.xid_totals.iter().map(count_of).collect()
    }

    /// The window counts the samples that show an event. The total counts the times that it began.
    pub(super) fn clock_events(&self, gpu: &GpuSnapshot, period: CountPeriod) -> Vec<EventCount> {
        let Some(events) = self.0.get(&gpu.info.uuid) else { return Vec::new() };
        let count_of = |(bit, name): (usize, &str)| {
            let count = match period {
                CountPeriod::SinceStart => events.onsets[bit],
                CountPeriod::Window => {
                    events.recent_masks.iter().filter(|sample| has_bit(sample.mask, bit)).count()
                        as u64
                }
            };
            EventCount { name: name.into(), count }
        };
        CLOCK_EVENTS.into_iter().enumerate().map(count_of).collect()
    }
}
