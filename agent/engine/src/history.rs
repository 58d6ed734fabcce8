//! The flight recorder: every sample of the last minutes, packed, and the faults beside them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{ClassifiedXid, Readings, Signal, Unknown, XidClass};
use serde::{Deserialize, Serialize};

/// Each reel can be read by itself, so the oldest can be dropped.
const REEL: Duration = Duration::from_secs(10);

const MAX_NOTES: usize = 1_024;

/// Most readings repeat or are round, which leaves two to five bytes for each.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Packed {
    Same,
    Thousandths(u64),
    Exact(f64),
    Failed(u8, u32),
}

const CAUSES: [Unknown; 7] = [
    Unknown::Unsupported,
    Unknown::Denied,
    Unknown::InUse,
    Unknown::OutOfRange,
    Unknown::Lost,
    Unknown::DriverGone,
    Unknown::ResetRequired,
];

impl Packed {
    fn of(reading: Result<f64, Unknown>) -> Self {
        match reading {
            Ok(value) => {
                let thousandths = (value * 1e3).round() as u64;
                if thousandths as f64 / 1e3 == value {
                    Self::Thousandths(thousandths)
                } else {
                    Self::Exact(value)
                }
            }
            Err(Unknown::Error(code)) => Self::Failed(u8::MAX, code),
            Err(cause) => {
                Self::Failed(CAUSES.iter().take_while(|&&own| own != cause).count() as u8, 0)
            }
        }
    }

    fn reading(self) -> Option<Result<f64, Unknown>> {
        match self {
            Self::Same => None,
            Self::Thousandths(count) => Some(Ok(count as f64 / 1e3)),
            Self::Exact(value) => Some(Ok(value)),
            Self::Failed(cause, code) => {
                Some(Err(CAUSES.get(usize::from(cause)).copied().unwrap_or(Unknown::Error(code))))
            }
        }
    }
}

/// Milliseconds since the reel's start, and the readings.
type Frame = (u32, Vec<(u8, Packed)>);

#[derive(Clone, Debug, Default)]
struct Reel {
    start: Duration,
    bytes: Vec<u8>,
}

/// One GPU's or instance's samples. A copy is cheap, and does not change.
#[derive(Clone, Debug, Default)]
pub struct SampleHistory {
    full: Arc<VecDeque<Arc<Reel>>>,
    open: Reel,
}

#[derive(Default)]
pub(super) struct Recorder {
    pub(super) tape: SampleHistory,
    /// Since the open reel began.
    last: Readings,
    frame: Frame,
}

impl Recorder {
    pub(super) fn record(
        &mut self,
        at: Duration,
        readings: impl Iterator<Item = (Signal, Result<f64, Unknown>)>,
        span: Duration,
    ) {
        let SampleHistory { full, open } = &mut self.tape;
        if open.bytes.is_empty() || at >= open.start + REEL {
            let full = Arc::make_mut(full);
            full.push_back(open.clone().into());
            full.retain(|reel| !reel.bytes.is_empty() && reel.start + REEL + span > at);
            let start = Duration::from_millis(at.as_millis() as u64);
            (open.start, self.last) = (start, Readings::default());
            open.bytes.clear();
        }
        self.frame.0 = at.saturating_sub(open.start).as_millis() as u32;
        self.frame.1.clear();
        for (signal, reading) in readings {
            let packed = if self.last.get(signal) == Some(reading) {
                Packed::Same
            } else {
                Packed::of(reading)
            };
            self.frame.1.push((signal as u8, packed));
            self.last.set(signal, reading);
        }
        if !self.frame.1.is_empty() {
            postcard::to_io(&self.frame, &mut open.bytes).expect("writing to memory");
        }
    }
}

impl SampleHistory {
    /// The oldest first, to the millisecond.
    pub fn since(&self, start: Duration) -> impl Iterator<Item = (Duration, Readings)> {
        let reels = self.full.iter().map(Arc::as_ref).chain([&self.open]);
        reels
            .filter(move |reel| reel.start + REEL > start)
            .flat_map(Reel::play)
            .filter(move |&(at, _)| at >= start)
    }
}

impl Reel {
    fn play(&self) -> impl Iterator<Item = (Duration, Readings)> {
        let (mut rest, mut last) = (&self.bytes[..], Readings::default());
        std::iter::from_fn(move || {
            let ((milliseconds, values), after) = postcard::take_from_bytes::<Frame>(rest).ok()?;
            rest = after;
            let mut readings = Readings::default();
            for (signal, packed) in values {
                let signal = Signal::ALL[usize::from(signal)];
                let reading = packed.reading().or(last.get(signal))?;
                [&mut last, &mut readings].into_iter().for_each(|own| own.set(signal, reading));
            }
            Some((self.start + Duration::from_millis(milliseconds.into()), readings))
        })
    }
}

#[derive(Clone, Debug)]
pub enum FaultRecord {
    Xid(ClassifiedXid),
    /// By index.
    Lost(u32),
    ResetRequired(u32),
}

#[derive(Default)]
pub(super) struct Notes(pub(super) VecDeque<(Duration, FaultRecord)>);

impl Notes {
    pub(super) fn add(&mut self, at: Duration, note: FaultRecord, span: Duration) {
        self.0.retain(|&(then, _)| then + span >= at);
        if self.0.len() >= MAX_NOTES {
            // A flood of a job's own Xids must not push out the fault that caused it.
            let is_minor = |note: &FaultRecord| matches!(note, FaultRecord::Xid(xid) if xid.description.class == XidClass::Application);
            // Nor must the made-up codes of a garbled log.
            let is_mild =
                |note: &FaultRecord| matches!(note, FaultRecord::Xid(report) if !report.is_grave());
            let minor = self.0.iter().position(|(_, note)| is_minor(note));
            let mild = || self.0.iter().position(|(_, note)| is_mild(note));
            self.0.remove(minor.or_else(mild).unwrap_or(0));
        }
        self.0.push_back((at, note));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reading() -> impl Strategy<Value = Result<f64, Unknown>> {
        let cause =
            prop_oneof![prop::sample::select(&CAUSES[..]), any::<u32>().prop_map(Unknown::Error)];
        prop_oneof![
            Just(Ok(0.0)),
            (-9..99).prop_map(|own| Ok(f64::from(own) / 100.0)),
            (0.0..1e14).prop_map(Ok),
            cause.prop_map(Err)
        ]
    }

    proptest! {
        #[test]
        fn the_tape_gives_back_exactly_what_it_was_given_within_its_span(
            samples in prop::collection::vec((0..3_000_u64, prop::collection::vec((prop::sample::select(Signal::ALL), reading()), 1..6)), 1..99),
        ) {
            let (mut recorder, mut at, mut given) = (Recorder::default(), Duration::ZERO, Vec::new());
            let span = Duration::from_secs(30);
            for (milliseconds, values) in samples {
                let mut readings = Readings::default();
                values.into_iter().for_each(|(signal, reading)| readings.set(signal, reading));
                at += Duration::from_millis(milliseconds);
                recorder.record(at, readings.iter(), span);
                given.push((at, readings));
            }
            given.retain(|own| own.0 + span >= at);
            prop_assert_eq!(recorder.tape.since(at.saturating_sub(span)).collect::<Vec<_>>(), given);
            prop_assert!(recorder.tape.full.len() <= 4);
        }
    }
}
