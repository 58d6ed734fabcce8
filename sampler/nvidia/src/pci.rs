//! How NVIDIA's GPUs show on the PCI bus.

/// NVIDIA's vendor id, as sysfs writes it.
pub const PCI_VENDOR_ID: &str = "0x10de";
