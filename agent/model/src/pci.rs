//! Devices on the PCI bus.

use std::collections::BTreeMap;
use std::fmt;

/// Domain, bus and device. The kernel log leaves the function out, and NVML writes it otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress([u32; 3]);

impl PciAddress {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
        Some(Self([parts.next()??, parts.next()??, parts.next()??]))
    }
}

/// As in `gpu_info`.
impl fmt::Display for PciAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [domain, bus, device] = self.0;
        write!(formatter, "{domain:08X}:{bus:02X}:{device:02X}.0")
    }
}

pub type PciGpus = BTreeMap<PciAddress, PciGpu>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PciGpu {
    /// Whether it is bound to a VFIO driver, for a virtual machine.
    pub is_passed_through: bool,
    /// The lanes of the port that it is plugged into.
    pub slot_width: Option<u32>,
}
