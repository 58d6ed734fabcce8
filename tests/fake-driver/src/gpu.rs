//! One fake GPU: its readings, its injected faults, its MIG devices and its processes.

use crate::cell::SharedU64;
use crate::code::NvmlCode;
use crate::instance::{FakeMigDevice, MAX_MIG_DEVICES, ProfilingCounters};
use crate::process::{ListedProcess, ProcessKind, ProcessTable};
use crate::profile::GpuModel;
use crate::reading::FakeReading;

/// The bytes in a mebibyte.
pub const MIB: u64 = 1024 * 1024;

const MIG_SLICE_BYTES: u64 = 9_984 * MIB;

/// The state of one GPU. A reading that is a flag holds 0 or 1.
#[repr(C)]
pub struct FakeGpu {
    pub(crate) profile: SharedU64,
    /// Its position on the PCI bus. The driver numbers the GPUs that it lists in this order.
    pub(crate) slot: SharedU64,
    /// While this is 1, the driver does not list the GPU.
    pub unlisted: SharedU64,
    /// Every call that enters the kernel returns this code. The shared page goes on answering.
    pub error: SharedU64,
    /// Every call that reads the shared page returns this code.
    pub page_error: SharedU64,
    /// Calls that enter the kernel while this is 1 do not return until it is 0. They hold the
    /// driver-wide lock for reading meanwhile.
    pub hung: SharedU64,
    /// How many NVML calls were made for this GPU.
    pub calls: SharedU64,
    /// Every call for this GPU sleeps this long, as with a slow driver.
    pub call_microseconds: SharedU64,
    /// How long the calls have slept in all.
    pub busy_microseconds: SharedU64,
    /// The number in `/dev/nvidiaN`.
    pub minor: SharedU64,
    /// The NUMA node to which the GPU is attached.
    pub numa_node: SharedU64,
    /// A value of `nvmlGpuVirtualizationMode_t`.
    pub virtualization_mode: SharedU64,
    /// The share of time in which a kernel runs.
    pub utilization_percent: FakeReading,
    /// The share of time in which memory is read or written.
    pub memory_utilization_percent: FakeReading,
    /// The utilization of the video encoder.
    pub encoder_percent: FakeReading,
    /// The utilization of the video decoder.
    pub decoder_percent: FakeReading,
    /// The power draw at this moment.
    pub instant_milliwatts: FakeReading,
    /// The power draw over the last second. It does not follow `instant_milliwatts`.
    pub average_milliwatts: FakeReading,
    /// The enforced power limit.
    pub limit_milliwatts: FakeReading,
    /// The energy used since the driver was loaded.
    pub energy_millijoules: FakeReading,
    /// The memory in use. The library reports more if the processes hold more.
    pub memory_used_bytes: FakeReading,
    /// The memory that the driver keeps for itself.
    pub memory_reserved_bytes: FakeReading,
    /// All memory, including the reserved part.
    pub memory_total_bytes: FakeReading,
    /// The temperature of the GPU.
    pub celsius: FakeReading,
    /// The temperature of its memory.
    pub memory_celsius: FakeReading,
    /// The clock of the streaming multiprocessors.
    pub sm_megahertz: FakeReading,
    /// The clock of the memory.
    pub memory_megahertz: FakeReading,
    /// Corrected ECC errors since the driver was loaded.
    pub ecc_corrected: FakeReading,
    /// Uncorrected ECC errors since the driver was loaded.
    pub ecc_uncorrected: FakeReading,
    /// Corrected ECC errors in the GPU's lifetime.
    pub lifetime_ecc_corrected: FakeReading,
    /// Uncorrected ECC errors in the GPU's lifetime.
    pub lifetime_ecc_uncorrected: FakeReading,
    /// NVML's bit mask of the reasons why the clocks are reduced.
    pub throttle_mask: FakeReading,
    /// The total time throttled by the power limit.
    pub power_cap_nanoseconds: FakeReading,
    /// The total time throttled by sync boost.
    pub sync_boost_nanoseconds: FakeReading,
    /// The total time in software thermal slowdown.
    pub sw_thermal_nanoseconds: FakeReading,
    /// The total time in hardware thermal slowdown.
    pub hw_thermal_nanoseconds: FakeReading,
    /// The total time throttled by the power brake.
    pub power_brake_nanoseconds: FakeReading,
    /// The profiling counters of the whole GPU.
    pub engines: ProfilingCounters,
    /// Bytes sent over PCIe. Make a traffic counter rise to give it a rate.
    pub pcie_tx_bytes: FakeReading,
    /// Bytes received over PCIe.
    pub pcie_rx_bytes: FakeReading,
    /// Bytes sent over all NVLinks.
    pub nvlink_tx_bytes: FakeReading,
    /// Bytes received over all NVLinks.
    pub nvlink_rx_bytes: FakeReading,
    /// Rows remapped after corrected errors. If this fails, all four remapping values do.
    pub remapped_corrected: FakeReading,
    /// Rows remapped after uncorrected errors.
    pub remapped_uncorrected: FakeReading,
    /// Whether a row remapping waits for a reset.
    pub remap_pending: FakeReading,
    /// Whether a row remapping has failed.
    pub remap_failed: FakeReading,
    /// Pages retired after corrected errors.
    pub retired_corrected: FakeReading,
    /// Pages retired after uncorrected errors.
    pub retired_uncorrected: FakeReading,
    /// Whether a page retirement waits for a reset.
    pub retirement_pending: FakeReading,
    /// Uncorrected SRAM errors in the GPU's lifetime.
    pub sram_uncorrected: FakeReading,
    /// Whether the SRAM errors have passed NVIDIA's threshold.
    pub sram_threshold_exceeded: FakeReading,
    /// Whether the memory has a fault that cannot be repaired.
    pub memory_unrepairable: FakeReading,
    /// Whether ECC is on.
    pub ecc_enabled: FakeReading,
    /// A value of `nvmlDeviceGpuRecoveryAction_t`.
    pub recovery_action: FakeReading,
    /// The generation at which the PCIe link runs.
    pub pcie_generation: FakeReading,
    /// The highest generation at which it can run.
    pub pcie_max_generation: FakeReading,
    /// The lanes that the PCIe link uses.
    pub pcie_width: FakeReading,
    /// The most lanes that it can use.
    pub pcie_max_width: FakeReading,
    /// How many PCIe packets were sent again.
    pub pcie_replays: FakeReading,
    /// How many NVLinks the GPU has.
    pub nvlinks: FakeReading,
    /// How many of them are down.
    pub nvlinks_down: SharedU64,
    /// CRC errors in NVLink flow control, before NVLink 5.
    pub nvlink_flit_errors: FakeReading,
    /// CRC errors in NVLink data, before NVLink 5.
    pub nvlink_data_errors: FakeReading,
    /// How many NVLink packets were sent again, before NVLink 5.
    pub nvlink_replays: FakeReading,
    /// How often an NVLink had to recover.
    pub nvlink_recoveries: FakeReading,
    /// Errors that the error correction of NVLink 5 did not correct.
    pub nvlink_effective_errors: FakeReading,
    /// A value of `nvmlGpuFabricState_t`.
    pub fabric_state: FakeReading,
    /// NVML's return code for the fabric's training.
    pub fabric_status: SharedU64,
    /// NVML's summary of the fabric's health.
    pub fabric_summary: FakeReading,
    /// NVML's bit mask of the fabric's faults.
    pub fabric_mask: FakeReading,
    /// Whether MIG mode is on.
    pub mig_mode: FakeReading,
    /// The MIG devices by their index. There may be gaps between those that exist.
    pub instances: [FakeMigDevice; MAX_MIG_DEVICES],
    instances_created: SharedU64,
    pub(crate) processes: ProcessTable,
}

/// The PCI bus number of a slot. It is different for each of a node's slots.
pub(crate) fn pci_bus_of_slot(slot: usize) -> u32 {
    let slot = slot as u32;
    (0x18 + 8 * slot) % 256 + slot / 32
}

impl FakeGpu {
    /// Makes calls fail with `code`, whether they enter the kernel or read the shared page. A code
    /// of 0 makes them succeed again.
    pub fn fail_every_call(&self, code: NvmlCode) {
        self.error.set(code.into());
        self.page_error.set(code.into());
    }

    /// Creates a MIG device at `mig_index`. Two devices with the same `id` are compute instances of
    /// one GPU instance.
    pub fn create_instance(&self, mig_index: usize, id: u64, slices: u64) -> &FakeMigDevice {
        let instance = &self.instances[mig_index];
        self.instances_created.add(1);
        instance.id.set(id);
        instance.slices.set(slices);
        instance.memory_total_bytes.set(slices * MIG_SLICE_BYTES);

        // The serial is written last, because it makes the device visible to the library.
        instance.serial.set(self.minor.get() << 16 | self.instances_created.get());
        instance
    }

    /// Lists a process that holds `bytes` of the GPU's memory.
    pub fn add_process(&self, kind: ProcessKind, pid: u32, bytes: u64) {
        self.add_mig_process(None, kind, pid, bytes);
    }

    /// Like [`Self::add_process`], for a process on the MIG device at `mig_index`.
    pub fn add_mig_process(
        &self,
        mig_index: Option<usize>,
        kind: ProcessKind,
        pid: u32,
        bytes: u64,
    ) {
        self.processes.add(kind, ListedProcess { pid, bytes, mig_index });
    }

    /// Marks a process as idle or busy. The busy compute processes share the GPU's utilization.
    pub fn set_process_idle(&self, pid: u32, is_idle: bool) {
        self.processes.set_idle(pid, is_idle);
    }

    /// Removes a process from all of the GPU's lists.
    pub fn remove_process(&self, pid: u32) {
        self.processes.remove(pid);
    }

    pub(crate) fn profile(&self) -> GpuModel {
        GpuModel::ALL[self.profile.get() as usize]
    }

    pub(crate) fn pci_bus(&self) -> u32 {
        pci_bus_of_slot(self.slot.get() as usize)
    }

    /// The memory in use on a MIG device, or on the whole GPU for `None`. As on a real GPU, it is
    /// never less than what the processes of one list hold.
    pub(crate) fn memory_in_use(&self, mig_index: Option<usize>) -> Result<u64, NvmlCode> {
        let mut used = match mig_index {
            Some(index) => self.instances[index].memory_used_bytes.read()?,
            None => self.memory_used_bytes.read()?,
        };
        for kind in [ProcessKind::Compute, ProcessKind::Graphics, ProcessKind::Mps] {
            let sizes = self.processes.list(mig_index, kind).map(|process| process.bytes);
            let held: u64 = sizes.filter(|&bytes| bytes != u64::MAX).sum();
            used = used.max(held);
        }
        Ok(used)
    }

    pub(crate) fn is_mig_enabled(&self) -> bool {
        self.mig_mode.read() == Ok(1)
    }

    /// The MIG device at that index, if it exists.
    pub(crate) fn mig_device(&self, mig_index: usize) -> Option<&FakeMigDevice> {
        let instance = self.instances.get(mig_index)?;
        let exists = self.is_mig_enabled() && instance.serial.get() != 0;
        exists.then_some(instance)
    }

    /// The MIG devices that exist, with their indexes.
    pub(crate) fn mig_devices(&self) -> impl Iterator<Item = (usize, &FakeMigDevice)> {
        (0..MAX_MIG_DEVICES).filter_map(|index| Some((index, self.mig_device(index)?)))
    }

    /// The first MIG device of each GPU instance, with its index.
    pub(crate) fn gpu_instances(&self) -> impl Iterator<Item = (usize, &FakeMigDevice)> {
        self.mig_devices().filter(|&(index, device)| {
            let mut earlier =
                self.mig_devices().take_while(|&(other_index, _)| other_index < index);
            earlier.all(|(_, other)| other.id.get() != device.id.get())
        })
    }
}
