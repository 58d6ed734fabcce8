//! Reads the PCI devices on a thread of its own, since sysfs can hang on a device that has failed.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use gpuwarden_io::worker_status::WorkerStatus;
use gpuwarden_model::pci::PciGpus;

use crate::pci;

/// A scan that takes longer is picked up at a later step.
const SCAN_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) static STATUS: WorkerStatus = WorkerStatus::working("reading the PCI devices");

pub(super) struct PciScanner {
    requests: SyncSender<()>,
    scans: Receiver<PciGpus>,
}

impl PciScanner {
    pub(super) fn spawn(sys: PathBuf) -> std::io::Result<Self> {
        let (requests, request_receiver) = mpsc::sync_channel(1);
        let (scan_sender, scans) = mpsc::channel();
        std::thread::Builder::new().name("pci".into()).spawn(move || {
            for () in request_receiver {
                let gpus = STATUS.during(|| pci::scan(&sys));
                let _ = scan_sender.send(gpus);
            }
        })?;
        Ok(Self { requests, scans })
    }

    /// Starts a scan, and returns it if it is quick.
    pub(super) fn scan(&self) -> Option<PciGpus> {
        self.requests.try_send(()).ok()?;
        self.scans.recv_timeout(SCAN_TIMEOUT).ok()
    }

    /// Returns the newest of the scans that were not quick.
    pub(super) fn take_late_scan(&self) -> Option<PciGpus> {
        self.scans.try_iter().last()
    }
}
