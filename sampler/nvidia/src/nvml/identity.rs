//! What NVML says a GPU is.

use std::cmp::Ordering;

use nvml_wrapper_sys::bindings as sys;

use super::{Nvml, string, struct_version, text};
use crate::identity::is_vgpu;
use crate::{GpuInfo, Unknown};

const ADDRESS_TRANSLATION_SERVICES: u32 = 2;

/// The generations between which fields differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Architecture {
    BeforeHopper,
    Hopper,
    AfterHopper,
}

/// A guess would have us read fields that are always zero, so an error fails the whole GPU.
pub(super) fn architecture(
    nvml: &Nvml,
    handle: sys::nvmlDevice_t,
) -> Result<Architecture, Unknown> {
    let mut code = 0;
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    match unsafe { call!(nvml, nvmlDeviceGetArchitecture(handle, &mut code)) } {
        // The call is older than Hopper.
        Err(Unknown::Unsupported) => return Ok(Architecture::BeforeHopper),
        other => other?,
    }
    Ok(match code.cmp(&sys::NVML_DEVICE_ARCH_HOPPER) {
        Ordering::Less => Architecture::BeforeHopper,
        Ordering::Equal => Architecture::Hopper,
        Ordering::Greater => Architecture::AfterHopper,
    })
}

pub(super) fn identify(
    nvml: &Nvml,
    index: u32,
    handle: sys::nvmlDevice_t,
) -> Result<GpuInfo, Unknown> {
    // SAFETY: the handle is this library's. `text` passes a buffer and its length, the other
    // pointers are to locals of the declared types, and zeroes are a valid `nvmlPciInfo_t`.
    unsafe {
        let (mut pci, mut minor, mut mode) = (std::mem::zeroed::<sys::nvmlPciInfo_t>(), 0, 0);
        Ok(GpuInfo {
            index,
            uuid: text(|to, n| call!(nvml, nvmlDeviceGetUUID(handle, to, n)))?,
            model: text(|to, n| call!(nvml, nvmlDeviceGetName(handle, to, n))).ok(),
            serial: text(|to, n| call!(nvml, nvmlDeviceGetSerial(handle, to, n))).ok(),
            pci_bus_id: call!(nvml, nvmlDeviceGetPciInfo_v3(handle, &mut pci))
                .and_then(|()| string(&pci.busId))
                .ok(),
            minor: call!(nvml, nvmlDeviceGetMinorNumber(handle, &mut minor)).map(|()| minor).ok(),
            driver_version: nvml.version.clone(),
            numa_node: numa_node(nvml, handle),
            unified_memory: has_unified_memory(nvml, handle),
            vgpu: call!(nvml, nvmlDeviceGetVirtualizationMode(handle, &mut mode))
                .map(|()| is_vgpu(mode.into()))
                .ok(),
        })
    }
}

fn numa_node(nvml: &Nvml, handle: sys::nvmlDevice_t) -> Option<u32> {
    let (mut set, scope) = ([0; 16], sys::NVML_AFFINITY_SCOPE_NODE);
    // SAFETY: the handle is live, and the pointer is to that many words.
    unsafe { call!(nvml, nvmlDeviceGetMemoryAffinity(handle, 16, set.as_mut_ptr(), scope)) }
        .ok()?;
    let (word, place) = set.into_iter().zip(0..).find(|&(word, _)| word != 0)?;
    Some(place * std::ffi::c_ulong::BITS + word.trailing_zeros())
}

fn has_unified_memory(nvml: &Nvml, handle: sys::nvmlDevice_t) -> Option<bool> {
    let version = struct_version::<sys::nvmlDeviceAddressingMode_t>(1);
    let (mut mode, mut node) = (sys::nvmlDeviceAddressingMode_t { version, value: 0 }, 0);
    // SAFETY: the handle is live, and the pointers are to locals of the declared types.
    unsafe {
        if call!(nvml, nvmlDeviceGetAddressingMode(handle, &mut mode)).is_ok() {
            return Some(mode.value == ADDRESS_TRANSLATION_SERVICES);
        }
        // Before driver 580, the sign is that the GPU's memory is a NUMA node of the host.
        match call!(nvml, nvmlDeviceGetNumaNodeId(handle, &mut node)) {
            Ok(()) => Some(true),
            Err(cause) => (cause == Unknown::Unsupported).then_some(false),
        }
    }
}
