//! The `pcie_degraded` anomaly.

use gpuwarden_sampler::{Readings, Sample, Signal};

use super::Severity::Warning;
use super::Verdict;
use super::error_count::ErrorCount;

/// DCGM's limits for a minute, by generation, from the first.
const REPLAYS_PER_LANE: [f64; 6] = [0.15, 0.3, 0.48, 0.96, 1.92, 3.84];

#[derive(Default)]
pub struct PcieLink {
    /// The most lanes that the link has had at this address, in any boot.
    pub widest: f64,
    /// The width at which it has last worked, unless it has widened since. An idle link may narrow.
    width_under_load: Option<f64>,
    replays: ErrorCount,
}

impl PcieLink {
    pub(super) fn observe(&mut self, sample: &Sample, is_active: bool) {
        if let Some(width) = sample.readings.value(Signal::PcieWidth) {
            self.widest = self.widest.max(width);
            if is_active || self.width_under_load.is_some_and(|before| width > before) {
                self.width_under_load = is_active.then_some(width);
            }
        }
        if let Some(count) = sample.readings.value(Signal::PcieReplays) {
            self.replays.observe(sample.at, count);
        }
    }

    /// The driver's "maximum" is the GPU's own. Many healthy GPUs sit in a narrower slot.
    pub(super) fn judge(&self, readings: &Readings, slot_width: Option<u32>) -> Option<Verdict> {
        readings.value(Signal::PcieWidth)?;
        let gpu_width = readings.value(Signal::PcieMaxWidth)?;
        let (expected, source) = match slot_width {
            Some(lanes) => (gpu_width.min(f64::from(lanes)), "its slot allows"),
            None => (gpu_width.min(self.widest), "the link has had"),
        };
        if let Some(width) = self.width_under_load.filter(|&width| width < expected) {
            let evidence = format!("{width} lanes are in use under load, and {source} {expected}");
            return Some(Verdict::Holds(Warning, evidence));
        }

        let generation = readings.value(Signal::PcieMaxGeneration)? as usize;
        let per_lane = REPLAYS_PER_LANE[generation.clamp(1, REPLAYS_PER_LANE.len()) - 1];
        let limit = (gpu_width * per_lane).ceil();
        let replays = readings.value(Signal::PcieReplays).and(self.replays.gain_in_window())?;
        Some(Verdict::of(Warning, replays > limit, || {
            format!("{replays} replays within a minute; the limit is {limit}")
        }))
    }
}
