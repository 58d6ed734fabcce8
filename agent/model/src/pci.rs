//! Devices on the PCI bus.

use std::collections::BTreeMap;

pub use gpuwarden_sampler::PciAddress;

/// The GPUs that sysfs shows, whichever driver has them.
pub type PciGpus = BTreeMap<PciAddress, PciGpu>;

/// What sysfs tells about one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PciGpu {
    /// Whether it is bound to a VFIO driver, for a virtual machine.
    pub is_passed_through: bool,
    /// The lanes of the port that it is plugged into.
    pub slot_width: Option<u32>,
}
