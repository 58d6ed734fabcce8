//! Versions, limits and licences, which only dcgm-exporter's lists ask for. The values are made up.

use std::ffi::{c_char, c_uint};

use nvml_wrapper_sys::bindings::{
    nvmlBAR1Memory_t, nvmlDevice_t, nvmlGridLicensableFeatures_t, nvmlMarginTemperature_t,
};

use super::call::{
    FIRMWARE, KERNEL, call_gpu, export, initialized, require_driver, require_struct_version,
};
use super::output::{write_out, write_text};
use crate::code::{self, NvmlCode};
use crate::gpu::MIB;

const BRAND_NVIDIA: c_uint = 14;
const MAX_CELSIUS: c_uint = 87;
const P2P_STATUS_OK: c_uint = 0;
const P2P_STATUS_NOT_SUPPORTED: c_uint = 5;

/// These are for the OEM and the ECC object.
const INFOROM_VERSIONS: [&str; 2] = ["2.1", "7.16"];

/// These are for the graphics, SM and memory clocks.
const APPLICATION_MEGAHERTZ: [c_uint; 3] = [1_965, 1_965, 2_600];

/// These are for the graphics, SM, memory and video clocks.
const MAX_MEGAHERTZ: [c_uint; 4] = [1_980, 1_980, 2_619, 1_545];

/// These are the thresholds for shutdown and slowdown, and the limits of the memory and the GPU.
const THRESHOLD_CELSIUS: [c_uint; 4] = [92, 89, 95, MAX_CELSIUS];

/// Makes a firmware call that returns one of `values`, which are in the order of an NVML enum.
fn look_up<T: Copy>(device: nvmlDevice_t, values: &[T], index: c_uint) -> Result<T, NvmlCode> {
    call_gpu(device, FIRMWARE)?;
    values.get(index as usize).copied().ok_or(code::NOT_SUPPORTED)
}

fn has_nvlinks(device: nvmlDevice_t) -> Result<bool, NvmlCode> {
    Ok(call_gpu(device, FIRMWARE)?.nvlinks.read()? > 0)
}

export! {
    fn nvmlSystemGetNVMLVersion(to: *mut c_char, length: c_uint) {
        write_text(to, length, &format!("13.{}", initialized()?.driver_version_text()))
    }

    fn nvmlDeviceGetBrand(device: nvmlDevice_t, to: *mut c_uint) {
        call_gpu(device, FIRMWARE)?;
        write_out(to, BRAND_NVIDIA)
    }

    fn nvmlDeviceGetInforomVersion(
        device: nvmlDevice_t,
        object: c_uint,
        to: *mut c_char,
        length: c_uint,
    ) {
        write_text(to, length, look_up(device, &INFOROM_VERSIONS, object)?)
    }

    fn nvmlDeviceGetInforomImageVersion(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        call_gpu(device, FIRMWARE)?;
        write_text(to, length, "G520.0200.00.05")
    }

    fn nvmlDeviceGetVbiosVersion(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        call_gpu(device, FIRMWARE)?;
        write_text(to, length, "96.00.74.00.01")
    }

    fn nvmlDeviceGetBAR1MemoryInfo(device: nvmlDevice_t, to: *mut nvmlBAR1Memory_t) {
        call_gpu(device, KERNEL)?;
        let total = 131_072 * MIB;
        write_out(to, nvmlBAR1Memory_t { bar1Total: total, bar1Free: total - MIB, bar1Used: MIB })
    }

    fn nvmlDeviceGetApplicationsClock(device: nvmlDevice_t, clock: c_uint, to: *mut c_uint) {
        write_out(to, look_up(device, &APPLICATION_MEGAHERTZ, clock)?)
    }

    fn nvmlDeviceGetMaxClockInfo(device: nvmlDevice_t, clock: c_uint, to: *mut c_uint) {
        write_out(to, look_up(device, &MAX_MEGAHERTZ, clock)?)
    }

    fn nvmlDeviceGetTemperatureThreshold(device: nvmlDevice_t, kind: c_uint, to: *mut c_uint) {
        write_out(to, look_up(device, &THRESHOLD_CELSIUS, kind)?)
    }

    fn nvmlDeviceGetMarginTemperature(device: nvmlDevice_t, to: *mut nvmlMarginTemperature_t) {
        require_driver(570)?;
        require_struct_version::<nvmlMarginTemperature_t>((*to).version, 1)?;
        let celsius = call_gpu(device, FIRMWARE)?.celsius.read()?;
        write_out(&raw mut (*to).marginTemperature, MAX_CELSIUS as i32 - celsius as i32)
    }

    fn nvmlDeviceGetGridLicensableFeatures_v4(
        device: nvmlDevice_t,
        to: *mut nvmlGridLicensableFeatures_t,
    ) {
        call_gpu(device, FIRMWARE)?;
        write_out(to, std::mem::zeroed())
    }

    fn nvmlDeviceGetP2PStatus(
        device: nvmlDevice_t,
        peer: nvmlDevice_t,
        _kind: c_uint,
        to: *mut c_uint,
    ) {
        let are_linked = has_nvlinks(device)? && has_nvlinks(peer)?;
        write_out(to, if are_linked { P2P_STATUS_OK } else { P2P_STATUS_NOT_SUPPORTED })
    }
}
