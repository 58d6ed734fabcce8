//! The `DCGM_EXP_` counts of Xids and of clock events, which need a memory.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpuwarden_engine::{GpuSnapshot, Snapshot};
use gpuwarden_sampler::Signal;

use super::Style;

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

const MAX_KEPT: usize = 10_000;

/// By UUID.
#[derive(Default)]
pub(super) struct Events(BTreeMap<String, OfGpu>);

#[derive(Default)]
struct OfGpu {
    /// By code.
    xid_totals: BTreeMap<u32, u64>,
    /// Each with its time, its code and its count.
    xids: VecDeque<(Duration, u32, u64)>,
    /// One for each collect interval.
    masks: VecDeque<(Duration, u32)>,
    sampled_at: Option<Duration>,
    mask: u32,
    onsets: [u64; CLOCK_EVENTS.len()],
}

fn trim<T>(items: &mut VecDeque<T>, is_old: impl Fn(&T) -> bool) {
    while items.len() > MAX_KEPT || items.front().is_some_and(&is_old) {
        items.pop_front();
    }
}

impl Events {
    pub(super) fn observe(&mut self, Snapshot { at: now, gpus, .. }: &Snapshot, style: &Style) {
        self.0.retain(|uuid, _| gpus.iter().any(|gpu| gpu.info.uuid == *uuid));
        for gpu in gpus {
            let own = self.0.entry(gpu.info.uuid.clone()).or_default();
            for xid in &gpu.xids {
                let new = xid
                    .count
                    .saturating_sub(own.xid_totals.insert(xid.code, xid.count).unwrap_or(0));
                own.xids.extend((new > 0).then_some((*now, xid.code, new)));
            }
            if let Some(mask) = gpu.readings.value(Signal::ThrottleReasons).map(|own| own as u32) {
                let begun = mask & !std::mem::replace(&mut own.mask, mask);
                own.onsets
                    .iter_mut()
                    .enumerate()
                    .for_each(|(bit, count)| *count += u64::from(begun >> bit & 1));
                if own.sampled_at.is_none_or(|at| *now >= at + style.interval) {
                    own.sampled_at = Some(own.sampled_at.map_or(*now, |at| {
                        (at + style.interval).max(now.saturating_sub(style.interval))
                    }));
                    own.masks.push_back((*now, mask));
                }
            }
            trim(&mut own.xids, |xid| xid.0 + style.xid_window <= *now);
            trim(&mut own.masks, |mask| mask.0 + style.clock_window <= *now);
        }
    }

    /// By code.
    pub(super) fn xids(&self, gpu: &GpuSnapshot, is_total: bool) -> Vec<(String, u64)> {
        let Some(own) = self.0.get(&gpu.info.uuid) else { return Vec::new() };
        let in_window = |code| own.xids.iter().filter(|xid| xid.1 == code).map(|xid| xid.2).sum();
        let count = |(&code, &total): (&u32, &u64)| {
            (code.to_string(), if is_total { total } else { in_window(code) })
        };
        own.xid_totals.iter().map(count).collect()
    }

    /// By name. In the window it is samples that are counted, and in total the times that one began.
    pub(super) fn clock_events(&self, gpu: &GpuSnapshot, is_total: bool) -> Vec<(String, u64)> {
        let Some(own) = self.0.get(&gpu.info.uuid) else { return Vec::new() };
        let in_window = |bit| own.masks.iter().map(|mask| u64::from(mask.1 >> bit & 1)).sum();
        let count = |(bit, name): (usize, &str)| {
            (name.into(), if is_total { own.onsets[bit] } else { in_window(bit) })
        };
        CLOCK_EVENTS.into_iter().enumerate().map(count).collect()
    }
}
