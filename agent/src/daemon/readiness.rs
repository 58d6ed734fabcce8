//! The agent becomes ready once each GPU has answered or failed, and then stays ready.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuwarden_engine::Snapshot;
use gpuwarden_sampler::Notice;

pub(super) enum Readiness {
    WaitingForDriver,
    /// This lasts until each of these GPUs has given a sample or has failed, or until the deadline.
    WaitingForGpus {
        indexes: BTreeSet<u32>,
        deadline: Duration,
    },
    Ready,
}

impl Readiness {
    pub(super) fn is_ready(&self) -> bool {
        matches!(self, Self::Ready)
    }

    /// If the notice says that the driver is up, its GPUs have until `deadline` to answer.
    pub(super) fn observe_notice(&mut self, notice: &Notice, deadline: Duration) {
        match notice {
            Notice::DriverUp { gpus, .. } => {
                if let Self::WaitingForDriver = self {
                    *self = Self::WaitingForGpus { indexes: (0..*gpus).collect(), deadline };
                }
            }
            Notice::GpuFailed { index, .. } => {
                if let Self::WaitingForGpus { indexes, .. } = self {
                    indexes.remove(index);
                }
            }
            Notice::DriverDown { .. } | Notice::Paused => *self = Self::Ready,
            Notice::Resumed
            | Notice::GpuFound { .. }
            | Notice::MigLayout { .. }
            | Notice::Xid { .. }
            | Notice::GpuChanged { .. } => {}
        }
    }

    pub(super) fn observe_snapshot(&mut self, snapshot: &Snapshot) {
        let Self::WaitingForGpus { indexes, deadline } = self else { return };
        for gpu in snapshot.gpus.iter().filter(|gpu| gpu.up) {
            indexes.remove(&gpu.info.index);
        }
        if indexes.is_empty() || snapshot.at >= *deadline {
            *self = Self::Ready;
        }
    }
}
