//! MIG devices, and the profiling counters that they have in common with whole GPUs.

use crate::cell::Cell;
use crate::reading::Reading;

pub(crate) const MAX_MIG_DEVICES: usize = 7;

/// The profiling counters, in percent.
#[repr(C)]
pub struct Engines {
    /// The share of time in which the graphics or compute engine is active.
    pub graphics: Reading,
    /// The share of time in which a streaming multiprocessor has work, averaged over all of them.
    pub sm: Reading,
    /// Resident warps, as a share of the most that fit.
    pub occupancy: Reading,
    /// The activity of the tensor cores.
    pub tensor: Reading,
    /// The activity of the memory interface.
    pub dram: Reading,
    /// The activity of the 64-bit floating-point units.
    pub fp64: Reading,
    /// The activity of the 32-bit floating-point units.
    pub fp32: Reading,
    /// The activity of the 16-bit floating-point units.
    pub fp16: Reading,
}

/// A MIG device: one compute instance of a GPU instance.
#[repr(C)]
pub struct Instance {
    /// This tells the device from earlier ones at the same index. It is 0 while there is none.
    pub(crate) serial: Cell,
    /// The id of its GPU instance.
    pub(crate) id: Cell,
    pub(crate) slices: Cell,
    /// The memory in use. NVML reports more if the processes hold more.
    pub memory_used_bytes: Reading,
    /// The device's share of the GPU's memory.
    pub memory_total_bytes: Reading,
    /// The profiling counters of this device.
    pub engines: Engines,
}

impl Instance {
    /// The UUID that the driver reports for this device.
    pub fn uuid(&self) -> String {
        format!("MIG-fa4e0000-0000-5000-8000-{:012x}", self.serial.get())
    }

    /// A name such as `2g.20gb`.
    pub(crate) fn profile_name(&self) -> String {
        format!("{}g.{}gb", self.slices.get(), 10 * self.slices.get())
    }

    /// Removes the device, which makes its handle invalid.
    pub fn destroy(&self) {
        self.serial.set(0);
    }
}
