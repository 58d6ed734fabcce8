//! The GPUs and MIG instances that have series, and each field's value for one of them.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use gpuwarden_engine::{GpuSnapshot, Snapshot};
use gpuwarden_sampler::FieldValue::{self, Double, Integer, Text};
use gpuwarden_sampler::{Fields, Readings, Signal};

use super::table::{RESERVED_MEMORY, Source};

const MIB: f64 = 1_048_576.0;

/// `--devices`. By default, a GPU's instances stand in its place.
#[derive(Clone, Debug, Default)]
pub(super) struct Devices {
    /// By index.
    boards: Option<Vec<RangeInclusive<u32>>>,
    instances: bool,
}

impl FromStr for Devices {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|own| !own.is_empty())
        };
        let (mut devices, expected) = (Self::default(), "expected f, g, g:0,2-4, i or g+i");
        for part in text.split('+').filter(|_| text != "f") {
            match part.split_once(':') {
                None if part == "g" => devices.boards = Some(vec![0..=u32::MAX]),
                None if part == "i" => devices.instances = true,
                Some(("g", list)) => {
                    devices.boards =
                        Some(list.split(',').map(range).collect::<Option<_>>().ok_or(expected)?)
                }
                Some(("i", _)) => {
                    return Err(
                        "only DCGM knows its ids of instances, so choose all of them with i",
                    );
                }
                _ => return Err(expected),
            }
        }
        Ok(devices)
    }
}

pub(super) struct Entity<'a> {
    pub(super) board: &'a GpuSnapshot,
    /// The instance, or else the board again.
    pub(super) part: &'a GpuSnapshot,
    /// The board's samples of the last seconds.
    recent: std::rc::Rc<[(Duration, Readings)]>,
}

impl Devices {
    pub(super) fn of<'a>(&self, snapshot: &'a Snapshot) -> Vec<Entity<'a>> {
        let mut entities = Vec::new();
        for board in snapshot.gpus.iter().filter(|own| !own.info.uuid.is_empty()) {
            let is_default = self.boards.is_none() && !self.instances;
            let is_listed = self.boards.iter().flatten().any(|own| own.contains(&board.info.index));
            let whole = (is_listed || (is_default && board.instances.is_empty())).then_some(board);
            let instances = board.instances.iter().filter(|_| is_default || self.instances);
            // Enough for two readings of the links.
            let span = board.pace.unwrap_or_default().period(Signal::PcieTx).mul_f64(2.75);
            let recent: std::rc::Rc<[_]> =
                board.history.since(snapshot.at.saturating_sub(span)).collect();
            entities.extend(whole.into_iter().chain(instances).map(|part| Entity {
                board,
                part,
                recent: recent.clone(),
            }));
        }
        entities
    }
}

impl Entity<'_> {
    pub(super) fn instance(&self) -> Option<u32> {
        self.part.mig.as_ref().map(|mig| mig.id)
    }

    /// An instance has its own memory and engines, and repeats the rest from its board.
    fn signal(&self, signal: Signal) -> Option<f64> {
        let is_own = Signal::ENGINES.contains(&signal)
            || matches!(signal, Signal::MemoryUsed | Signal::MemoryTotal);
        if is_own { self.part } else { self.board }.readings.value(signal)
    }

    /// The newest first.
    fn history(&self, signal: Signal) -> impl Iterator<Item = (Duration, f64)> {
        self.recent.iter().rev().filter_map(move |(at, own)| Some((*at, own.value(signal)?)))
    }

    fn rate(&self, signal: Signal) -> Option<f64> {
        let mut history = self.history(signal);
        let ((end, after), (start, before)) = (history.next()?, history.last()?);
        (after >= before && end > start).then(|| (after - before) / (end - start).as_secs_f64())
    }

    fn mean_power(&self) -> Option<f64> {
        let (latest, end) =
            (self.signal(Signal::Power)?, self.recent.last().map_or(Duration::ZERO, |own| own.0));
        let second =
            self.history(Signal::Power).take_while(|&(at, _)| at + Duration::from_secs(1) > end);
        let (count, sum) =
            second.fold((0.0, 0.0), |(count, sum), (_, watts)| (count + 1.0, sum + watts));
        Some(if count > 0.0 { sum / count } else { latest })
    }

    /// In bytes. An older driver counts its reserve as used.
    fn usable_memory(&self, fields: &Fields) -> Option<f64> {
        let reserved = match fields.get(&self.board.info.uuid, self.instance(), RESERVED_MEMORY) {
            Some(Ok(Integer(mebibytes))) => mebibytes * MIB,
            Some(_) => 0.0,
            None => return None,
        };
        Some(self.signal(Signal::MemoryTotal)? - reserved)
    }

    /// In DCGM's unit. `None` also for the sources that are no single value.
    pub(super) fn value(&self, source: Source, fields: &Fields) -> Option<FieldValue> {
        Some(match source {
            Source::Identity(read) => Text(read(&self.board.info)?),
            _ if !self.board.up => return None,
            Source::Whole(signal, factor) => Integer(self.signal(signal)? * factor),
            Source::Real(signal) => Double(self.signal(signal)?),
            Source::MeanPower => Double(self.mean_power()?),
            Source::Rate(signals, factor) => {
                Integer(signals.iter().map(|&own| self.rate(own)).sum::<Option<f64>>()? * factor)
            }
            Source::FreeMemory => Integer(
                (self.usable_memory(fields)? - self.signal(Signal::MemoryUsed)?).max(0.0) / MIB,
            ),
            Source::UsedShare => Double(
                self.signal(Signal::MemoryUsed)?
                    / self.usable_memory(fields).filter(|&own| own > 0.0)?,
            ),
            // DCGM has 3 for success. Its codes for the ways to fall short of that are one to us.
            Source::FabricStatus => {
                Integer(if self.signal(Signal::FabricReady)? == 1.0 { 3.0 } else { 1.0 })
            }
            Source::Asked(1000..1100) if self.instance().is_some() => return None,
            Source::Asked(id) => fields
                .get(&self.board.info.uuid, self.instance().filter(|_| id == RESERVED_MEMORY), id)?
                .ok()?,
            Source::LastXid | Source::Xids { .. } | Source::ClockEvents { .. } | Source::Peers => {
                return None;
            }
        })
    }
}
