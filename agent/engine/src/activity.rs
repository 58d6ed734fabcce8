//! Whether a GPU or a MIG instance is working, from all the signals that can tell.

use std::time::Duration;

use gpuwarden_config::{Config, MAX_ACTIVITY_GAP};
use gpuwarden_sampler::{Sample, Signal};

use super::latest::LatestReadings;
use super::usage::{ReadingIntegrals, max_reading_gap};

/// Each of these describes one moment.
const UTILIZATIONS: [Signal; 3] = [Signal::Utilization, Signal::Encoder, Signal::Decoder];

/// Each of these is a mean over the time since it was last read.
const PROFILING_RATIOS: [Signal; 4] =
    [Signal::GraphicsActive, Signal::SmActive, Signal::TensorActive, Signal::DramActive];

const VIDEO_ENGINES: [Signal; 2] = [Signal::Encoder, Signal::Decoder];

/// More traffic than this over PCIe or NVLink is activity.
const ACTIVE_BYTES_PER_SECOND: f64 = 10e6;

/// A profiling value may still be of the time before an Xid for this many of its periods.
const PERIODS_OF_DELAY: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Activity {
    Active,
    Inactive,
    #[default]
    Unknown,
}

/// Profiling counters can stick at zero after an Xid. From one until they next rise, a zero
/// proves nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct ProfilingDistrust {
    since: Option<Duration>,
}

impl ProfilingDistrust {
    pub(super) fn raise(&mut self, at: Duration) {
        self.since = Some(at);
    }

    pub(super) fn is_raised(self) -> bool {
        self.since.is_some()
    }

    pub(super) fn observe(&mut self, sample: &Sample) {
        if sample.readings.value(Signal::GraphicsActive) > Some(0.0) {
            let delay = sample.pace.period(Signal::GraphicsActive) * PERIODS_OF_DELAY;
            if self.since.is_some_and(|since| sample.at >= since + delay) {
                self.since = None;
            }
        }
    }
}

/// What is known of one GPU or instance once a sample has been taken in.
pub(super) struct ActivityInputs<'a> {
    pub(super) sample: &'a Sample,
    pub(super) latest: &'a LatestReadings,
    pub(super) usage: &'a ReadingIntegrals,
    pub(super) doubt: &'a ProfilingDistrust,
    /// What the instances of a board in MIG mode are doing.
    pub(super) instances: Option<Activity>,
}

impl ActivityInputs<'_> {
    /// Returns the activity, and the longest gap since the last reading that it still covers.
    /// Returns `None` if the sample says nothing new.
    pub(super) fn judge(&self, config: &Config) -> Option<(Activity, Duration)> {
        let has_utilization = self.fresh(Signal::Utilization, config).is_some();
        let profiling =
            self.fresh(Signal::GraphicsActive, config).filter(|_| !self.doubt.is_raised());
        let max_gap = match profiling {
            Some((_, period)) if !has_utilization && self.instances.is_none() => {
                max_reading_gap(period)
            }
            _ => MAX_ACTIVITY_GAP,
        };

        let work_between_readings = self.has_work_between_video_readings(config);
        if work_between_readings == Some(true) || self.shows_work(config) {
            return Some((Activity::Active, max_gap));
        }
        if let Some(of_instances) = self.instances {
            return Some((of_instances, max_gap));
        }
        if work_between_readings.is_none() || (!has_utilization && profiling.is_none()) {
            return Some((Activity::Unknown, max_gap));
        }

        // Only a new reading of the best signal at hand proves more inactive time.
        let best = if has_utilization { Signal::Utilization } else { Signal::GraphicsActive };
        let is_new = self.sample.readings.value(best).is_some();
        is_new.then_some((Activity::Inactive, max_gap))
    }

    /// The signal's latest value and its period, unless that value is stale.
    fn fresh(&self, signal: Signal, config: &Config) -> Option<(f64, Duration)> {
        self.latest.with_period(signal, self.sample.at, &config.sampling)
    }

    /// A slow driver leaves long gaps between readings of the video engines. The processes'
    /// utilization covers those gaps. Returns `None` if it is needed and cannot be read.
    fn has_work_between_video_readings(&self, config: &Config) -> Option<bool> {
        let mut readings =
            VIDEO_ENGINES.into_iter().filter_map(|signal| self.fresh(signal, config));
        if !readings.any(|(_, period)| period > MAX_ACTIVITY_GAP) {
            return Some(false);
        }
        let (active_processes, _) = self.fresh(Signal::ActiveProcesses, config)?;
        Some(active_processes > 0.0)
    }

    fn shows_work(&self, config: &Config) -> bool {
        let threshold = config.idle.threshold;
        let fresh = |signal| self.fresh(signal, config);
        // A mean over a long period must not thin a burst out below the threshold.
        let as_if_in_one_second = |mean: f64, period: Duration| mean * period.as_secs_f64();

        let is_utilized = |signal| fresh(signal).is_some_and(|(ratio, _)| ratio >= threshold);
        let has_computed = |signal| {
            fresh(signal)
                .is_some_and(|(mean, period)| as_if_in_one_second(mean, period) >= threshold)
        };
        let has_traffic = |&signal: &Signal| {
            let Some(rate) = self.usage.bytes_per_second(signal) else { return false };
            let Some((_, period)) = fresh(signal) else { return false };
            as_if_in_one_second(rate, period) > ACTIVE_BYTES_PER_SECOND
        };
        fresh(Signal::PcieActive).is_some_and(|(flag, _)| flag == 1.0)
            || UTILIZATIONS.into_iter().any(is_utilized)
            || PROFILING_RATIOS.into_iter().any(has_computed)
            || Signal::TRAFFIC.iter().any(has_traffic)
    }
}
