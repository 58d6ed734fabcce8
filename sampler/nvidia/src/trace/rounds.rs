//! Logs of several GPUs that do not say which is which. nvidia-smi prints the GPUs in a fixed
//! order, in a quick round, and then pauses.

use super::rows::Row;
use super::stamp::Stamp;
use gpuwarden_sampler::Signal;

const MAX_GPUS: usize = 16;

#[derive(Clone)]
pub(super) struct Rounds {
    pub(super) gpus: u32,
    /// The usual step from the end of one round to the start of the next.
    pause: i64,
    last: Option<(Stamp, u32)>,
}

/// The steps between the rows, if they are evidence. Rounded stamps bunch up by themselves.
fn steps(rows: &[Row]) -> Option<Vec<i64>> {
    rows.iter().find(|row| row.stamp.resolution <= 1_000)?;
    rows.windows(2).map(|pair| pair[1].stamp.since(&pair[0].stamp)).collect()
}

fn median(steps: impl Iterator<Item = i64>) -> Option<i64> {
    let mut steps: Vec<_> = steps.collect();
    steps.sort_unstable();
    steps.get(steps.len() / 2).copied()
}

impl Rounds {
    pub(super) fn detect(rows: &[Row]) -> Option<Self> {
        let steps = steps(rows).filter(|_| !rows.iter().any(|row| row.identifies))?;
        (2..=MAX_GPUS).filter(|gpus| steps.len() + 1 >= 2 * gpus).find_map(|gpus| {
            let pause = median(steps.iter().copied().skip(gpus - 1).step_by(gpus))?;
            let misfits =
                |&(n, &step): &(usize, &i64)| (step > pause / 3) != (n % gpus == gpus - 1);
            let regular =
                steps.iter().enumerate().filter(misfits).count() * 8 * gpus <= steps.len();
            regular.then_some(Self { gpus: gpus as u32, pause, last: None })
        })
    }

    /// The next row's place in its round. A slow call can pause a round, but seldom for that long.
    pub(super) fn position(&mut self, stamp: Stamp) -> u32 {
        let in_round =
            |last: &Stamp| stamp.since(last).is_some_and(|step| step <= self.pause / 4 * 3);
        let position = match self.last {
            Some((last, position)) if in_round(&last) => (position + 1) % self.gpus,
            _ => 0,
        };
        self.last = Some((stamp, position));
        position
    }
}

/// Whether rows with no regular rounds still look like those of several GPUs: they come in
/// bunches, or each is far more like the row a few above it than like its neighbour.
pub(super) fn look_mixed(rows: &[Row]) -> bool {
    let bunched = steps(rows).is_some_and(|steps| {
        let usual = median(steps.iter().copied()).unwrap_or(0);
        let long = steps.iter().filter(|&&step| step > 4 * usual);
        long.count() * 2 * MAX_GPUS > steps.len().max(4 * MAX_GPUS)
    });
    let repeats = |signal: Signal| {
        let change = |lag: usize| -> f64 {
            let pairs = rows.iter().zip(&rows[lag..]);
            pairs
                .filter_map(|(a, b)| {
                    Some((a.readings.value(signal)? - b.readings.value(signal)?).abs())
                })
                .sum()
        };
        (2..=MAX_GPUS).any(|lag| rows.len() >= 4 * lag && change(lag) * 4.0 < change(1))
    };
    let signals = [
        Signal::Utilization,
        Signal::Power,
        Signal::MemoryUsed,
        Signal::Temperature,
        Signal::EccCorrected,
    ];
    !rows.iter().any(|row| row.identifies) && (bunched || signals.into_iter().any(repeats))
}
