//! What a GPU or a MIG instance is.

use crate::mig_profile::MigProfile;

/// What a GPU is. Only the UUID identifies it: index and minor differ, and both can change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuInfo {
    /// The driver's index for it.
    pub index: u32,
    /// As in `GPU-5f3c…`. Empty in a trace that does not record it.
    pub uuid: String,
    /// The product's name.
    pub model: Option<String>,
    /// The PCI address, as in `00000000:53:00.0`.
    pub pci_bus_id: Option<String>,
    /// The minor number of its device file, such as the `N` of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    /// The board's serial number.
    pub serial: Option<String>,
    /// The version of the driver that serves it.
    pub driver_version: Option<String>,
    /// The first of the host's NUMA nodes that are nearest to it.
    pub numa_node: Option<u32>,
    /// Whether GPU and CPU share one address space in hardware, as with Grace.
    pub unified_memory: Option<bool>,
    /// Whether it is a vGPU, or is divided into them.
    pub vgpu: Option<bool>,
    /// The MIG profiles that are smaller than the whole GPU, the smallest first. Empty without MIG.
    pub mig_profiles: &'static [MigProfile],
}

/// One GPU instance of a GPU in MIG mode.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MigInfo {
    /// The driver's id for it. A later instance may have it again.
    pub id: u32,
    /// As in `1g.10gb`.
    pub profile: Option<String>,
    /// Its compute slices.
    pub slices: Option<u32>,
    /// The compute slices of the whole GPU.
    pub board_slices: Option<u32>,
    /// As in `MIG-0b1c…`: one for each of its compute instances.
    pub uuids: Vec<String>,
}
