//! How DCGM identifies GPUs, GPU instances and compute instances.

use crate::gpu::FakeGpu;
use crate::host::node;
use crate::instance::MAX_MIG_DEVICES;

// These are values of `dcgm_field_entity_group_t`.
pub(super) const GPU: u32 = 1;
pub(super) const GPU_INSTANCE: u32 = 4;
pub(super) const COMPUTE_INSTANCE: u32 = 5;

/// This has the layout of `dcgmGroupEntityPair_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct EntityPair {
    pub(super) kind: u32,
    /// A GPU's id is its position in the node. An instance's id is seven times its GPU's, plus its
    /// MIG index.
    pub(super) id: u32,
}

impl EntityPair {
    pub(super) fn whole_gpu(gpu_position: usize) -> Self {
        Self { kind: GPU, id: gpu_position as u32 }
    }

    pub(super) fn instance(kind: u32, gpu_position: usize, mig_index: usize) -> Self {
        Self { kind, id: (gpu_position * MAX_MIG_DEVICES + mig_index) as u32 }
    }

    pub(super) fn gpu_position(self) -> usize {
        if self.kind == GPU { self.id as usize } else { self.id as usize / MAX_MIG_DEVICES }
    }

    /// This is `None` for a whole GPU.
    pub(super) fn mig_index(self) -> Option<usize> {
        (self.kind != GPU).then_some(self.id as usize % MAX_MIG_DEVICES)
    }

    pub(super) fn gpu(self) -> &'static FakeGpu {
        &node().gpus[self.gpu_position()]
    }

    pub(super) fn to_bytes(self) -> [u8; 8] {
        let mut bytes = [0; 8];
        bytes[..4].copy_from_slice(&self.kind.to_ne_bytes());
        bytes[4..].copy_from_slice(&self.id.to_ne_bytes());
        bytes
    }
}
