//! What NVML says a GPU is.

use std::cmp::Ordering;
use std::ffi::c_ulong;

use gpuwarden_sampler::{GpuInfo, Unknown};
use nvml_wrapper_sys::bindings as sys;

use super::handle::{GpuHandle, read_integer};
use super::library::{call, non_empty, struct_version};
use crate::codes::is_vgpu;

const ADDRESS_TRANSLATION_SERVICES: u32 = 2;

/// The length of a mask with room for 1,024 NUMA nodes.
const NUMA_MASK_WORDS: usize = 16;

/// The generations between which fields differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Architecture {
    BeforeHopper,
    Hopper,
    AfterHopper,
}

/// A guess would have us read fields that are always zero, so an error fails the whole GPU. The
/// wrapper gives an error for an architecture that is newer than itself, so it is not used.
pub(super) fn architecture(handle: &GpuHandle) -> Result<Architecture, Unknown> {
    let code = match read_integer!(handle, nvmlDeviceGetArchitecture()) {
        // The call is older than Hopper.
        Err(Unknown::Unsupported) => return Ok(Architecture::BeforeHopper),
        answer => answer?,
    };
    Ok(match code.cmp(&sys::NVML_DEVICE_ARCH_HOPPER) {
        Ordering::Less => Architecture::BeforeHopper,
        Ordering::Equal => Architecture::Hopper,
        Ordering::Greater => Architecture::AfterHopper,
    })
}

pub(super) fn identify(handle: &GpuHandle, index: u32) -> Result<GpuInfo, Unknown> {
    let uuid = handle.uuid()?;
    let model = handle.name();
    let serial = handle.ask(&"nvmlDeviceGetSerial", |gpu| gpu.serial());
    let pci = handle.ask(&"nvmlDeviceGetPciInfo_v3", |gpu| gpu.pci_info());
    let minor = handle.ask(&"nvmlDeviceGetMinorNumber", |gpu| gpu.minor_number());
    let virtualization =
        handle.ask(&"nvmlDeviceGetVirtualizationMode", |gpu| gpu.virtualization_mode());
    Ok(GpuInfo {
        index,
        uuid,
        mig_profiles: crate::mig_profiles::of_model(model.as_deref().ok()),
        model: model.ok(),
        serial: serial.and_then(non_empty).ok(),
        pci_bus_id: pci.and_then(|pci| non_empty(pci.bus_id)).ok(),
        minor: minor.ok(),
        driver_version: handle.library.driver_version.clone(),
        numa_node: numa_node(handle),
        unified_memory: has_unified_memory(handle),
        vgpu: virtualization.map(|mode| is_vgpu(mode.as_c())).ok(),
    })
}

fn numa_node(handle: &GpuHandle) -> Option<u32> {
    let mask = handle.ask(&"nvmlDeviceGetMemoryAffinity", |gpu| {
        gpu.memory_affinity(NUMA_MASK_WORDS, sys::NVML_AFFINITY_SCOPE_NODE)
    });
    let (position, word) = (0..).zip(mask.ok()?).find(|&(_, word)| word != 0)?;
    Some(position * c_ulong::BITS + word.trailing_zeros())
}

fn has_unified_memory(handle: &GpuHandle) -> Option<bool> {
    let version = struct_version::<sys::nvmlDeviceAddressingMode_t>(1);
    let mut mode = sys::nvmlDeviceAddressingMode_t { version, value: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let result =
        unsafe { call!(handle.library, nvmlDeviceGetAddressingMode(handle.raw(), &mut mode)) };
    if result.is_ok() {
        return Some(mode.value == ADDRESS_TRANSLATION_SERVICES);
    }

    // Before driver 580, the sign is that the GPU's memory is a NUMA node of the host.
    match handle.ask(&"nvmlDeviceGetNumaNodeId", |gpu| gpu.numa_node_id()) {
        Ok(_) => Some(true),
        Err(Unknown::Unsupported) => Some(false),
        Err(_) => None,
    }
}
