//! The calls that tell of a GPU's memory repairs and its fabric.

use gpuwarden_sampler::Signal::*;
use gpuwarden_sampler::{FabricCondition, SignalSet, TickOutput, Unknown, watch_call};
use nvml_wrapper_sys::bindings as sys;

use super::handle::GpuHandle;
use super::library::{call, status, struct_version};
use super::state::NvmlDevice;
use crate::codes;

pub(super) fn remapped_rows(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let mut corrected = 0;
    let mut uncorrected = 0;
    let mut pending = 0;
    let mut failed = 0;
    let raw = gpu.handle.raw();
    // SAFETY: the handle is live, and the pointers are to locals of the declared types.
    let result = unsafe {
        call!(
            gpu.handle.library,
            nvmlDeviceGetRemappedRows(
                raw,
                &mut corrected,
                &mut uncorrected,
                &mut pending,
                &mut failed
            )
        )
    };
    output.readings.set(RemappedCorrected, result.map(|()| corrected.into()));
    output.readings.set(RemappedUncorrected, result.map(|()| uncorrected.into()));
    output.readings.set(RemapPending, result.map(|()| pending.into()));
    output.readings.set(RemapFailed, result.map(|()| failed.into()));
}

pub(super) fn sram(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    // SAFETY: it holds only numbers.
    let mut sram: sys::nvmlEccSramErrorStatus_t = unsafe { std::mem::zeroed() };
    sram.version = struct_version::<sys::nvmlEccSramErrorStatus_t>(1);
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let result = unsafe {
        call!(gpu.handle.library, nvmlDeviceGetSramEccErrorStatus(gpu.handle.raw(), &mut sram))
    };
    let uncorrected = sram.aggregateUncParity as f64 + sram.aggregateUncSecDed as f64;
    output.readings.set(SramUncorrected, result.map(|()| uncorrected));
    output.readings.set(SramThresholdExceeded, result.map(|()| sram.bThresholdExceeded.into()));
}

pub(super) fn unrepairable(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    output.readings.set(MemoryUnrepairable, unrepairable_flag(&gpu.handle));
}

fn unrepairable_flag(handle: &GpuHandle) -> Result<f64, Unknown> {
    let entry = handle.library.unrepairable_call.as_ref().ok_or(Unknown::Unsupported)?;
    let mut words = [struct_version::<[u32; 2]>(1), 0];
    // SAFETY: the library and the handle are live, and the pointer is to a local of that size.
    let call = || unsafe { (entry.function)(handle.raw(), &mut words) };
    status(watch_call(&"nvmlDeviceGetUnrepairableMemoryFlag", call))?;
    let flag = if entry.has_version { words[1] } else { words[0] };
    Ok(flag.into())
}

/// The only form that R535 has. It tells nothing of the fabric's health.
pub(super) fn fabric_v1(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    // SAFETY: it holds only numbers.
    let mut info: sys::nvmlGpuFabricInfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let result = unsafe {
        call!(gpu.handle.library, nvmlDeviceGetGpuFabricInfo(gpu.handle.raw(), &mut info))
    };
    output.readings.set(FabricReady, result.and_then(|()| fabric_ready(info.state, info.status)));
}

/// Training can end with an error, so the state alone does not say that the fabric is up.
fn fabric_ready(state: u8, status: sys::nvmlReturn_t) -> Result<f64, Unknown> {
    match u32::from(state) {
        sys::NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => Err(Unknown::Unsupported),
        state => Ok((state == sys::NVML_GPU_FABRIC_STATE_COMPLETED && status == 0).into()),
    }
}

/// Version 2 of the struct is version 3 without its last member, which is the summary.
pub(super) fn fabric<const VERSION: u32>(
    gpu: &mut NvmlDevice,
    wanted: SignalSet,
    output: &mut TickOutput,
) {
    // SAFETY: it holds only numbers.
    let mut info: sys::nvmlGpuFabricInfo_v3_t = unsafe { std::mem::zeroed() };
    info.version = match VERSION {
        2 => struct_version::<sys::nvmlGpuFabricInfo_v2_t>(2),
        _ => struct_version::<sys::nvmlGpuFabricInfo_v3_t>(3),
    };
    // SAFETY: the handle is live, and the pointer is to a local at least as long as its version says.
    let result = unsafe {
        call!(gpu.handle.library, nvmlDeviceGetGpuFabricInfoV(gpu.handle.raw(), &mut info))
    };
    let ready = result.and_then(|()| fabric_ready(info.state, info.status));
    if wanted.contains(FabricReady) {
        output.readings.set(FabricReady, ready);
    }
    if wanted.contains(FabricHealth) {
        let condition = ready.and(fabric_condition(info.healthSummary, info.healthMask));
        output.readings.set(FabricHealth, condition.map(FabricCondition::value));
    }
}

fn fabric_condition(summary: u8, mask: u32) -> Result<FabricCondition, Unknown> {
    const YES: u32 = 1;
    const NO: u32 = 2;
    if let Some(condition) = codes::fabric_condition(summary.into()) {
        return Ok(condition);
    }

    // Before the driver had a summary, it had two bits for each fault.
    let degraded_bandwidth = mask & 0b11;
    let unhealthy_route = (mask >> 4) & 0b11;
    if unhealthy_route == YES {
        Ok(FabricCondition::Unhealthy)
    } else if degraded_bandwidth == YES {
        Ok(FabricCondition::Limited)
    } else if unhealthy_route == NO || degraded_bandwidth == NO {
        Ok(FabricCondition::Healthy)
    } else {
        Err(Unknown::Unsupported)
    }
}
