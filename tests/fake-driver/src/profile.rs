//! The five kinds of GPU that the fake can be. Each is modelled on a capture from a real one.

/// A kind of GPU. The variants are in the order of their age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuModel {
    /// A Tesla T4, which has no NVLink and no MIG, and retires pages instead of remapping rows.
    T4,
    /// An A100 with 40 GB.
    A100,
    /// An A100 with 80 GB in MIG mode, divided into the GPU instances 3 to 6.
    A100Mig,
    /// An H100 with 80 GB.
    H100,
    /// A GB200, which has NVLink 5.
    Gb200,
}

/// What differs between the kinds of GPU.
pub(crate) struct Specification {
    pub(crate) name: &'static str,
    driver_version: [u64; 3],
    /// The major version is in the upper 16 bits, as DCGM reports it.
    pub(crate) compute_capability: u64,
    /// This is a value of `nvmlDeviceArchitecture_t`.
    pub(crate) architecture: u32,
    pub(crate) idle_milliwatts: u64,
    pub(crate) limit_watts: u64,
    pub(crate) memory_mebibytes: u64,
    pub(crate) reserved_mebibytes: u64,
    pub(crate) pcie_generation: u64,
    pub(crate) pcie_width: u64,
    pub(crate) nvlinks: u64,
}

const T4: Specification = Specification {
    name: "Tesla T4",
    driver_version: [595, 91, 7],
    compute_capability: 7 << 16 | 5,
    architecture: 6,
    idle_milliwatts: 33_500,
    limit_watts: 70,
    memory_mebibytes: 15_360,
    reserved_mebibytes: 448,
    pcie_generation: 3,
    pcie_width: 8,
    nvlinks: 0,
};

const A100: Specification = Specification {
    name: "NVIDIA A100-SXM4-40GB",
    driver_version: [570, 148, 8],
    compute_capability: 8 << 16,
    architecture: 7,
    idle_milliwatts: 100_000,
    limit_watts: 400,
    memory_mebibytes: 40_960,
    reserved_mebibytes: 518,
    pcie_generation: 4,
    pcie_width: 16,
    nvlinks: 12,
};

const A100_MIG: Specification = Specification {
    name: "NVIDIA A100-SXM4-80GB",
    driver_version: [535, 54, 3],
    compute_capability: 8 << 16,
    architecture: 7,
    idle_milliwatts: 100_000,
    limit_watts: 500,
    memory_mebibytes: 81_920,
    reserved_mebibytes: 869,
    pcie_generation: 4,
    pcie_width: 16,
    nvlinks: 12,
};

const H100: Specification = Specification {
    name: "NVIDIA H100 80GB HBM3",
    driver_version: [580, 105, 8],
    compute_capability: 9 << 16,
    architecture: 9,
    idle_milliwatts: 100_000,
    limit_watts: 700,
    memory_mebibytes: 81_559,
    reserved_mebibytes: 480,
    pcie_generation: 5,
    pcie_width: 16,
    nvlinks: 18,
};

const GB200: Specification = Specification {
    name: "NVIDIA GB200",
    driver_version: [580, 173, 2],
    compute_capability: 10 << 16,
    architecture: 10,
    idle_milliwatts: 166_000,
    limit_watts: 1_200,
    memory_mebibytes: 189_471,
    reserved_mebibytes: 742,
    pcie_generation: 5,
    pcie_width: 16,
    nvlinks: 18,
};

impl GpuModel {
    /// Every profile, in the order of the variants.
    pub const ALL: [Self; 5] = [Self::T4, Self::A100, Self::A100Mig, Self::H100, Self::Gb200];

    /// The major, minor and patch version of the driver with which this GPU was captured.
    pub fn driver_version(self) -> [u64; 3] {
        self.specification().driver_version
    }

    pub(crate) fn specification(self) -> &'static Specification {
        match self {
            Self::T4 => &T4,
            Self::A100 => &A100,
            Self::A100Mig => &A100_MIG,
            Self::H100 => &H100,
            Self::Gb200 => &GB200,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        self.specification().name
    }

    /// GPU performance monitoring came with Hopper.
    pub(crate) fn has_gpm(self) -> bool {
        self >= Self::H100
    }
}
