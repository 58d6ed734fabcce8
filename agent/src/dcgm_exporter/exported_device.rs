//! A GPU or MIG instance that has series, and each field's value for it.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use gpuwarden_engine::{GpuSnapshot, Snapshot};
use gpuwarden_sampler::FieldValue::{self, Double, Integer, Text};
use gpuwarden_sampler::{Fields, Readings, Signal};

use super::devices::DeviceSelection;
use super::fields::{FieldSource, MIB, RESERVED_MEMORY};

/// The ids of DCGM's profiling fields.
const PROFILING_FIELDS: Range<u16> = 1000..1100;

pub(super) struct ExportedDevice<'a> {
    pub(super) gpu: &'a GpuSnapshot,
    /// The MIG instance, or else the GPU again.
    pub(super) partition: &'a GpuSnapshot,
    /// The GPU's samples of the last few seconds.
    recent_samples: Rc<[(Duration, Readings)]>,
}

impl<'a> ExportedDevice<'a> {
    pub(super) fn all(snapshot: &'a Snapshot, selection: &DeviceSelection) -> Vec<Self> {
        let mut devices = Vec::new();
        for gpu in snapshot.gpus.iter().filter(|gpu| !gpu.info.uuid.is_empty()) {
            // This is long enough for two readings of the links, which a rate needs.
            let span = gpu.pace.unwrap_or_default().period(Signal::PcieTx).mul_f64(2.75);
            let recent_samples: Rc<[_]> =
                gpu.history.since(snapshot.at.saturating_sub(span)).collect();
            let device =
                |partition| Self { gpu, partition, recent_samples: recent_samples.clone() };
            if selection.includes_whole(gpu) {
                devices.push(device(gpu));
            }
            if selection.includes_instances() {
                devices.extend(gpu.instances.iter().map(device));
            }
        }
        devices
    }

    pub(super) fn instance_id(&self) -> Option<u32> {
        self.partition.mig.as_ref().map(|mig| mig.id)
    }

    /// An instance has its own memory and engines, and repeats the rest from its GPU.
    fn latest(&self, signal: Signal) -> Option<f64> {
        let is_per_instance = Signal::ENGINES.contains(&signal)
            || matches!(signal, Signal::MemoryUsed | Signal::MemoryTotal);
        let device = if is_per_instance { self.partition } else { self.gpu };
        device.readings.value(signal)
    }

    fn newest_first(&self, signal: Signal) -> impl Iterator<Item = (Duration, f64)> {
        let samples = self.recent_samples.iter().rev();
        samples.filter_map(move |(at, readings)| Some((*at, readings.value(signal)?)))
    }

    /// The increase per second, unless the counter has restarted.
    fn rate(&self, signal: Signal) -> Option<f64> {
        let mut readings = self.newest_first(signal);
        let (end, after) = readings.next()?;
        let (start, before) = readings.last()?;
        (after >= before && end > start).then(|| (after - before) / (end - start).as_secs_f64())
    }

    fn mean_power(&self) -> Option<f64> {
        let latest = self.latest(Signal::Power)?;
        let end = self.recent_samples.last().map_or(Duration::ZERO, |(at, _)| *at);
        let last_second: Vec<f64> = self
            .newest_first(Signal::Power)
            .take_while(|&(at, _)| at + Duration::from_secs(1) > end)
            .map(|(_, watts)| watts)
            .collect();
        if last_second.is_empty() {
            return Some(latest);
        }
        Some(last_second.iter().sum::<f64>() / last_second.len() as f64)
    }

    /// In bytes. An older driver reports no reserve, and counts it as used.
    fn usable_memory(&self, fields: &Fields) -> Option<f64> {
        let reserved = match fields.get(&self.gpu.info.uuid, self.instance_id(), RESERVED_MEMORY)? {
            Ok(Integer(mebibytes)) => mebibytes * MIB,
            _ => 0.0,
        };
        Some(self.latest(Signal::MemoryTotal)? - reserved)
    }

    /// An instance repeats its GPU's value, except of the reserved memory and the profiling fields.
    fn requested_field(&self, id: u16, fields: &Fields) -> Option<FieldValue> {
        if PROFILING_FIELDS.contains(&id) && self.instance_id().is_some() {
            return None;
        }
        let instance_id = if id == RESERVED_MEMORY { self.instance_id() } else { None };
        fields.get(&self.gpu.info.uuid, instance_id, id)?.ok()
    }

    /// The value in DCGM's unit. It is also `None` for the sources that have several series.
    pub(super) fn value(&self, source: FieldSource, fields: &Fields) -> Option<FieldValue> {
        if !self.gpu.up && !matches!(source, FieldSource::Identity(_)) {
            return None;
        }
        match source {
            FieldSource::Identity(read) => read(&self.gpu.info).map(Text),
            FieldSource::Whole(signal, factor) => Some(Integer(self.latest(signal)? * factor)),
            FieldSource::Real(signal) => self.latest(signal).map(Double),
            FieldSource::MeanPower => self.mean_power().map(Double),
            FieldSource::Rate(signals, factor) => {
                let total: Option<f64> = signals.iter().map(|&signal| self.rate(signal)).sum();
                Some(Integer(total? * factor))
            }
            FieldSource::FreeMemory => {
                let free = self.usable_memory(fields)? - self.latest(Signal::MemoryUsed)?;
                Some(Integer(free.max(0.0) / MIB))
            }
            FieldSource::UsedShare => {
                let usable = self.usable_memory(fields).filter(|&bytes| bytes > 0.0)?;
                Some(Double(self.latest(Signal::MemoryUsed)? / usable))
            }
            // DCGM has 3 for success. We cannot tell its other states apart, and report 1 for them.
            FieldSource::FabricStatus => {
                let is_ready = self.latest(Signal::FabricReady)? == 1.0;
                Some(Integer(if is_ready { 3.0 } else { 1.0 }))
            }
            FieldSource::Requested(id) => self.requested_field(id, fields),
            FieldSource::LastXid
            | FieldSource::Xids(_)
            | FieldSource::ClockEvents(_)
            | FieldSource::Peers => None,
        }
    }
}
