//! What the sampler says beside its samples.

use std::sync::Arc;

use crate::{Feed, GpuInfo, MigInfo, Unknown};

/// A fault, or a change in what can be sampled. Notices are never dropped.
#[derive(Debug)]
pub enum Notice {
    /// The driver answers. Every earlier feed has ended, or is about to be replaced.
    DriverUp {
        /// Its version.
        version: Option<String>,
        /// How many GPUs it lists.
        gpus: u32,
    },
    /// The driver is absent, or has gone, and every earlier feed has ended.
    DriverDown {
        /// What failed, and what to do about it.
        reason: String,
    },
    /// The sampler is letting go of the driver, and every earlier feed has ended.
    Paused,
    /// The sampler is looking for the driver again.
    Resumed,
    /// A GPU is being sampled. This replaces any earlier feed for its UUID.
    GpuFound {
        /// What it is.
        info: GpuInfo,
        /// Where its samples arrive.
        feed: Feed,
    },
    /// A GPU cannot be read. This is reported once for each cause and each start of the library. If the
    /// GPU returns, so do its samples.
    GpuFailed {
        /// The driver's index for it.
        index: u32,
        /// Its UUID, if it ever told us.
        uuid: Option<String>,
        /// Why.
        cause: Unknown,
    },
    /// A GPU has these MIG instances, in place of any that it had.
    MigLayout {
        /// The GPU's UUID.
        uuid: String,
        /// Each instance, and where its samples arrive.
        instances: Vec<(MigInfo, Feed)>,
    },
    /// The driver reports a fault, which NVIDIA calls an Xid. These can come by the thousand.
    Xid {
        /// The GPU's UUID.
        uuid: Arc<str>,
        /// The vendor's number for the fault.
        code: u32,
    },
    /// The driver says that a GPU's MIG layout or its recovery action has changed.
    GpuChanged {
        /// The GPU's UUID.
        uuid: Arc<str>,
    },
}
