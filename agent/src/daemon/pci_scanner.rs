//! Reads the PCI devices on a thread of its own, since sysfs can hang on a device that has failed.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use gpuwarden_io::worker_status::WorkerStatus;
use gpuwarden_model::pci::PciGpus;

use crate::pci;

/// A scan that takes longer is picked up at a later step.
const MAX_WAIT: Duration = Duration::from_millis(50);

pub(super) static STATUS: WorkerStatus = WorkerStatus::working("reading the PCI devices");

pub(super) struct PciScanner {
    requests: SyncSender<()>,
    scans: Receiver<PciGpus>,
}

impl PciScanner {
    pub(super) fn spawn(sys: PathBuf) -> std::io::Result<Self> {
        let (requests, requested) = mpsc::sync_channel(1);
        let (scanned, scans) = mpsc::channel();
        std::thread::Builder::new().name("pci".into()).spawn(move || {
            for () in requested {
                let _ = scanned.send(STATUS.during(|| pci::scan(&sys)));
            }
        })?;
        Ok(Self { requests, scans })
    }

    /// Starts a scan, and returns it if it is quick.
    pub(super) fn scan(&self) -> Option<PciGpus> {
        self.requests.try_send(()).ok()?;
        self.scans.recv_timeout(MAX_WAIT).ok()
    }

    pub(super) fn take_late_scan(&self) -> Option<PciGpus> {
        self.scans.try_iter().last()
    }
}
