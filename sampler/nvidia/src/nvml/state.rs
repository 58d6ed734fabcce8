//! What is remembered about a GPU or a MIG instance between queries.

use std::collections::BTreeMap;
use std::time::Instant;

use arrayvec::ArrayVec;
use gpuwarden_sampler::{FieldReading, Meters};

use super::gpm::Profiler;
use super::handle::GpuHandle;
use super::identity::Architecture;
use super::version::Version;

pub(super) const MAX_COMPUTE_INSTANCES: usize = 16;

pub(super) struct NvmlDevice {
    pub(super) handle: GpuHandle,
    pub(super) version: Option<Version>,
    pub(super) architecture: Architecture,
    pub(super) mig: MigRole,
    pub(super) profiler: Profiler,
    pub(super) meters: Meters,
    pub(super) nvlinks: u32,
    pub(super) pcie_counts: Option<PcieCounts>,
    /// By link.
    pub(super) link_traffic: BTreeMap<u32, LinkTraffic>,
    /// Whether the GPU reaches each other GPU over NVLink, once that has been asked.
    pub(super) peers: Option<FieldReading>,
}

impl NvmlDevice {
    pub(super) fn whole(handle: GpuHandle, architecture: Architecture) -> Self {
        let profiler = Profiler::new(handle.clone(), None);
        Self::new(handle, architecture, MigRole::Whole, profiler)
    }

    /// A device for the GPU instance that `part` belongs to.
    pub(super) fn instance(&self, part: &ComputeInstance) -> Self {
        let profiler = Profiler::new(self.handle.clone(), Some(part.gpu_instance_id));
        Self::new(part.handle.clone(), self.architecture, MigRole::Instance, profiler)
    }

    fn new(
        handle: GpuHandle,
        architecture: Architecture,
        mig: MigRole,
        profiler: Profiler,
    ) -> Self {
        Self {
            version: handle.library.version(),
            handle,
            architecture,
            mig,
            profiler,
            meters: Meters::default(),
            nvlinks: 0,
            pcie_counts: None,
            link_traffic: BTreeMap::new(),
            peers: None,
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "reading the layout must not allocate")]
pub(super) enum MigRole {
    Whole,
    /// A board in MIG mode. Its compute instances are sorted by their GPU instance.
    Divided(ComputeInstances),
    Instance,
}

#[derive(Clone)]
pub(super) struct ComputeInstance {
    pub(super) handle: GpuHandle,
    pub(super) gpu_instance_id: u32,
}

pub(super) type ComputeInstances = ArrayVec<ComputeInstance, MAX_COMPUTE_INSTANCES>;

/// The PCIe byte counters when they were last read.
#[derive(Clone, Copy)]
pub(super) struct PcieCounts {
    pub(super) read_at: Instant,
    pub(super) sent: u32,
    pub(super) received: u32,
}

/// What one NVLink had carried when it was last read.
pub(super) struct LinkTraffic {
    pub(super) read_at: Instant,
    pub(super) kibibytes: f64,
}
