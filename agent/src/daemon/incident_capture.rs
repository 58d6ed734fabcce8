//! Makes an incident's recording.

use std::io::BufWriter;
use std::sync::Arc;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use gpuwarden_engine::FaultRecord;

use crate::export::PublishedSnapshot;
use crate::export::status::Status;
use crate::recording::{RecordedFault, RecordedFaultKind, Recording, VERSION, history};

/// The node at the moment that an incident opened.
pub(super) struct Frozen {
    pub(super) page: Arc<PublishedSnapshot>,
    pub(super) notes: Vec<(Duration, FaultRecord)>,
    pub(super) interval: Duration,
    pub(super) span: Duration,
}

pub(super) fn gzipped(Frozen { page, notes, interval, span }: &Frozen) -> Vec<u8> {
    let snapshot = &page.snapshot;
    let devices =
        snapshot.gpus.iter().flat_map(|board| [board].into_iter().chain(&board.instances));
    let recording = Recording {
        version: VERSION,
        started_at: snapshot.epoch,
        frozen_at_seconds: snapshot.at.as_secs_f64(),
        interval_seconds: interval.as_secs_f64(),
        status: Status::of(page),
        faults: notes
            .iter()
            .map(|(at, note)| RecordedFault {
                seconds: at.as_secs_f64(),
                what: RecordedFaultKind::of(note),
            })
            .collect(),
        history: devices.map(|gpu| history(snapshot, gpu, *span)).collect(),
    };
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    serde_json::to_writer(BufWriter::new(&mut encoder), &recording).expect("writing to memory");
    encoder.finish().expect("writing to memory")
}
