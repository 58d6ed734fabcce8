//! Replays the output of `gpuwarden incidents ID --json`.

use std::io::{self, BufReader, Read};
use std::time::Duration;

use anyhow::{Context, ensure};
use gpuwarden_config::Config;
use gpuwarden_engine::FaultRecord;
use gpuwarden_io::input::{Budget, too_large};
use gpuwarden_model::format::timestamp;
use gpuwarden_sampler::{GpuInfo, Sample, Signal, Unknown};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::replayer::Replayer;
use super::summary::ReplaySummary;
use crate::recording::{self, RecordedSample, Recording};

const MAX_BYTES: usize = 256 << 20;

/// An hour of 16 GPUs at the default interval has 576,000 samples, of two or three objects each.
const MAX_OBJECTS: usize = 4_000_000;
const MAX_BYTES_WITHOUT_OBJECT: usize = 1 << 20;
const MAX_GPUS: usize = 1_024;
const MAX_SECONDS: f64 = 1e10;
const MIN_INTERVAL: Duration = Duration::from_millis(1);

/// The part of the JSON that a replay needs.
#[derive(Deserialize)]
struct RecordedIncident {
    id: u64,
    recording: Option<Recording<Vec<ReplayedSample>, IgnoredAny>>,
}

enum TimelineEntry {
    Sample { gpu_position: usize, sample: ReplayedSample },
    Fault(Box<FaultRecord>),
}

pub(crate) fn replay_incident(json: impl Read, config: Config) -> anyhow::Result<ReplaySummary> {
    let RecordedIncident { id, recording } = read_incident(json)?;
    let recording = recording.with_context(|| format!("incident {id} has no recording"))?;
    ensure!(
        recording.version <= recording::VERSION,
        "it was recorded by a later release of gpuwarden"
    );
    ensure!(recording.history.len() <= MAX_GPUS, "it has over {MAX_GPUS} GPUs");

    let interval = to_duration(recording.interval_seconds)?.max(MIN_INTERVAL);
    let mut replayer = Replayer::new(config, interval);

    // Put the samples of all whole GPUs, and the faults, in the order of time.
    let mut gpus = Vec::new();
    let mut timeline = Vec::new();
    for history in recording.history {
        if history.mig_instance.is_some() || history.uuid.is_empty() {
            continue;
        }
        for sample in history.samples {
            let at = to_duration(sample.seconds)?;
            timeline.push((at, TimelineEntry::Sample { gpu_position: gpus.len(), sample }));
        }
        let info = GpuInfo {
            index: history.gpu,
            uuid: history.uuid,
            model: history.model,
            pci_bus_id: history.pci_bus_id,
            ..GpuInfo::default()
        };
        replayer.add_gpu(info.clone());
        gpus.push(info);
    }
    for recorded in recording.faults {
        let at = to_duration(recorded.seconds)?;
        if let Some(fault) = recorded.into_fault_record() {
            timeline.push((at, TimelineEntry::Fault(Box::new(fault))));
        }
    }
    timeline.sort_by_key(|&(at, _)| at);

    let timestamp_of = |at: Duration| timestamp(recording.started_at + at);
    for (at, entry) in timeline {
        match entry {
            TimelineEntry::Sample { gpu_position, sample } => {
                replayer.apply_sample(gpu_position, sample.unpack(at));
            }
            TimelineEntry::Fault(fault) => replayer.apply_fault(at, *fault),
        }
        replayer.collect_events(|| timestamp_of(at), None);
    }

    let end = to_duration(recording.frozen_at_seconds)?;
    replayer.step(end);
    replayer.collect_events(|| timestamp_of(end), None);
    Ok(replayer.into_summary(&gpus))
}

fn read_incident(json: impl Read) -> anyhow::Result<RecordedIncident> {
    match serde_json::from_reader(BufReader::new(LimitedJson::new(json))) {
        Err(error) if error.is_io() => Err(io::Error::from(error).into()),
        parsed => parsed.context("it is not the output of `gpuwarden incidents ID --json`"),
    }
}

fn to_duration(seconds: f64) -> anyhow::Result<Duration> {
    ensure!((0.0..MAX_SECONDS).contains(&seconds), "{seconds} is not a valid number of seconds");
    Ok(Duration::from_secs_f64(seconds))
}

/// A sample without the names of its signals, which would be most of its size.
#[derive(Deserialize)]
#[serde(from = "RecordedSample<String>")]
struct ReplayedSample {
    seconds: f64,
    readings: Box<[(Signal, Result<f64, Unknown>)]>,
}

impl From<RecordedSample<String>> for ReplayedSample {
    /// A signal that only a later release knows is left out.
    fn from(recorded: RecordedSample<String>) -> Self {
        let mut readings = Vec::new();
        for &signal in Signal::ALL {
            if let Some(&value) = recorded.readings.get(signal.name()) {
                readings.push((signal, Ok(value)));
            } else if let Some(reason) = recorded.unavailable.get(signal.name()) {
                let cause =
                    if reason == "unsupported" { Unknown::Unsupported } else { Unknown::Error(0) };
                readings.push((signal, Err(cause)));
            }
        }
        Self { seconds: recorded.seconds, readings: readings.into() }
    }
}

impl ReplayedSample {
    fn unpack(self, at: Duration) -> Sample {
        let mut sample = Sample { at, ..Sample::default() };
        for (signal, reading) in self.readings {
            sample.readings.set(signal, reading);
        }
        sample
    }
}

/// Stops JSON that would take too much memory, before the parser sees it.
struct LimitedJson<R> {
    source: R,
    total_bytes: Budget,
    objects: usize,
    bytes_since_object: usize,
}

impl<R> LimitedJson<R> {
    fn new(source: R) -> Self {
        let total_bytes = Budget::new("it", MAX_BYTES);
        Self { source, total_bytes, objects: 0, bytes_since_object: 0 }
    }
}

impl<R: Read> Read for LimitedJson<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.total_bytes.spend(length)?;

        let new_objects = buffer[..length].iter().filter(|&&byte| byte == b'}').count();
        self.objects += new_objects;
        if new_objects > 0 {
            self.bytes_since_object = 0;
        } else {
            self.bytes_since_object += length;
        }

        if self.bytes_since_object > MAX_BYTES_WITHOUT_OBJECT {
            return Err(too_large("one value", MAX_BYTES_WITHOUT_OBJECT));
        }
        if self.objects > MAX_OBJECTS {
            return Err(io::Error::other("it has over 4 million objects"));
        }
        Ok(length)
    }
}
