//! The calls that describe the MIG layout. Indexes can have gaps, and handles can go stale.

use std::ffi::c_uint;

use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlDeviceAttributes_t};

use super::call::{KERNEL, call_device, call_gpu, export};
use super::handle::DeviceId;
use super::output::write_out;
use crate::code::{self, NvmlCode};
use crate::instance::FakeMigDevice;

fn call_mig_device(device: nvmlDevice_t) -> Result<&'static FakeMigDevice, NvmlCode> {
    call_device(device, KERNEL)?.mig_device.ok_or(code::NOT_SUPPORTED)
}

export! {
    fn nvmlDeviceGetMigMode(device: nvmlDevice_t, current: *mut c_uint, pending: *mut c_uint) {
        let mode = call_gpu(device, KERNEL)?.mig_mode.read()? as c_uint;
        write_out(current, mode)?;
        write_out(pending, mode)
    }

    fn nvmlDeviceIsMigDeviceHandle(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_device(device, KERNEL)?.mig_device.is_some().into())
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_gpu(device, KERNEL)?.instances.len() as c_uint)
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(
        device: nvmlDevice_t,
        index: c_uint,
        to: *mut nvmlDevice_t,
    ) {
        let index = index as usize;
        call_gpu(device, KERNEL)?.mig_device(index).ok_or(code::NOT_FOUND)?;
        let id = DeviceId { mig_index: Some(index), ..DeviceId::from_handle(device) };
        write_out(to, id.to_handle())
    }

    fn nvmlDeviceGetGpuInstanceId(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_mig_device(device)?.id.get() as c_uint)
    }

    fn nvmlDeviceGetAttributes_v2(device: nvmlDevice_t, to: *mut nvmlDeviceAttributes_t) {
        let mut attributes: nvmlDeviceAttributes_t = std::mem::zeroed();
        attributes.gpuInstanceSliceCount = call_mig_device(device)?.slices.get() as c_uint;
        write_out(to, attributes)
    }
}
