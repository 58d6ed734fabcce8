//! What a GPU or a MIG instance is.

/// What a GPU is. Only the UUID identifies it: index and minor differ, and both can change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// NVML's index.
    pub index: u32,
    /// As in `GPU-5f3c…`. Empty in a trace that does not record it.
    pub uuid: String,
    /// The product's name.
    pub model: Option<String>,
    /// The PCI address, as `nvidia-smi` prints it.
    pub pci_bus_id: Option<String>,
    /// The `N` of `/dev/nvidiaN`.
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
}

/// One GPU instance of a GPU in MIG mode.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MigInfo {
    /// NVML's GPU instance id. A later instance may have it again.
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

/// The GPU instance's profile in a name such as `NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb`.
pub(crate) fn mig_profile(name: &str) -> Option<String> {
    let word = name.rsplit(' ').next().filter(|word| word.contains("g."))?;
    Some(word.split_once("c.").map_or(word, |(_, profile)| profile).into())
}

/// Both libraries give the mode as NVML's code.
pub(crate) fn is_vgpu(virtualization_mode: u64) -> bool {
    matches!(virtualization_mode, 2 | 3)
}
