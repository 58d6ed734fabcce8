//! The `nvlink_degraded` anomaly.

use gpuwarden_sampler::{Readings, Sample, Signal};

use super::Severity::Warning;
use super::Verdict;
use super::error_count::{ErrorCount, WINDOW};
use crate::GpuSnapshot;

const CRC_ERRORS_PER_SECOND: f64 = 100.0;

/// One of these is too many.
const RETRIES: [(Signal, &str); 2] =
    [(Signal::NvlinkReplays, "replays"), (Signal::NvlinkRecoveries, "recoveries")];
const CRC_ERRORS: [Signal; 2] = [Signal::NvlinkFlitErrors, Signal::NvlinkDataErrors];

#[derive(Default)]
pub struct Nvlinks {
    /// In this boot.
    pub most_up: f64,
    retries: [ErrorCount; RETRIES.len()],
    crc_errors: [ErrorCount; CRC_ERRORS.len()],
}

impl Nvlinks {
    pub(super) fn observe(&mut self, sample: &Sample) {
        let retries = RETRIES.map(|(signal, _)| signal).into_iter().zip(&mut self.retries);
        for (signal, errors) in retries.chain(CRC_ERRORS.into_iter().zip(&mut self.crc_errors)) {
            if let Some(count) = sample.readings.value(signal) {
                errors.observe(sample.at, count);
            }
        }
    }

    /// `usual_up` is from `usual_links_up`.
    pub(super) fn judge(&mut self, gpu: &GpuSnapshot, usual_up: Option<f64>) -> Option<Verdict> {
        let up = gpu.readings.value(Signal::NvlinksUp);
        let links_down = up.and_then(|up| self.links_down(gpu, up, usual_up));
        match links_down.or_else(|| self.errors(&gpu.readings)) {
            Some(evidence) => Some(Verdict::Holds(Warning, evidence)),
            None => up.map(|_| Verdict::Absent),
        }
    }

    fn links_down(&mut self, gpu: &GpuSnapshot, up: f64, usual_up: Option<f64>) -> Option<String> {
        if is_divided(gpu) {
            self.most_up = 0.0;
            return None;
        }
        self.most_up = self.most_up.max(up);
        if up < self.most_up {
            return Some(format!("{up} links are up, where {} were", self.most_up));
        }
        let usual_up = usual_up.filter(|&usual_up| up < usual_up)?;
        Some(format!(
            "{up} links are up, where most GPUs of its model in this node have {usual_up}"
        ))
    }

    fn errors(&self, readings: &Readings) -> Option<String> {
        for ((signal, name), errors) in RETRIES.into_iter().zip(&self.retries) {
            let gain = readings.value(signal).and(errors.gain());
            if let Some(count) = gain.filter(|&count| count >= 1.0) {
                return Some(format!("{count} new {name}"));
            }
        }
        let limit = CRC_ERRORS_PER_SECOND * WINDOW.as_secs_f64();
        for (signal, errors) in CRC_ERRORS.into_iter().zip(&self.crc_errors) {
            let gain = readings.value(signal).and(errors.gain_in_window());
            if let Some(count) = gain.filter(|&count| count >= limit) {
                return Some(format!("{count} CRC errors within a minute"));
            }
        }
        None
    }
}

/// MIG mode turns the links off.
fn is_divided(gpu: &GpuSnapshot) -> bool {
    gpu.readings.value(Signal::MigMode) == Some(1.0) || !gpu.instances.is_empty()
}

/// The number of links that over half of the node's GPUs of that one's model have up, or more.
pub fn usual_links_up(gpu: &GpuSnapshot, boards: &[GpuSnapshot]) -> Option<f64> {
    let is_peer =
        |peer: &&GpuSnapshot| peer.up && peer.info.model == gpu.info.model && !is_divided(peer);
    let links_up = |peer: &GpuSnapshot| peer.readings.value(Signal::NvlinksUp).unwrap_or(0.0);
    let mut counts: Vec<f64> = boards.iter().filter(is_peer).map(links_up).collect();
    counts.sort_by(|first, second| second.total_cmp(first));
    counts.get(counts.len() / 2).copied()
}
