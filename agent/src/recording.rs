//! The JSON of `/api/v1/history` and of an incident's recording. Seconds are since the agent started.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_engine::{FaultRecord, GpuSnapshot, SampleHistory, Snapshot};
use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::xid::{XidOrigin, XidReport};
use gpuwarden_nvidia::xid;
use gpuwarden_sampler::Readings;
use serde::{Deserialize, Serialize, Serializer};

pub(crate) const VERSION: u32 = 1;

/// Of one that is replayed.
pub(crate) const MAX_BYTES: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Recording<S, T> {
    pub(crate) version: u32,
    /// The Unix time at second zero.
    pub(crate) started_at: f64,
    pub(crate) frozen_at_seconds: f64,
    pub(crate) interval_seconds: f64,
    /// As `/api/v1/status`, with the jobs, the counters and the serial numbers.
    pub(crate) status: T,
    pub(crate) faults: Vec<RecordedFault>,
    pub(crate) history: Vec<RecordedHistory<S>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RecordedHistory<S> {
    pub(crate) gpu: u32,
    pub(crate) uuid: String,
    pub(crate) mig_instance: Option<u32>,
    pub(crate) model: Option<String>,
    pub(crate) pci_bus_id: Option<String>,
    pub(crate) started_at: f64,
    pub(crate) samples: S,
}

#[derive(Serialize, Deserialize)]
#[serde(bound(deserialize = "Name: Deserialize<'de> + Ord"))]
pub(crate) struct RecordedSample<Name> {
    pub(crate) seconds: f64,
    pub(crate) readings: BTreeMap<Name, f64>,
    #[serde(default = "BTreeMap::new", skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) unavailable: BTreeMap<Name, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RecordedFault {
    pub(crate) seconds: f64,
    #[serde(flatten)]
    pub(crate) what: RecordedFaultKind,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum RecordedFaultKind {
    Xid(RecordedXid),
    Sxid(RecordedXid),
    GpuLost { gpu: u32 },
    ResetRequired { gpu: u32 },
}

/// An event names its GPU by UUID, and a line of the log by address.
#[derive(Serialize, Deserialize)]
pub(crate) struct RecordedXid {
    code: u32,
    count: u64,
    uuid: Option<Arc<str>>,
    pci_bus_id: Option<String>,
    fatal: Option<bool>,
    pid: Option<u32>,
    pub(crate) line: Option<Arc<str>>,
}

impl RecordedFaultKind {
    pub(crate) fn of(note: &FaultRecord) -> Self {
        let XidReport { origin, code, count, fatal, pid, line } = match note {
            FaultRecord::Lost(gpu) => return Self::GpuLost { gpu: *gpu },
            FaultRecord::ResetRequired(gpu) => return Self::ResetRequired { gpu: *gpu },
            FaultRecord::Xid(xid) => xid.report.clone(),
        };
        let xid = RecordedXid { code, count, uuid: None, pci_bus_id: None, fatal, pid, line };
        match origin {
            XidOrigin::Event { uuid } => Self::Xid(RecordedXid { uuid: Some(uuid), ..xid }),
            XidOrigin::GpuLog(pci) => {
                Self::Xid(RecordedXid { pci_bus_id: Some(pci.to_string()), ..xid })
            }
            XidOrigin::SwitchLog(pci) => {
                Self::Sxid(RecordedXid { pci_bus_id: Some(pci.to_string()), ..xid })
            }
        }
    }

    /// `None` if it names no device.
    pub(crate) fn note(self) -> Option<FaultRecord> {
        let (RecordedXid { code, count, uuid, pci_bus_id, fatal, pid, line }, in_log): (
            _,
            fn(_) -> _,
        ) = match self {
            Self::GpuLost { gpu } => return Some(FaultRecord::Lost(gpu)),
            Self::ResetRequired { gpu } => return Some(FaultRecord::ResetRequired(gpu)),
            Self::Xid(xid) => (xid, XidOrigin::GpuLog),
            Self::Sxid(xid) => (xid, XidOrigin::SwitchLog),
        };
        let origin = uuid
            .map(|uuid| XidOrigin::Event { uuid })
            .or_else(|| PciAddress::parse(&pci_bus_id?).map(in_log))?;
        let report = XidReport { origin, code, count, fatal, pid, line };
        Some(FaultRecord::Xid(xid::classify(report)))
    }
}

/// Unpacked one sample at a time, as it is written.
struct Since<'a>(&'a SampleHistory, Duration);

impl Serialize for Since<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            self.0.since(self.1).map(|(at, readings)| RecordedSample::of(at, &readings)),
        )
    }
}

impl RecordedSample<&'static str> {
    pub(crate) fn of(at: Duration, readings: &Readings) -> Self {
        Self {
            seconds: at.as_millis() as f64 / 1e3,
            readings: readings
                .iter()
                .filter_map(|(signal, own)| Some((signal.name(), own.ok()?)))
                .collect(),
            unavailable: readings
                .iter()
                .filter_map(|(signal, own)| Some((signal.name(), own.err()?.to_string())))
                .collect(),
        }
    }
}

pub(crate) fn history<'a>(
    snapshot: &Snapshot,
    gpu: &'a GpuSnapshot,
    span: Duration,
) -> RecordedHistory<impl Serialize + use<'a>> {
    RecordedHistory::of(snapshot, gpu, Since(&gpu.history, snapshot.at.saturating_sub(span)))
}

impl<S> RecordedHistory<S> {
    pub(crate) fn of(snapshot: &Snapshot, gpu: &GpuSnapshot, samples: S) -> Self {
        let info = (*gpu.info).clone();
        Self {
            gpu: info.index,
            uuid: info.uuid,
            mig_instance: gpu.mig.as_ref().map(|mig| mig.id),
            model: info.model,
            pci_bus_id: info.pci_bus_id,
            started_at: snapshot.epoch,
            samples,
        }
    }
}
