//! The calls that each return one sensor or counter.

use std::ffi::{c_uint, c_ulonglong};

use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlMemory_t, nvmlMemory_v2_t, nvmlTemperature_t, nvmlUtilization_t,
};

use super::call::{
    ECC_TOTAL, FIRMWARE, KERNEL, PAGE, call_device, call_gpu, call_gpu_without_mig, export,
    require_driver, require_root, require_struct_version,
};
use super::output::write_out;
use crate::code::{self, NvmlCode};
use crate::cost::CallClass;

const CODEC_PERIOD_MICROSECONDS: c_uint = 200_000;
const VIDEO_MEGAHERTZ: c_uint = 765;
const PCIE_KILOBYTES_PER_SECOND: c_uint = 640;

// These are values of NVML's enums.
const SENSOR_GPU: c_uint = 0;
const CLOCK_GRAPHICS: c_uint = 0;
const CLOCK_SM: c_uint = 1;
const CLOCK_MEMORY: c_uint = 2;
const CLOCK_VIDEO: c_uint = 3;
const ERROR_CORRECTED: c_uint = 0;
const ERROR_UNCORRECTED: c_uint = 1;
const COUNTER_VOLATILE: c_uint = 0;
const COUNTER_AGGREGATE: c_uint = 1;

fn memory_info(device: nvmlDevice_t) -> Result<nvmlMemory_v2_t, NvmlCode> {
    let called = call_device(device, KERNEL)?;
    let gpu = called.gpu;

    let total;
    let reserved;
    if let Some(mig_device) = called.mig_device {
        total = mig_device.memory_total_bytes.read()?;
        reserved = 0;
    } else {
        // Only root may look across MIG devices.
        if gpu.is_mig_enabled() {
            require_root()?;
        }
        total = gpu.memory_total_bytes.read()?;
        reserved = gpu.memory_reserved_bytes.read()?;
    }

    let used = gpu.memory_in_use(called.id.mig_index)?;
    let free = total.saturating_sub(reserved).saturating_sub(used);
    Ok(nvmlMemory_v2_t { version: 0, total, reserved, free, used })
}

fn celsius(device: nvmlDevice_t, sensor: c_uint) -> Result<u64, NvmlCode> {
    if sensor != SENSOR_GPU {
        return Err(code::INVALID_ARGUMENT);
    }
    call_gpu(device, PAGE)?.celsius.read()
}

export! {
    fn nvmlDeviceGetUtilizationRates(device: nvmlDevice_t, to: *mut nvmlUtilization_t) {
        let gpu = call_gpu_without_mig(device, PAGE)?;
        let memory = gpu.memory_utilization_percent.read()? as c_uint;
        write_out(to, nvmlUtilization_t { gpu: gpu.utilization_percent.read()? as c_uint, memory })
    }

    fn nvmlDeviceGetEncoderUtilization(device: nvmlDevice_t, to: *mut c_uint, period: *mut c_uint) {
        write_out(to, call_gpu_without_mig(device, FIRMWARE)?.encoder_percent.read()? as c_uint)?;
        write_out(period, CODEC_PERIOD_MICROSECONDS)
    }

    fn nvmlDeviceGetDecoderUtilization(device: nvmlDevice_t, to: *mut c_uint, period: *mut c_uint) {
        write_out(to, call_gpu_without_mig(device, FIRMWARE)?.decoder_percent.read()? as c_uint)?;
        write_out(period, CODEC_PERIOD_MICROSECONDS)
    }

    fn nvmlDeviceGetPowerUsage(device: nvmlDevice_t, to: *mut c_uint) {
        let gpu = call_gpu(device, PAGE)?;
        let milliwatts = gpu.average_milliwatts.read().or_else(|_| gpu.instant_milliwatts.read())?;
        write_out(to, milliwatts as c_uint)
    }

    fn nvmlDeviceGetEnforcedPowerLimit(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_gpu(device, FIRMWARE)?.limit_milliwatts.read()? as c_uint)
    }

    fn nvmlDeviceGetPowerManagementLimit(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_gpu(device, FIRMWARE)?.limit_milliwatts.read()? as c_uint)
    }

    fn nvmlDeviceGetTotalEnergyConsumption(device: nvmlDevice_t, to: *mut c_ulonglong) {
        write_out(to, call_gpu(device, FIRMWARE)?.energy_millijoules.read()?)
    }

    fn nvmlDeviceGetMemoryInfo(device: nvmlDevice_t, to: *mut nvmlMemory_t) {
        let nvmlMemory_v2_t { total, reserved, free, used, .. } = memory_info(device)?;
        // Version 1 counts the reserved memory as used.
        write_out(to, nvmlMemory_t { total, free, used: used + reserved })
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: nvmlDevice_t, to: *mut nvmlMemory_v2_t) {
        require_driver(510)?;
        require_struct_version::<nvmlMemory_v2_t>((*to).version, 2)?;
        write_out(to, nvmlMemory_v2_t { version: (*to).version, ..memory_info(device)? })
    }

    fn nvmlDeviceGetTemperature(device: nvmlDevice_t, sensor: c_uint, to: *mut c_uint) {
        write_out(to, celsius(device, sensor)? as c_uint)
    }

    fn nvmlDeviceGetTemperatureV(device: nvmlDevice_t, to: *mut nvmlTemperature_t) {
        require_driver(565)?;
        require_struct_version::<nvmlTemperature_t>((*to).version, 1)?;
        write_out(&raw mut (*to).temperature, celsius(device, (*to).sensorType)? as i32)
    }

    fn nvmlDeviceGetClockInfo(device: nvmlDevice_t, clock: c_uint, to: *mut c_uint) {
        let gpu = call_gpu(device, PAGE)?;
        match clock {
            CLOCK_GRAPHICS | CLOCK_SM => write_out(to, gpu.sm_megahertz.read()? as c_uint),
            CLOCK_MEMORY => write_out(to, gpu.memory_megahertz.read()? as c_uint),
            CLOCK_VIDEO => write_out(to, VIDEO_MEGAHERTZ),
            _ => Err(code::INVALID_ARGUMENT),
        }
    }

    fn nvmlDeviceGetTotalEccErrors(
        device: nvmlDevice_t,
        kind: c_uint,
        counter: c_uint,
        to: *mut c_ulonglong,
    ) {
        let gpu = call_gpu(device, ECC_TOTAL)?;
        let reading = match (kind, counter) {
            (ERROR_CORRECTED, COUNTER_VOLATILE) => &gpu.ecc_corrected,
            (ERROR_UNCORRECTED, COUNTER_VOLATILE) => &gpu.ecc_uncorrected,
            (ERROR_CORRECTED, COUNTER_AGGREGATE) => &gpu.lifetime_ecc_corrected,
            (ERROR_UNCORRECTED, COUNTER_AGGREGATE) => &gpu.lifetime_ecc_uncorrected,
            _ => return Err(code::INVALID_ARGUMENT),
        };
        write_out(to, reading.read()?)
    }

    fn nvmlDeviceGetCurrentClocksEventReasons(device: nvmlDevice_t, to: *mut c_ulonglong) {
        require_driver(535)?;
        write_out(to, call_gpu(device, FIRMWARE)?.throttle_mask.read()?)
    }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(device: nvmlDevice_t, to: *mut c_ulonglong) {
        write_out(to, call_gpu(device, FIRMWARE)?.throttle_mask.read()?)
    }

    fn nvmlDeviceGetFanSpeed(device: nvmlDevice_t, _to: *mut c_uint) {
        call_gpu(device, CallClass::Library)?;
        Err(code::NOT_SUPPORTED)
    }

    // The real call waits for 20 ms. The fake does not, which favours the peer that makes this call
    // in the benchmark.
    fn nvmlDeviceGetPcieThroughput(device: nvmlDevice_t, _direction: c_uint, to: *mut c_uint) {
        call_gpu(device, FIRMWARE)?;
        write_out(to, PCIE_KILOBYTES_PER_SECOND)
    }
}
