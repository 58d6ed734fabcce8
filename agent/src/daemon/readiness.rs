//! The agent is ready once discovery has had its answer, good or bad, and then stays so.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuwarden_engine::Snapshot;
use gpuwarden_sampler::Notice;

pub(super) enum Readiness {
    WaitingForDriver,
    /// Until each of these indexes has given a sample or failed, or has had long enough.
    WaitingForGpus {
        indexes: BTreeSet<u32>,
        until: Duration,
    },
    Ready,
}

impl Readiness {
    pub(super) fn notice(&mut self, notice: &Notice, until: Duration) {
        match (&mut *self, notice) {
            (Self::WaitingForDriver, Notice::DriverUp { gpus, .. }) => {
                *self = Self::WaitingForGpus { indexes: (0..*gpus).collect(), until };
            }
            (Self::WaitingForGpus { indexes, .. }, Notice::GpuFailed { index, .. }) => {
                indexes.remove(index);
            }
            (_, Notice::DriverDown { .. } | Notice::Paused) => *self = Self::Ready,
            _ => {}
        }
    }

    pub(super) fn update(&mut self, snapshot: &Snapshot) -> bool {
        if let Self::WaitingForGpus { indexes, until } = self {
            indexes.retain(|&index| {
                !snapshot.gpus.iter().any(|gpu| gpu.up && gpu.info.index == index)
            });
            if snapshot.at >= *until {
                indexes.clear();
            }
            if indexes.is_empty() {
                *self = Self::Ready;
            }
        }
        matches!(self, Self::Ready)
    }
}
