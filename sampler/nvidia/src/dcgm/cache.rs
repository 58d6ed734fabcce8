//! Reads one GPU's or MIG instance's fields from the engine's cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::Dcgm;
use super::api::{self, Entity, FieldValue};
use super::fields::{self, Field};
use crate::meter::Meters;
use crate::signal::{Signal, SignalSet};
use crate::source::{Gpu, Harvest, Query};
use crate::{Pace, Unknown};

pub(super) const TABLES: [&[Field]; 2] = [fields::PREFERRED, fields::FALLBACKS];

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

pub(super) struct Cache {
    pub(super) dcgm: Arc<Dcgm>,
    pub(super) entity: Entity,
    /// The fields that are not watched, and why.
    pub(super) refused: Vec<(u16, Unknown)>,
    values: Vec<FieldValue>,
    seen: [Option<Seen>; Signal::ALL.len()],
    meters: Meters,
}

#[derive(Clone, Copy)]
struct Seen {
    /// The engine's, which is on a wall clock and perhaps another machine's.
    timestamp: i64,
    /// When we found that timestamp new.
    renewed_at: Option<Instant>,
    read_at: Instant,
}

impl Cache {
    pub(super) fn new(dcgm: Arc<Dcgm>, entity: Entity, refused: Vec<(u16, Unknown)>) -> Self {
        let values = vec![FieldValue::EMPTY; BATCH];
        Self { dcgm, entity, refused, values, seen: [None; _], meters: Meters::default() }
    }

    fn read_batch(&mut self, batch: &[Field], into: &mut Harvest) {
        let ids: ArrayVec<_, BATCH> = batch.iter().map(|field| field.id).collect();
        let done = self.dcgm.fetch(self.entity, &ids, 0, &mut self.values);
        for field in batch {
            let reading = match done {
                Ok(()) => self.decode(field, batch.len()),
                Err(cause) => Some(Err(cause)),
            };
            reading.into_iter().for_each(|reading| into.readings.set(field.signal, reading));
        }
    }

    /// `None` before the first value, and once the engine has stopped renewing it.
    fn decode(&mut self, field: &Field, fetched: usize) -> Option<Result<f64, Unknown>> {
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
        let now = Instant::now();
        // The first value may be hours old, so a proof of life counts only once it is renewed.
        let is_proof = SignalSet::OTHER_PROOFS.and(&[Signal::MemoryUsed]).contains(field.signal);
        let first = Seen {
            timestamp: value.timestamp,
            renewed_at: (!is_proof).then_some(now),
            read_at: now,
        };
        let seen = self.seen[field.signal as usize].get_or_insert(first);
        if seen.timestamp != value.timestamp {
            seen.timestamp = value.timestamp;
            seen.renewed_at = Some(now);
        }
        let span = now - seen.read_at;
        seen.read_at = now;
        let period = watch_period(field.signal, self.dcgm.interval);
        (now - seen.renewed_at? <= period + period / 2 + Duration::from_millis(250)).then(|| {
            self.meters.of(field.signal).map_or(Ok(number), |meter| meter.add_rate(number, span))
        })
    }
}

impl Gpu for Cache {
    fn queries(&self) -> Vec<Query> {
        let fallbacks = TABLES[1].iter().map(|field| field.signal).collect();
        let all = SignalSet::ALL - SignalSet::of(&[Signal::MigInstances]);
        [all, fallbacks].map(|signals| Query::new("dcgmEntitiesGetLatestValues", signals)).into()
    }

    fn read(&mut self, query: usize, wanted: SignalSet, into: &mut Harvest) {
        let mut watched = ArrayVec::<Field, { Signal::ALL.len() }>::new();
        for signal in wanted.iter() {
            let field = TABLES[query].iter().find(|field| field.signal == signal);
            let refusal = |id| self.refused.iter().find(|(own, _)| *own == id);
            match field.map(|field| (field, refusal(field.id))) {
                Some((field, None)) => watched.push(*field),
                Some((_, Some(&(_, cause)))) => into.readings.set(signal, Err(cause)),
                None => into.readings.set(signal, Err(Unknown::Unsupported)),
            }
        }
        watched.chunks(BATCH).for_each(|batch| self.read_batch(batch, into));
    }
}
