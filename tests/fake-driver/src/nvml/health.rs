//! The calls that report on memory repairs, PCIe and NVLink links, and the fabric.

use std::ffi::c_uint;

use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlEccSramErrorStatus_t, nvmlGpuFabricInfo_t, nvmlGpuFabricInfo_v2_t,
    nvmlGpuFabricInfo_v3_t,
};

use super::call::{
    FIRMWARE, call_gpu, call_gpu_without_mig, export, require_driver, require_root,
    require_struct_version,
};
use super::output::write_out;
use crate::code::{self, NvmlCode};
use crate::cost::CallClass;
use crate::gpu::FakeGpu;

/// The versioned struct that `nvmlDeviceGetUnrepairableMemoryFlag` fills.
#[repr(C)]
struct UnrepairableMemoryStatus {
    version: c_uint,
    is_unrepairable: c_uint,
}

/// The last links are the ones that are down.
pub(super) fn is_link_up(gpu: &FakeGpu, link: u32) -> Result<bool, NvmlCode> {
    let links = gpu.nvlinks.read()?;
    if u64::from(link) < links {
        Ok(u64::from(link) + gpu.nvlinks_down.get() < links)
    } else {
        Err(code::INVALID_ARGUMENT)
    }
}

/// Defines entry points that return one reading from the firmware as an `unsigned int`.
macro_rules! export_firmware_readings {
    ($($name:ident => $reading:ident,)*) => {
        export! {$(
            fn $name(device: nvmlDevice_t, to: *mut c_uint) {
                write_out(to, call_gpu(device, FIRMWARE)?.$reading.read()? as c_uint)
            }
        )*}
    };
}

export_firmware_readings! {
    nvmlDeviceGetUnrepairableMemoryFlag_v1 => memory_unrepairable,
    nvmlDeviceGetCurrPcieLinkGeneration => pcie_generation,
    nvmlDeviceGetMaxPcieLinkGeneration => pcie_max_generation,
    nvmlDeviceGetCurrPcieLinkWidth => pcie_width,
    nvmlDeviceGetMaxPcieLinkWidth => pcie_max_width,
}

export! {
    fn nvmlDeviceGetRemappedRows(
        device: nvmlDevice_t,
        corrected: *mut c_uint,
        uncorrected: *mut c_uint,
        pending: *mut c_uint,
        failed: *mut c_uint,
    ) {
        let gpu = call_gpu_without_mig(device, FIRMWARE)?;
        write_out(corrected, gpu.remapped_corrected.read()? as c_uint)?;
        write_out(uncorrected, gpu.remapped_uncorrected.read()? as c_uint)?;
        write_out(pending, gpu.remap_pending.read()? as c_uint)?;
        write_out(failed, gpu.remap_failed.read()? as c_uint)
    }

    fn nvmlDeviceGetSramEccErrorStatus(device: nvmlDevice_t, to: *mut nvmlEccSramErrorStatus_t) {
        require_driver(550)?;
        require_struct_version::<nvmlEccSramErrorStatus_t>((*to).version, 1)?;
        let gpu = call_gpu(device, FIRMWARE)?;
        let exceeded = gpu.sram_threshold_exceeded.read()?;
        let errors = gpu.sram_uncorrected.read()?;
        require_root()?;

        // The errors are split between the two counters, so that a client has to add them up.
        (*to).aggregateUncParity = errors / 2;
        (*to).aggregateUncSecDed = errors - errors / 2;
        write_out(&raw mut (*to).bThresholdExceeded, exceeded as c_uint)
    }

    fn nvmlDeviceGetUnrepairableMemoryFlag(
        device: nvmlDevice_t,
        to: *mut UnrepairableMemoryStatus,
    ) {
        require_struct_version::<UnrepairableMemoryStatus>((*to).version, 1)?;
        let is_unrepairable = call_gpu(device, FIRMWARE)?.memory_unrepairable.read()?;
        write_out(&raw mut (*to).is_unrepairable, is_unrepairable as c_uint)
    }

    fn nvmlDeviceGetNvLinkState(device: nvmlDevice_t, link: c_uint, to: *mut c_uint) {
        let gpu = call_gpu(device, CallClass::Kernel(2))?;
        write_out(to, is_link_up(gpu, link)?.into())
    }

    fn nvmlDeviceGetGpuFabricInfo(device: nvmlDevice_t, to: *mut nvmlGpuFabricInfo_t) {
        require_driver(525)?;
        let gpu = call_gpu(device, FIRMWARE)?;
        (*to).status = gpu.fabric_status.get() as u32;
        write_out(&raw mut (*to).state, gpu.fabric_state.read()? as u8)
    }

    fn nvmlDeviceGetGpuFabricInfoV(device: nvmlDevice_t, to: *mut nvmlGpuFabricInfo_v2_t) {
        require_driver(550)?;
        let gpu = call_gpu(device, FIRMWARE)?;

        // From R580 the caller may pass version 3, which adds a field to the end of version 2.
        let is_version_3 = require_driver(580).is_ok()
            && require_struct_version::<nvmlGpuFabricInfo_v3_t>((*to).version, 3).is_ok();
        if is_version_3 {
            let version_3 = to.cast::<nvmlGpuFabricInfo_v3_t>();
            (*version_3).healthSummary = gpu.fabric_summary.read()? as u8;
        } else {
            require_struct_version::<nvmlGpuFabricInfo_v2_t>((*to).version, 2)?;
        }

        (*to).status = gpu.fabric_status.get() as u32;
        (*to).state = gpu.fabric_state.read()? as u8;
        write_out(&raw mut (*to).healthMask, gpu.fabric_mask.read()? as c_uint)
    }
}
