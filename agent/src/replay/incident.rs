//! Replays the bundle of `gpuwarden incidents ID --json`.

use std::io::{self, BufReader, Read};
use std::time::Duration;

use anyhow::{Context, ensure};
use gpuwarden_config::Config;
use gpuwarden_engine::{FaultRecord, Input};
use gpuwarden_io::input::{Budget, too_large};
use gpuwarden_model::format::timestamp;
use gpuwarden_sampler::{GpuInfo, Signal, Unknown};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Run, Summary};
use crate::recording::{self, RecordedSample, Recording};

/// An hour of 16 GPUs at the default interval has 576,000 samples, of two or three objects each.
const MAX_OBJECTS: usize = 4_000_000;
const MAX_BYTES_WITHOUT_OBJECT: usize = 1 << 20;
const MAX_GPUS: usize = 1_024;

#[derive(Deserialize)]
struct Bundle {
    id: u64,
    recording: Option<Recording<Vec<PackedSample>, IgnoredAny>>,
}

/// A sample without the names of its signals, which would be most of its size.
#[derive(Deserialize)]
#[serde(from = "RecordedSample<String>")]
struct PackedSample {
    seconds: f64,
    readings: Box<[(Signal, Result<f64, Unknown>)]>,
}

enum Entry {
    Sample(usize, PackedSample),
    Note(Box<FaultRecord>),
}

/// Stops JSON that would take too much memory, before the parser sees it.
struct Limited<Input> {
    input: Input,
    total: Budget,
    objects: usize,
    bytes_since_object: usize,
}

impl<Input: Read> Read for Limited<Input> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.total.spend(length)?;
        let objects = buffer[..length].iter().filter(|&&byte| byte == b'}').count();
        self.objects += objects;
        self.bytes_since_object = if objects > 0 { 0 } else { self.bytes_since_object + length };
        if self.bytes_since_object > MAX_BYTES_WITHOUT_OBJECT {
            return Err(too_large("one value", MAX_BYTES_WITHOUT_OBJECT));
        }
        if self.objects > MAX_OBJECTS {
            return Err(io::Error::other("it has over 4 million objects"));
        }
        Ok(length)
    }
}

fn span(seconds: f64) -> anyhow::Result<Duration> {
    (0.0..1e10)
        .contains(&seconds)
        .then(|| Duration::from_secs_f64(seconds))
        .with_context(|| format!("{seconds} is no number of seconds"))
}

impl From<RecordedSample<String>> for PackedSample {
    /// A signal that only a later release knows is passed over.
    fn from(recorded: RecordedSample<String>) -> Self {
        let reading = |&signal: &Signal| {
            if let Some(&value) = recorded.readings.get(signal.name()) {
                return Some((signal, Ok(value)));
            }
            let is_unsupported = recorded.unavailable.get(signal.name())? == "unsupported";
            Some((
                signal,
                Err(if is_unsupported { Unknown::Unsupported } else { Unknown::Error(0) }),
            ))
        };
        Self {
            seconds: recorded.seconds,
            readings: Signal::ALL.iter().filter_map(reading).collect(),
        }
    }
}

fn unpack(at: Duration, packed: PackedSample) -> gpuwarden_sampler::Sample {
    let mut sample = gpuwarden_sampler::Sample::default();
    sample.at = at;
    for (signal, reading) in packed.readings {
        sample.readings.set(signal, reading);
    }
    sample
}

fn read_bundle(input: impl Read) -> anyhow::Result<Bundle> {
    let total = Budget::new("it", recording::MAX_BYTES);
    let limited = Limited { input, total, objects: 0, bytes_since_object: 0 };
    match serde_json::from_reader(BufReader::new(limited)) {
        Err(error) if error.is_io() => Err(io::Error::from(error).into()),
        read => read.context("it is not the output of `gpuwarden incidents ID --json`"),
    }
}

pub(crate) fn replay_incident(json: impl Read, config: Config) -> anyhow::Result<Summary> {
    let Bundle { id, recording } = read_bundle(json)?;
    let recording = recording.with_context(|| format!("incident {id} has no recording"))?;
    ensure!(recording.version <= recording::VERSION, "it is from a later gpuwarden");
    ensure!(recording.history.len() <= MAX_GPUS, "it has over {MAX_GPUS} GPUs");

    let (mut run, mut gpus, mut entries) = (
        Run::new(config, span(recording.interval_seconds)?.max(Duration::from_millis(1))),
        Vec::new(),
        Vec::new(),
    );
    for history in recording
        .history
        .into_iter()
        .filter(|own| own.mig_instance.is_none() && !own.uuid.is_empty())
    {
        for sample in history.samples {
            entries.push((span(sample.seconds)?, Entry::Sample(gpus.len(), sample)));
        }
        let mut info = GpuInfo::default();
        (info.index, info.uuid, info.model, info.pci_bus_id) =
            (history.gpu, history.uuid, history.model, history.pci_bus_id);
        run.add_gpu(info.clone());
        gpus.push(info);
    }
    for fault in recording.faults {
        let at = span(fault.seconds)?;
        entries.extend(fault.what.note().map(|note| (at, Entry::Note(note.into()))));
    }
    entries.sort_by_key(|&(at, _)| at);

    let stamp = |at: Duration| move || timestamp(recording.started_at + at.as_secs_f64());
    for (at, entry) in entries {
        match entry {
            Entry::Sample(gpu, recorded) => run.sample(gpu, unpack(at, recorded)),
            Entry::Note(note) => match *note {
                FaultRecord::Xid(xid) => run.engine.apply(Input::Xid { at, xid }),
                FaultRecord::Lost(index) => run.fail(at, index, Unknown::Lost),
                FaultRecord::ResetRequired(index) => run.fail(at, index, Unknown::ResetRequired),
            },
        }
        run.collect(stamp(at), None);
    }
    let end = span(recording.frozen_at_seconds)?;
    run.step(end);
    run.collect(stamp(end), None);
    Ok(run.summary(&gpus))
}
