//! The fake node, in memory that the test and the library share.

use std::fs::File;
use std::path::Path;

use crate::cell::SharedU64;
use crate::gpu::{FakeGpu, pci_bus_of_slot};

/// The name of the file that holds the node. It is in the same folder as the library.
pub const STATE_FILE: &str = "state";

pub(crate) const MAX_GPUS: usize = 80;
const MAX_EVENTS: usize = 1 << 16;

/// An NVML event that a test has sent.
pub(crate) struct SentEvent {
    pub(crate) gpu_position: usize,
    /// One of NVML's event types.
    pub(crate) kind: u64,
    pub(crate) data: u64,
}

impl SentEvent {
    pub(crate) const XID: u64 = 0x8;
    pub(crate) const MIG_CHANGE: u64 = 0x100;

    /// Gives each field 16 bits, so that an event fits in one cell.
    fn pack(&self) -> u64 {
        (self.gpu_position as u64) << 32 | self.kind << 16 | self.data
    }

    fn unpack(bits: u64) -> Self {
        Self { gpu_position: (bits >> 32) as usize, kind: bits >> 16 & 0xffff, data: bits & 0xffff }
    }
}

/// What the calls have cost so far.
#[repr(C)]
pub struct CallCostCounters {
    /// While this is 1, a call uses as much CPU time as a real one. Otherwise that time is only
    /// added to `priced_nanoseconds`.
    pub burn_cpu: SharedU64,
    /// The CPU time that the calls would have used in a real driver.
    pub modelled_nanoseconds: SharedU64,
    /// How many calls took the driver-wide lock for writing.
    pub driver_wide_calls: SharedU64,
    /// How many of those were made while another call of the same process was hanging.
    pub driver_wide_calls_while_stuck: SharedU64,
}

/// The faults that a test can inject into DCGM, and counts of what its client has created.
#[repr(C)]
pub struct DcgmState {
    /// DCGM's major version. Version 3 lacks the newer fields.
    pub major_version: SharedU64,
    /// Raise this to restart the host engine, which ends every connection.
    pub restarts: SharedU64,
    /// While this is 1, the host engine accepts and serves no connection.
    pub host_engine_down: SharedU64,
    /// While this is 1, every value has an old timestamp, as if DCGM no longer updated its cache.
    pub frozen: SharedU64,
    /// Reads of values that begin while this is 1 do not return until it is 0.
    pub hung: SharedU64,
    /// While this is 1, a profiler holds the counters of GPUs older than Hopper.
    pub profiler_running: SharedU64,
    /// How many embedded engines are running.
    pub embedded_engines: SharedU64,
    /// How many connections to the host engine are open.
    pub connections: SharedU64,
    /// How many entity groups and field groups exist.
    pub groups: SharedU64,
    /// How many watches would lock out a profiler.
    pub locking_watches: SharedU64,
    /// How much history the last watch asked DCGM to keep.
    pub kept_seconds: SharedU64,
}

/// Everything that the fake libraries know. A test changes it to steer them.
#[repr(C)]
pub struct FakeDriverState {
    /// A call of `nvmlInit` that begins while this is 1 does not return until it is 0.
    pub init_hung: SharedU64,
    /// While this is 1, another program's stuck call holds the driver-wide lock for reading.
    pub lock_held_by_a_job: SharedU64,
    /// What the calls have cost so far.
    pub costs: CallCostCounters,
    /// While this is 1, the calls that need root are refused.
    pub unprivileged: SharedU64,
    /// The state of DCGM.
    pub dcgm: DcgmState,
    /// How many event sets and GPM samples have not been freed.
    pub unfreed_objects: SharedU64,
    pub(crate) events_sent: SharedU64,
    events: [SharedU64; MAX_EVENTS],
    /// Every call returns this code, `nvmlInit` included.
    pub error: SharedU64,
    /// Major, minor and patch. Newer entry points and fields come and go with it.
    driver_version: [SharedU64; 3],
    /// `nvmlDeviceGetFieldValues` returns this code.
    pub field_values_error: SharedU64,
    /// How many NVML calls were made.
    pub calls: SharedU64,
    /// How many calls of `nvmlInit` have not yet been matched by `nvmlShutdown`.
    pub sessions: SharedU64,
    /// How many of `gpus` exist.
    pub gpu_count: SharedU64,
    /// The GPUs. A GPU's position here is its index, until one is unlisted or two are swapped.
    pub gpus: [FakeGpu; MAX_GPUS],
}

impl FakeDriverState {
    /// Maps the file for the rest of the process's life. A new file is a node of zeroes.
    pub fn map(path: &Path) -> std::io::Result<&'static Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(size_of::<Self>() as u64)?;

        let map = Box::leak(Box::new(memmap2::MmapRaw::map_raw(&file)?));
        // SAFETY: the mapping is page-aligned, large enough and never unmapped, and `Node` holds
        // only atomics, for which any bits are valid and shared writes are allowed.
        Ok(unsafe { &*map.as_ptr().cast() })
    }

    /// The positions in `gpus` of the GPUs that the driver lists, in the order of its indexes.
    pub(crate) fn listed_positions(&self) -> Vec<usize> {
        let mut positions: Vec<_> = (0..self.gpu_count.get() as usize).collect();
        positions.retain(|&position| self.gpus[position].unlisted.get() == 0);
        positions.sort_by_key(|&position| self.gpus[position].slot.get());
        positions
    }

    /// The driver's index for the GPU at that position in `gpus`, if the driver lists it.
    pub(crate) fn driver_index(&self, position: usize) -> Option<usize> {
        self.listed_positions().iter().position(|&listed| listed == position)
    }

    /// Swaps two GPUs between their slots. Each takes the other's PCI address, index and minor
    /// number, and keeps its UUID and its readings.
    pub fn swap_gpus(&self, first: usize, second: usize) {
        let swap = |left: &SharedU64, right: &SharedU64| {
            let left_value = left.get();
            left.set(right.get());
            right.set(left_value);
        };
        swap(&self.gpus[first].slot, &self.gpus[second].slot);
        swap(&self.gpus[first].minor, &self.gpus[second].minor);
    }

    /// Sets the driver's major, minor and patch version, which decides what calls and fields exist.
    pub fn set_driver_version(&self, version: [u64; 3]) {
        for (cell, part) in self.driver_version.iter().zip(version) {
            cell.set(part);
        }
    }

    pub(crate) fn driver_version(&self) -> [u64; 3] {
        self.driver_version.each_ref().map(SharedU64::get)
    }

    pub(crate) fn driver_major(&self) -> u64 {
        self.driver_version[0].get()
    }

    pub(crate) fn driver_version_text(&self) -> String {
        let [major, minor, patch] = self.driver_version();
        format!("{major}.{minor}.{patch:02}")
    }

    /// Sends an Xid event for a GPU through NVML. It does not appear in the kernel log.
    pub fn send_xid(&self, gpu_position: usize, xid: u64) {
        self.send_event(SentEvent { gpu_position, kind: SentEvent::XID, data: xid });
    }

    /// Sends the NVML event which says that a GPU's MIG layout has changed.
    pub fn send_mig_change(&self, gpu_position: usize) {
        self.send_event(SentEvent { gpu_position, kind: SentEvent::MIG_CHANGE, data: 0 });
    }

    fn send_event(&self, event: SentEvent) {
        self.events[self.events_sent.get() as usize].set(event.pack());
        self.events_sent.add(1);
        self.events_sent.wake();
    }

    /// Events are numbered from 0 in the order in which they were sent.
    pub(crate) fn event(&self, number: u64) -> SentEvent {
        SentEvent::unpack(self.events[number as usize].get())
    }

    pub(crate) fn serial(gpu_position: usize) -> String {
        format!("165{gpu_position:010}")
    }

    /// The line that the driver logs for an Xid of the GPU in that slot.
    pub fn xid_line(slot: usize, xid: u64, details: &str) -> String {
        format!("NVRM: Xid (PCI:0000:{:02x}:00): {xid}, {details}", pci_bus_of_slot(slot))
    }

    /// The UUID of the GPU at that position in `gpus`.
    pub fn uuid(gpu_position: usize) -> String {
        format!("GPU-fa4e0000-0000-4000-8000-{gpu_position:012x}")
    }
}
