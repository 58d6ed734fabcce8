//! The calls that tell of a GPU's memory repairs and its fabric.

use nvml_wrapper_sys::bindings as sys;

use super::{Device, struct_version};
use crate::Signal::*;
use crate::Unknown;
use crate::signal::SignalSet;
use crate::source::Harvest;

pub(super) fn remapped_rows(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let mut values = [0; 4];
    let [corrected, uncorrected, pending, failed] = &mut values;
    // SAFETY: the handle is live, and the pointers are to locals of the declared types.
    let done = unsafe {
        call!(
            gpu.nvml,
            nvmlDeviceGetRemappedRows(gpu.handle, corrected, uncorrected, pending, failed)
        )
    };
    for (signal, value) in
        [RemappedCorrected, RemappedUncorrected, RemapPending, RemapFailed].into_iter().zip(values)
    {
        into.readings.set(signal, done.map(|()| value.into()));
    }
}

pub(super) fn sram(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    // SAFETY: it holds only numbers.
    let mut sram: sys::nvmlEccSramErrorStatus_t = unsafe { std::mem::zeroed() };
    sram.version = struct_version::<sys::nvmlEccSramErrorStatus_t>(1);
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetSramEccErrorStatus(gpu.handle, &mut sram)) };
    let uncorrected = sram.aggregateUncParity as f64 + sram.aggregateUncSecDed as f64;
    into.readings.set(SramUncorrected, done.map(|()| uncorrected));
    into.readings.set(SramThresholdExceeded, done.map(|()| sram.bThresholdExceeded.into()));
}

/// It is newer than the bindings, and has had two forms: with a version before the flag, and without.
pub(super) struct UnrepairableCall {
    function: unsafe extern "C" fn(sys::nvmlDevice_t, *mut [u32; 2]) -> sys::nvmlReturn_t,
    has_version: bool,
}

impl UnrepairableCall {
    pub(super) fn find(library: &sys::NvmlLib) -> Option<Self> {
        let find = |name: &[u8], has_version| {
            // SAFETY: either form takes a handle and a struct of at most two words.
            Some(Self { function: *unsafe { library.__library.get(name) }.ok()?, has_version })
        };
        find(b"nvmlDeviceGetUnrepairableMemoryFlag_v1\0", false)
            .or_else(|| find(b"nvmlDeviceGetUnrepairableMemoryFlag\0", true))
    }
}

pub(super) fn unrepairable(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let flag = gpu.nvml.unrepairable.as_ref().ok_or(Unknown::Unsupported).and_then(|own| {
        let mut words = [struct_version::<[u32; 2]>(1), 0];
        // SAFETY: the library and the handle are live, and the pointer is to a local of that size.
        let call = || unsafe { (own.function)(gpu.handle, &mut words) };
        super::status(crate::watchdog::during(&"nvmlDeviceGetUnrepairableMemoryFlag", call))?;
        Ok(words[usize::from(own.has_version)].into())
    });
    into.readings.set(MemoryUnrepairable, flag);
}

/// The only form that R535 has. It tells nothing of the fabric's health.
pub(super) fn fabric_v1(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    // SAFETY: it holds only numbers.
    let mut info: sys::nvmlGpuFabricInfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetGpuFabricInfo(gpu.handle, &mut info)) };
    into.readings.set(FabricReady, done.and_then(|()| fabric_ready(info.state, info.status)));
}

/// Training can end with an error, so the state alone does not say that the fabric is up.
fn fabric_ready(state: u8, status: sys::nvmlReturn_t) -> Result<f64, Unknown> {
    match u32::from(state) {
        sys::NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => Err(Unknown::Unsupported),
        state => Ok((state == sys::NVML_GPU_FABRIC_STATE_COMPLETED && status == 0).into()),
    }
}

/// Version 2 of the struct is version 3 without its last member, which is the summary.
pub(super) fn fabric<const VERSION: u32>(gpu: &mut Device, wanted: SignalSet, into: &mut Harvest) {
    // SAFETY: it holds only numbers.
    let mut info: sys::nvmlGpuFabricInfo_v3_t = unsafe { std::mem::zeroed() };
    info.version = match VERSION {
        2 => struct_version::<sys::nvmlGpuFabricInfo_v2_t>(2),
        _ => struct_version::<sys::nvmlGpuFabricInfo_v3_t>(3),
    };
    // SAFETY: the handle is live, and the pointer is to a local at least as long as its version says.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetGpuFabricInfoV(gpu.handle, &mut info)) };
    let ready = done.and_then(|()| fabric_ready(info.state, info.status));
    if wanted.contains(FabricReady) {
        into.readings.set(FabricReady, ready);
    }
    if wanted.contains(FabricHealth) {
        into.readings.set(FabricHealth, ready.and(summary(info.healthSummary, info.healthMask)));
    }
}

/// Before the driver had a summary, it had two bits for each fault: 1 for yes and 2 for no.
fn summary(own: u8, mask: u32) -> Result<f64, Unknown> {
    let (degraded_bandwidth, unhealthy_route) = (mask & 3, mask >> 4 & 3);
    match (own, unhealthy_route, degraded_bandwidth) {
        (1.., ..) => Ok(own.into()),
        (_, 1, _) => Ok(2.0),
        (_, _, 1) => Ok(3.0),
        (_, 2, _) | (_, _, 2) => Ok(1.0),
        _ => Err(Unknown::Unsupported),
    }
}
