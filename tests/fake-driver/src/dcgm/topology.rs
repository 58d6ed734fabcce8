//! The calls that list the GPUs and their MIG hierarchy.

use std::ffi::c_int;

use super::call::{DcgmStatus, export, write_at};
use super::engine::require_valid_handle;
use super::entity::{COMPUTE_INSTANCE, EntityPair, GPU_INSTANCE};
use crate::host::node;
use crate::instance::FakeMigDevice;

const MAX_DEVICES: usize = 32;

// This is the layout of `dcgmMigHierarchy_v2`.
const HIERARCHY_BYTES: usize = 73_480;
const HIERARCHY_VERSION: u32 = 0x0201_1f08;
const COUNT_OFFSET: usize = 4;
const ENTRIES_OFFSET: usize = 8;

// This is the layout of one of its entries.
const ENTRY_BYTES: usize = 164;
const ENTITY_OFFSET: usize = 0;
const PARENT_OFFSET: usize = 8;
const INSTANCE_ID_OFFSET: usize = 148;
const SLICES_OFFSET: usize = 160;

struct HierarchyEntry {
    entity: EntityPair,
    parent: EntityPair,
    /// The first MIG device of the GPU instance, which gives the id and the size.
    instance: &'static FakeMigDevice,
}

impl HierarchyEntry {
    fn write(&self, to: &mut [u8]) {
        write_at(to, ENTITY_OFFSET, &self.entity.to_bytes());
        write_at(to, PARENT_OFFSET, &self.parent.to_bytes());
        write_at(to, INSTANCE_ID_OFFSET, &(self.instance.id.get() as u32).to_ne_bytes());
        write_at(to, SLICES_OFFSET, &(self.instance.slices.get() as u32).to_ne_bytes());
    }
}

/// Lists each GPU instance, followed by its compute instances.
fn hierarchy() -> Vec<HierarchyEntry> {
    let mut entries = Vec::new();
    for position in node().listed_positions() {
        let gpu = &node().gpus[position];
        for (first_index, instance) in gpu.gpu_instances() {
            let gpu_instance = EntityPair::instance(GPU_INSTANCE, position, first_index);
            let whole_gpu = EntityPair::whole_gpu(position);
            entries.push(HierarchyEntry { entity: gpu_instance, parent: whole_gpu, instance });

            for (mig_index, device) in gpu.mig_devices() {
                if device.id.get() == instance.id.get() {
                    let entity = EntityPair::instance(COMPUTE_INSTANCE, position, mig_index);
                    entries.push(HierarchyEntry { entity, parent: gpu_instance, instance });
                }
            }
        }
    }
    entries
}

export! {
    fn dcgmGetAllSupportedDevices(handle: usize, ids: *mut [u32; MAX_DEVICES], count: *mut c_int) {
        require_valid_handle(handle)?;
        let positions = node().listed_positions();
        for (index, &position) in positions.iter().enumerate() {
            (*ids)[index] = position as u32;
        }
        count.write(positions.len() as c_int);
        Ok(())
    }

    fn dcgmGetGpuInstanceHierarchy(handle: usize, to: *mut [u8; HIERARCHY_BYTES]) {
        require_valid_handle(handle)?;
        let to = &mut *to;
        if !to.starts_with(&HIERARCHY_VERSION.to_ne_bytes()) {
            return Err(DcgmStatus::VersionMismatch);
        }

        let entries = hierarchy();
        to.fill(0);
        write_at(to, COUNT_OFFSET, &(entries.len() as u32).to_ne_bytes());
        for (index, entry) in entries.iter().enumerate() {
            entry.write(&mut to[ENTRIES_OFFSET + index * ENTRY_BYTES..]);
        }
        Ok(())
    }
}
