//! Gives a new node its GPUs, with the readings and the missing features of their profiles.

use crate::code;
use crate::gpu::{FakeGpu, MIB};
use crate::node::FakeDriverState;
use crate::profile::GpuModel;

const GPUS_PER_NUMA_NODE: u64 = 4;
const THROTTLE_REASON_IDLE: u64 = 0x1;
const FABRIC_STATE_COMPLETED: u64 = 3;
const FABRIC_SUMMARY_HEALTHY: u64 = 1;

/// Each of the four faults in the fabric's health mask takes two bits, in which 2 means false.
const FABRIC_MASK_NO_FAULTS: u64 = 0xaa;

impl FakeDriverState {
    /// Fills a new node with healthy, idle GPUs. Their minor numbers run opposite to their indexes,
    /// so that a program which confuses the two fails its tests.
    pub fn populate(&self, profiles: &[GpuModel]) {
        let first_profile = profiles.first().unwrap_or(&GpuModel::H100);
        self.set_driver_version(first_profile.driver_version());
        self.dcgm.major_version.set(4);

        for (index, (gpu, &profile)) in self.gpus.iter().zip(profiles).enumerate() {
            gpu.profile.set(profile as u64);
            gpu.minor.set((profiles.len() - 1 - index) as u64);
            gpu.numa_node.set(index as u64 / GPUS_PER_NUMA_NODE);
            set_idle_readings(gpu, profile);
            remove_missing_features(gpu, profile);
            if profile == GpuModel::A100Mig {
                for (mig_index, id) in (3..=6).enumerate() {
                    gpu.create_instance(mig_index, id, 2);
                }
            }
        }

        // The unused GPUs get a slot too, because a test may raise `gpu_count` later.
        for (slot, gpu) in self.gpus.iter().enumerate() {
            gpu.slot.set(slot as u64);
        }
        self.gpu_count.set(profiles.len() as u64);
    }
}

fn set_idle_readings(gpu: &FakeGpu, profile: GpuModel) {
    let specification = profile.specification();

    gpu.instant_milliwatts.set(specification.idle_milliwatts);
    gpu.average_milliwatts.set(99_000);
    gpu.limit_milliwatts.set(1_000 * specification.limit_watts);
    gpu.energy_millijoules.set(5_000_000_000);

    gpu.memory_total_bytes.set(MIB * specification.memory_mebibytes);
    gpu.memory_reserved_bytes.set(MIB * specification.reserved_mebibytes);
    gpu.ecc_enabled.set(1);
    gpu.mig_mode.set((profile == GpuModel::A100Mig).into());

    gpu.celsius.set(29);
    gpu.memory_celsius.set(37);
    gpu.sm_megahertz.set(345);
    gpu.memory_megahertz.set(2_619);
    gpu.throttle_mask.set(THROTTLE_REASON_IDLE);

    gpu.pcie_generation.set(specification.pcie_generation);
    gpu.pcie_max_generation.set(specification.pcie_generation);
    gpu.pcie_width.set(specification.pcie_width);
    gpu.pcie_max_width.set(16);
    gpu.nvlinks.set(specification.nvlinks);

    let has_fabric = profile >= GpuModel::H100;
    let has_fabric_health = profile == GpuModel::Gb200;
    gpu.fabric_state.set(if has_fabric { FABRIC_STATE_COMPLETED } else { 0 });
    gpu.fabric_summary.set(if has_fabric_health { FABRIC_SUMMARY_HEALTHY } else { 0 });
    gpu.fabric_mask.set(if has_fabric_health { FABRIC_MASK_NO_FAULTS } else { 0 });
}

fn remove_missing_features(gpu: &FakeGpu, profile: GpuModel) {
    let mut unsupported = Vec::new();
    if profile < GpuModel::H100 {
        unsupported.push(&gpu.average_milliwatts);
    }
    if profile == GpuModel::T4 {
        unsupported.extend([
            &gpu.memory_celsius,
            &gpu.mig_mode,
            &gpu.remapped_corrected,
            &gpu.sram_threshold_exceeded,
            &gpu.nvlink_tx_bytes,
            &gpu.nvlink_rx_bytes,
            &gpu.nvlink_recoveries,
        ]);
    } else {
        unsupported.extend([
            &gpu.retired_corrected,
            &gpu.retired_uncorrected,
            &gpu.retirement_pending,
        ]);
    }
    if profile == GpuModel::T4 || profile == GpuModel::Gb200 {
        unsupported.extend([&gpu.nvlink_flit_errors, &gpu.nvlink_data_errors, &gpu.nvlink_replays]);
    }
    if profile != GpuModel::Gb200 {
        unsupported.extend([&gpu.nvlink_effective_errors, &gpu.memory_unrepairable]);
    }

    for reading in unsupported {
        reading.fail(code::NOT_SUPPORTED);
    }
}
