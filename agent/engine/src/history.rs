//! The flight recorder: every sample of the last minutes, packed, and the faults beside them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{ClassifiedXid, Readings, Signal, Unknown, XidClass};
use serde::{Deserialize, Serialize};

/// Each chunk can be read by itself, so the oldest can be dropped.
const CHUNK_LENGTH: Duration = Duration::from_secs(10);

const MAX_FAULT_RECORDS: usize = 1_024;

/// Most readings repeat or are round, which leaves two to five bytes for each.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum PackedReading {
    /// The same as the last reading of that signal in the chunk.
    Same,
    Thousandths(u64),
    Exact(f64),
    /// The position in `CAUSES`, or else the driver's code.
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

impl PackedReading {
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
                let position = CAUSES.iter().position(|&known| known == cause);
                Self::Failed(position.unwrap_or(CAUSES.len()) as u8, 0)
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

#[derive(Default, Serialize, Deserialize)]
struct PackedSample {
    /// Since the start of its chunk.
    milliseconds: u32,
    /// Each with its signal's position in `Signal::ALL`.
    readings: Vec<(u8, PackedReading)>,
}

#[derive(Clone, Debug, Default)]
struct Chunk {
    start: Duration,
    bytes: Vec<u8>,
}

/// One GPU's or instance's samples. A copy is cheap, and does not change.
#[derive(Clone, Debug, Default)]
pub struct SampleHistory {
    full: Arc<VecDeque<Arc<Chunk>>>,
    open: Chunk,
}

#[derive(Default)]
pub(super) struct Recorder {
    pub(super) history: SampleHistory,
    /// The latest readings since the open chunk began.
    last: Readings,
    /// It is reused, so that recording a sample allocates nothing.
    buffer: PackedSample,
}

impl Recorder {
    pub(super) fn record(
        &mut self,
        at: Duration,
        readings: impl Iterator<Item = (Signal, Result<f64, Unknown>)>,
        span: Duration,
    ) {
        let SampleHistory { full, open } = &mut self.history;
        if open.bytes.is_empty() || at >= open.start + CHUNK_LENGTH {
            let full = Arc::make_mut(full);
            full.push_back(open.clone().into());
            full.retain(|chunk| !chunk.bytes.is_empty() && chunk.start + CHUNK_LENGTH + span > at);
            open.start = Duration::from_millis(at.as_millis() as u64);
            self.last = Readings::default();
            open.bytes.clear();
        }
        self.buffer.milliseconds = at.saturating_sub(open.start).as_millis() as u32;
        self.buffer.readings.clear();
        for (signal, reading) in readings {
            let packed = if self.last.get(signal) == Some(reading) {
                PackedReading::Same
            } else {
                PackedReading::of(reading)
            };
            self.buffer.readings.push((signal as u8, packed));
            self.last.set(signal, reading);
        }
        if !self.buffer.readings.is_empty() {
            postcard::to_io(&self.buffer, &mut open.bytes).expect("writing to memory");
        }
    }
}

impl SampleHistory {
    /// The oldest first, to the millisecond.
    pub fn since(&self, start: Duration) -> impl Iterator<Item = (Duration, Readings)> {
        let chunks = self.full.iter().map(Arc::as_ref).chain([&self.open]);
        chunks
            .filter(move |chunk| chunk.start + CHUNK_LENGTH > start)
            .flat_map(Chunk::samples)
            .filter(move |&(at, _)| at >= start)
    }
}

impl Chunk {
    fn samples(&self) -> impl Iterator<Item = (Duration, Readings)> {
        let mut unread = self.bytes.as_slice();
        let mut last = Readings::default();
        std::iter::from_fn(move || {
            let (sample, rest) = postcard::take_from_bytes::<PackedSample>(unread).ok()?;
            unread = rest;
            let mut readings = Readings::default();
            for (position, packed) in sample.readings {
                let signal = Signal::ALL[usize::from(position)];
                let reading = packed.reading().or(last.get(signal))?;
                last.set(signal, reading);
                readings.set(signal, reading);
            }
            Some((self.start + Duration::from_millis(sample.milliseconds.into()), readings))
        })
    }
}

/// A fault that is shown beside the samples of an incident.
#[derive(Clone, Debug)]
pub enum FaultRecord {
    Xid(ClassifiedXid),
    /// The GPU at that index has fallen off the bus.
    Lost(u32),
    /// The GPU at that index needs a reset.
    ResetRequired(u32),
}

/// The faults of the last minutes with their times, the oldest first.
#[derive(Default)]
pub(super) struct FaultRecords(pub(super) VecDeque<(Duration, FaultRecord)>);

impl FaultRecords {
    pub(super) fn add(&mut self, at: Duration, record: FaultRecord, span: Duration) {
        self.0.retain(|&(then, _)| then + span >= at);
        if self.0.len() >= MAX_FAULT_RECORDS {
            self.0.remove(self.least_important());
        }
        self.0.push_back((at, record));
    }

    /// A flood of application Xids must not push out the fault that caused it. Nor must the
    /// made-up codes of a garbled log.
    fn least_important(&self) -> usize {
        let oldest_xid = |is_wanted: fn(&ClassifiedXid) -> bool| {
            self.0.iter().position(
                |(_, record)| matches!(record, FaultRecord::Xid(report) if is_wanted(report)),
            )
        };
        oldest_xid(|xid| xid.description.class == XidClass::Application)
            .or_else(|| oldest_xid(|report| !report.is_grave()))
            .unwrap_or(0)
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
            (-9..99).prop_map(|percent| Ok(f64::from(percent) / 100.0)),
            (0.0..1e14).prop_map(Ok),
            cause.prop_map(Err)
        ]
    }

    proptest! {
        #[test]
        fn the_history_gives_back_exactly_what_it_was_given_within_its_span(
            samples in prop::collection::vec((0..3_000_u64, prop::collection::vec((prop::sample::select(Signal::ALL), reading()), 1..6)), 1..99),
        ) {
            let mut recorder = Recorder::default();
            let mut at = Duration::ZERO;
            let mut given = Vec::new();
            let span = Duration::from_secs(30);
            for (milliseconds, values) in samples {
                let mut readings = Readings::default();
                for (signal, reading) in values {
                    readings.set(signal, reading);
                }
                at += Duration::from_millis(milliseconds);
                recorder.record(at, readings.iter(), span);
                given.push((at, readings));
            }
            given.retain(|(then, _)| *then + span >= at);
            prop_assert_eq!(recorder.history.since(at.saturating_sub(span)).collect::<Vec<_>>(), given);
            prop_assert!(recorder.history.full.len() <= 4);
        }
    }
}
