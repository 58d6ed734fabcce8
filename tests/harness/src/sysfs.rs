//! The fake node's `/sys`. It is empty until a test plugs a GPU in.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::node::FakeNode;

impl FakeNode {
    /// The folder that the agent reads in place of `/sys`.
    pub fn sys_folder(&self) -> PathBuf {
        self.path().join("sys")
    }

    /// Adds a GPU at a PCI address such as `0000:18:00.0`. It is bound to the kernel driver
    /// `driver`, and its slot has `slot_lanes` lanes.
    pub fn add_pci_gpu(&self, address: &str, driver: &str, slot_lanes: u32) {
        let port = self.sys_folder().join("devices").join(format!("port-of-{address}"));
        let device = port.join(address);
        fs::create_dir_all(&device).unwrap();

        fs::write(port.join("vendor"), "0x8086\n").unwrap();
        fs::write(port.join("max_link_width"), format!("{slot_lanes}\n")).unwrap();

        // These are NVIDIA's vendor id and the class of a 3D controller.
        fs::write(device.join("vendor"), "0x10de\n").unwrap();
        fs::write(device.join("class"), "0x030200\n").unwrap();
        symlink(format!("../../../bus/pci/drivers/{driver}"), device.join("driver")).unwrap();

        let listing = self.sys_folder().join("bus/pci/devices");
        fs::create_dir_all(&listing).unwrap();
        symlink(device, listing.join(address)).unwrap();
    }
}
