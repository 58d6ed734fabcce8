//! Reads one GPU's or MIG instance's fields from the engine's cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use gpuwarden_sampler::{Device, Meters, Pace, Query, Signal, SignalSet, TickOutput, Unknown};

use super::api::{self, Entity, RawValue};
use super::connection::DcgmConnection;
use super::fields::{self, DcgmField};
use super::watch::RefusedField;

/// The fields of each query.
const TABLES: [&[DcgmField]; 2] = [fields::PREFERRED, fields::FALLBACKS];

/// Each value takes 4 KiB, so they are fetched a few at a time.
const BATCH: usize = 16;

/// NVML's code for an error whose cause is unknown.
const FAILED_IN_THE_ENGINE: Unknown = Unknown::Error(999);

/// A profiling value is a mean over one period, so the engine renews those a little less often
/// than we read them, and none goes unread.
pub(super) fn watch_period(signal: Signal, interval: Duration) -> Duration {
    let period = Pace::every(interval).period(signal);
    if SignalSet::PROFILING.contains(signal) { period + period / 4 } else { period }
}

pub(super) struct CacheReader {
    pub(super) dcgm: Arc<DcgmConnection>,
    pub(super) entity: Entity,
    /// The fields that are not watched, and why.
    pub(super) refused: Vec<RefusedField>,
    values: Vec<RawValue>,
    last_values: [Option<LastValue>; Signal::ALL.len()],
    meters: Meters,
}

#[derive(Clone, Copy)]
struct LastValue {
    /// The engine's timestamp, which is on a wall clock, and perhaps on another machine's.
    timestamp: i64,
    /// When we found that timestamp new.
    renewed_at: Option<Instant>,
    read_at: Instant,
}

impl CacheReader {
    pub(super) fn new(
        dcgm: Arc<DcgmConnection>,
        entity: Entity,
        refused: Vec<RefusedField>,
    ) -> Self {
        let values = vec![RawValue::EMPTY; BATCH];
        Self { dcgm, entity, refused, values, last_values: [None; _], meters: Meters::default() }
    }

    fn read_batch(&mut self, batch: &[DcgmField], output: &mut TickOutput) {
        let ids: ArrayVec<_, BATCH> = batch.iter().map(|field| field.id).collect();
        let result = self.dcgm.fetch(self.entity, &ids, api::CACHED, &mut self.values);
        for field in batch {
            let reading = match result {
                Ok(()) => self.decode(field, batch.len()),
                Err(cause) => Some(Err(cause)),
            };
            if let Some(reading) = reading {
                output.readings.set(field.signal, reading);
            }
        }
    }

    /// `None` before the first value, and once the engine has stopped renewing it.
    fn decode(&mut self, field: &DcgmField, fetched: usize) -> Option<Result<f64, Unknown>> {
        let value = self.values[..fetched].iter().find(|value| value.field == field.id)?;
        if matches!(value.status, api::NO_DATA | api::STALE_DATA) {
            return None;
        }
        let number = match value.number().and_then(field.convert) {
            Ok(number) => number,
            // The engine keeps a plain blank for any failed call, and this one is our proof of life.
            Err(Unknown::OutOfRange) if field.signal == Signal::MemoryUsed => {
                return Some(Err(FAILED_IN_THE_ENGINE));
            }
            Err(cause) => return Some(Err(cause)),
        };

        let span = self.note_reading(field.signal, value.timestamp)?;
        Some(match self.meters.of(field.signal) {
            Some(meter) => meter.add_rate(number, span),
            None => Ok(number),
        })
    }

    /// Returns the time since the signal was last read, or `None` if its value is not fresh.
    fn note_reading(&mut self, signal: Signal, timestamp: i64) -> Option<Duration> {
        let now = Instant::now();
        // The first value may be hours old, so a proof of life counts only once it is renewed.
        let is_proof = SignalSet::OTHER_PROOFS.and(&[Signal::MemoryUsed]).contains(signal);
        let first = LastValue { timestamp, renewed_at: (!is_proof).then_some(now), read_at: now };
        let last = self.last_values[signal as usize].get_or_insert(first);
        if last.timestamp != timestamp {
            last.timestamp = timestamp;
            last.renewed_at = Some(now);
        }
        let span = now - last.read_at;
        last.read_at = now;

        let period = watch_period(signal, self.dcgm.interval);
        let max_age = period + period / 2 + Duration::from_millis(250);
        (now - last.renewed_at? <= max_age).then_some(span)
    }
}

impl Device for CacheReader {
    fn queries(&self) -> Vec<Query> {
        let fallbacks = fields::FALLBACKS.iter().map(|field| field.signal).collect();
        let all = SignalSet::ALL - SignalSet::of(&[Signal::MigInstances]);
        [all, fallbacks].map(|signals| Query::new("dcgmEntitiesGetLatestValues", signals)).into()
    }

    fn read(&mut self, query: usize, wanted: SignalSet, output: &mut TickOutput) {
        let mut watched = ArrayVec::<DcgmField, { Signal::ALL.len() }>::new();
        for signal in wanted.iter() {
            let Some(field) = TABLES[query].iter().find(|field| field.signal == signal) else {
                output.readings.set(signal, Err(Unknown::Unsupported));
                continue;
            };
            match self.refused.iter().find(|refused| refused.id == field.id) {
                Some(refused) => output.readings.set(signal, Err(refused.cause)),
                None => watched.push(*field),
            }
        }
        for batch in watched.chunks(BATCH) {
            self.read_batch(batch, output);
        }
    }
}
