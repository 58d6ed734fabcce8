//! The ids of the DCGM fields that the fake serves, from `dcgm_fields.h`.

use crate::host::node;

pub(super) const DRIVER_VERSION: u16 = 1;
pub(super) const NAME: u16 = 50;
pub(super) const NVML_INDEX: u16 = 52;
pub(super) const SERIAL: u16 = 53;
pub(super) const UUID: u16 = 54;
pub(super) const MINOR_NUMBER: u16 = 55;
pub(super) const PCI_BUS_ID: u16 = 57;
pub(super) const COMPUTE_CAPABILITY: u16 = 63;
pub(super) const MIG_MODE: u16 = 67;
pub(super) const MEMORY_AFFINITY: u16 = 86;
pub(super) const SM_CLOCK: u16 = 100;
pub(super) const MEMORY_CLOCK: u16 = 101;
pub(super) const THROTTLE_REASONS: u16 = 112;
pub(super) const MEMORY_TEMPERATURE: u16 = 140;
pub(super) const GPU_TEMPERATURE: u16 = 150;
pub(super) const AVERAGE_POWER: u16 = 155;
pub(super) const ENERGY: u16 = 156;
pub(super) const INSTANT_POWER: u16 = 157;
pub(super) const POWER_LIMIT: u16 = 164;
pub(super) const FABRIC_STATUS: u16 = 170;
pub(super) const FABRIC_SUMMARY: u16 = 175;
pub(super) const PCIE_REPLAYS: u16 = 202;
pub(super) const GPU_UTILIZATION: u16 = 203;
pub(super) const MEMORY_UTILIZATION: u16 = 204;
pub(super) const ENCODER_UTILIZATION: u16 = 206;
pub(super) const DECODER_UTILIZATION: u16 = 207;
pub(super) const PCIE_MAX_GENERATION: u16 = 235;
pub(super) const PCIE_MAX_WIDTH: u16 = 236;
pub(super) const PCIE_GENERATION: u16 = 237;
pub(super) const PCIE_WIDTH: u16 = 238;
pub(super) const POWER_CAP_TIME: u16 = 240;
pub(super) const SYNC_BOOST_TIME: u16 = 242;
pub(super) const MEMORY_TOTAL: u16 = 250;
pub(super) const MEMORY_USED: u16 = 252;
pub(super) const ECC_ENABLED: u16 = 300;
pub(super) const ECC_CORRECTED: u16 = 310;
pub(super) const ECC_UNCORRECTED: u16 = 311;
pub(super) const LIFETIME_ECC_CORRECTED: u16 = 312;
pub(super) const LIFETIME_ECC_UNCORRECTED: u16 = 313;
pub(super) const SRAM_THRESHOLD_EXCEEDED: u16 = 346;
pub(super) const RETIRED_CORRECTED: u16 = 390;
pub(super) const RETIRED_UNCORRECTED: u16 = 391;
pub(super) const RETIREMENT_PENDING: u16 = 392;
pub(super) const REMAPPED_UNCORRECTED: u16 = 393;
pub(super) const REMAPPED_CORRECTED: u16 = 394;
pub(super) const REMAP_FAILED: u16 = 395;
pub(super) const REMAP_PENDING: u16 = 396;
pub(super) const NVLINK_FLIT_ERRORS: u16 = 409;
pub(super) const NVLINK_DATA_ERRORS: u16 = 419;
pub(super) const NVLINK_REPLAYS: u16 = 429;
pub(super) const NVLINK_RECOVERIES: u16 = 439;
pub(super) const VIRTUALIZATION_MODE: u16 = 500;
pub(super) const GRAPHICS_ACTIVE: u16 = 1001;
pub(super) const FP16_ACTIVE: u16 = 1008;
pub(super) const PCIE_TX_RATE: u16 = 1009;
pub(super) const PCIE_RX_RATE: u16 = 1010;
pub(super) const NVLINK_TX_RATE: u16 = 1011;
pub(super) const NVLINK_RX_RATE: u16 = 1012;
pub(super) const NVLINK5_RECOVERIES: u16 = 1213;
pub(super) const NVLINK5_EFFECTIVE_ERRORS: u16 = 1219;
pub(super) const MEMORY_UNREPAIRABLE: u16 = 1507;
pub(super) const RECOVERY_ACTION: u16 = 1523;

/// DCGM 3 does not know this id or any higher one.
const FIRST_ID_BEYOND_VERSION_3: u16 = 1200;

/// Whether the installed version of DCGM knows the field.
pub(super) fn is_known(id: u16) -> bool {
    let needs_version_4 = matches!(
        id,
        FABRIC_STATUS..=FABRIC_SUMMARY | SRAM_THRESHOLD_EXCEEDED | FIRST_ID_BEYOND_VERSION_3..
    );
    !needs_version_4 || node().dcgm.major_version.get() >= 4
}

/// Whether the field is read from the counters that a profiler also needs.
pub(super) fn is_profiling(id: u16) -> bool {
    (GRAPHICS_ACTIVE..=NVLINK_RX_RATE).contains(&id)
}
