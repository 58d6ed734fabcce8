//! MIG devices, and the profiling counters that they have in common with whole GPUs.

use crate::cell::SharedU64;
use crate::reading::FakeReading;

pub(crate) const MAX_MIG_DEVICES: usize = 7;

/// The profiling counters, in percent.
#[repr(C)]
pub struct ProfilingCounters {
    /// The share of time in which the graphics or compute engine is active.
    pub graphics: FakeReading,
    /// The share of time in which a streaming multiprocessor has work, averaged over all of them.
    pub sm: FakeReading,
    /// Resident warps, as a share of the most that fit.
    pub occupancy: FakeReading,
    /// The activity of the tensor cores.
    pub tensor: FakeReading,
    /// The activity of the memory interface.
    pub dram: FakeReading,
    /// The activity of the 64-bit floating-point units.
    pub fp64: FakeReading,
    /// The activity of the 32-bit floating-point units.
    pub fp32: FakeReading,
    /// The activity of the 16-bit floating-point units.
    pub fp16: FakeReading,
}

/// A MIG device: one compute instance of a GPU instance.
#[repr(C)]
pub struct FakeMigDevice {
    /// This tells the device from earlier ones at the same index. It is 0 while there is none.
    pub(crate) serial: SharedU64,
    /// The id of its GPU instance.
    pub(crate) id: SharedU64,
    pub(crate) slices: SharedU64,
    /// The memory in use. NVML reports more if the processes hold more.
    pub memory_used_bytes: FakeReading,
    /// The device's share of the GPU's memory.
    pub memory_total_bytes: FakeReading,
    /// The profiling counters of this device.
    pub engines: ProfilingCounters,
}

impl FakeMigDevice {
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
