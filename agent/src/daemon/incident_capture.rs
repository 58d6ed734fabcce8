//! Makes an incident's recording from the state of the node when the incident opened.

use std::io::BufWriter;
use std::sync::Arc;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use gpuwarden_engine::FaultRecord;

use crate::published::PublishedSnapshot;
use crate::recording::{self, RecordedFault, Recording};
use crate::status::node_status;

/// This is cheap to make. The slow encoding is left to the store's thread.
pub(super) struct IncidentCapture {
    pub(super) published: Arc<PublishedSnapshot>,
    pub(super) faults: Vec<(Duration, FaultRecord)>,
    pub(super) sampling_interval: Duration,
    pub(super) history_length: Duration,
}

impl IncidentCapture {
    pub(super) fn to_gzipped_json(&self) -> Vec<u8> {
        let snapshot = &self.published.snapshot;
        let mut history = Vec::new();
        for gpu in &snapshot.gpus {
            history.push(recording::recent_history(snapshot, gpu, self.history_length));
            for instance in &gpu.instances {
                history.push(recording::recent_history(snapshot, instance, self.history_length));
            }
        }

        let recording = Recording {
            version: recording::VERSION,
            started_at: snapshot.epoch,
            frozen_at_seconds: snapshot.at.as_secs_f64(),
            interval_seconds: self.sampling_interval.as_secs_f64(),
            status: node_status(&self.published),
            faults: self.faults.iter().map(|(at, fault)| RecordedFault::of(*at, fault)).collect(),
            history,
        };
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        serde_json::to_writer(BufWriter::new(&mut encoder), &recording).expect("writing to memory");
        encoder.finish().expect("writing to memory")
    }
}
