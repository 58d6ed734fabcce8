//! Whether a GPU or a MIG instance is working, from all the signals that can tell.

use std::time::Duration;

use gpuwarden_config::{Config, MAX_ACTIVITY_GAP};
use gpuwarden_sampler::{Sample, Signal};

use super::latest::Latest;
use super::usage::{Usage, reach};

/// Each of these is of a moment.
const BUSY: [Signal; 3] = [Signal::Utilization, Signal::Encoder, Signal::Decoder];

/// Each of these is a mean over the time since it was last read.
const ENGINES: [Signal; 4] =
    [Signal::GraphicsActive, Signal::SmActive, Signal::TensorActive, Signal::DramActive];

const ACTIVE_BYTES_PER_SECOND: f64 = 10e6;

/// A profiling value may still be of the time before an Xid for this many of its periods.
const PERIODS_OF_DELAY: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    Active,
    Inactive,
    Unknown,
}

/// Profiling counters can stick at zero after an Xid. From one until they next rise, a zero
/// proves nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Doubt {
    since: Option<Duration>,
}

impl Doubt {
    pub(super) fn raise(&mut self, at: Duration) {
        self.since = Some(at);
    }

    pub(super) fn is_raised(self) -> bool {
        self.since.is_some()
    }

    pub(super) fn observe(&mut self, sample: &Sample) {
        if sample.readings.value(Signal::GraphicsActive) > Some(0.0) {
            let delay = sample.pace.period(Signal::GraphicsActive) * PERIODS_OF_DELAY;
            self.since.take_if(|since| sample.at >= *since + delay);
        }
    }
}

/// What is known of one GPU or instance once a sample has been taken in.
pub(super) struct Signs<'a> {
    pub(super) sample: &'a Sample,
    pub(super) latest: &'a Latest,
    pub(super) usage: &'a Usage,
    pub(super) doubt: &'a Doubt,
    /// For a board in MIG mode.
    pub(super) instances: Option<Activity>,
}

impl Signs<'_> {
    /// With the longest gap that the verdict can bridge. `None` if the sample says nothing new.
    pub(super) fn judge(&self, config: &Config) -> Option<(Activity, Duration)> {
        let Self { sample, latest, usage, doubt, instances } = self;
        let threshold = config.idle.threshold;
        let latest = |signal| latest.with_period(signal, sample.at, &config.sampling);
        // A mean over a stretched period must not thin a burst out below the threshold.
        let as_in_one_second = |(mean, period): (f64, Duration)| mean * period.as_secs_f64();
        let traffic = |&signal: &Signal| Some((usage.bytes_per_second(signal)?, latest(signal)?.1));
        // A slow driver leaves long gaps between readings of the video engines. The processes' own
        // utilization covers those.
        let has_gaps = BUSY[1..]
            .iter()
            .filter_map(|&own| latest(own))
            .any(|(_, period)| period > MAX_ACTIVITY_GAP);
        let in_gaps = if has_gaps {
            latest(Signal::ActiveProcesses).map(|(count, _)| count > 0.0)
        } else {
            Some(false)
        };
        let active = in_gaps == Some(true)
            || latest(Signal::PcieActive).is_some_and(|(flag, _)| flag == 1.0)
            || BUSY.into_iter().filter_map(latest).any(|(ratio, _)| ratio >= threshold)
            || ENGINES.into_iter().filter_map(latest).any(|own| as_in_one_second(own) >= threshold)
            || (Signal::TRAFFIC.iter().filter_map(traffic))
                .any(|own| as_in_one_second(own) > ACTIVE_BYTES_PER_SECOND);

        let is_new = |signal| sample.readings.value(signal).is_some();
        let engine = latest(Signal::GraphicsActive).filter(|_| doubt.since.is_none());
        let utilization = latest(Signal::Utilization);
        let covered = engine.filter(|_| utilization.is_none() && instances.is_none());
        let gap = covered.map_or(MAX_ACTIVITY_GAP, |(_, period)| reach(period));
        let activity = match instances {
            _ if active => Activity::Active,
            Some(activity) => *activity,
            None if in_gaps.is_none() => Activity::Unknown,
            None if utilization.is_some() => {
                is_new(Signal::Utilization).then_some(Activity::Inactive)?
            }
            None if engine.is_some() => {
                is_new(Signal::GraphicsActive).then_some(Activity::Inactive)?
            }
            None => Activity::Unknown,
        };
        Some((activity, gap))
    }
}
