//! Where a device is on the PCI bus.

use std::fmt;

/// A device's address without its function, which the kernel log leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
}

impl PciAddress {
    /// Reads an address as the kernel, sysfs or a driver writes it, such as `0000:1a:00.0`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split([':', '.']);
        let mut next_number = || u32::from_str_radix(parts.next()?, 16).ok();
        Some(Self { domain: next_number()?, bus: next_number()?, device: next_number()? })
    }
}

/// Writes the address as the labels of the metrics have it.
impl fmt::Display for PciAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { domain, bus, device } = self;
        write!(formatter, "{domain:08X}:{bus:02X}:{device:02X}.0")
    }
}
