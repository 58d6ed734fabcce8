//! Device handles. The caller takes them for pointers, but they hold two small numbers.

use nvml_wrapper_sys::bindings::nvmlDevice_t;

/// What a handle refers to.
#[derive(Clone, Copy)]
pub(super) struct DeviceId {
    /// The GPU's position in `Node::gpus`.
    pub(super) gpu_position: usize,
    /// This is `None` for the whole GPU.
    pub(super) mig_index: Option<usize>,
}

impl DeviceId {
    pub(super) fn whole_gpu(gpu_position: usize) -> Self {
        Self { gpu_position, mig_index: None }
    }

    /// The low byte holds the GPU's position and the next the MIG index. Both are stored plus one,
    /// so that no handle is null and 0 can mean that there is no MIG device.
    pub(super) fn to_handle(self) -> nvmlDevice_t {
        let gpu_byte = self.gpu_position + 1;
        let mig_byte = self.mig_index.map_or(0, |index| index + 1);
        std::ptr::without_provenance_mut(mig_byte << 8 | gpu_byte)
    }

    pub(super) fn from_handle(handle: nvmlDevice_t) -> Self {
        Self {
            gpu_position: (handle.addr() & 0xff).wrapping_sub(1),
            mig_index: (handle.addr() >> 8).checked_sub(1),
        }
    }
}
