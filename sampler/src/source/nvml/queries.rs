//! The table of NVML calls: which signals each answers, and in what order they are tried.

use nvml_wrapper_sys::bindings as sys;

use super::{Device, fields, gpm, health, mig, processes, struct_version};
use crate::Signal::{self, *};
use crate::Unknown;
use crate::signal::SignalSet;
use crate::source::{Harvest, Query};

type Read = fn(&mut Device, SignalSet, &mut Harvest);

const fn query(name: &'static str, signals: &[Signal], read: Read) -> (Query, Read) {
    (Query { name, signals: SignalSet::of(signals) }, read)
}

/// A call that takes the GPU, perhaps some selectors, and a pointer to one integer.
macro_rules! scalar {
    ($function:ident($($selector:expr),*) => $signal:ident, $convert:expr) => {
        query(stringify!($function), &[$signal], |gpu, _, into| {
            let mut value = 0;
            // SAFETY: the handle is live, and the pointer is to a local of the declared type.
            let done = unsafe { call!(gpu.nvml, $function(gpu.handle, $($selector,)* &mut value)) };
            into.readings.set($signal, done.map(|()| $convert(value as f64)));
        })
    };
}

/// The encoder's or the decoder's utilization, which comes with its sampling period.
macro_rules! codec {
    ($function:ident => $signal:ident) => {
        query(stringify!($function), &[$signal], |gpu, _, into| {
            let (mut value, mut period) = (0, 0);
            // SAFETY: the handle is live, and the pointers are to locals of the declared types.
            let done = unsafe { call!(gpu.nvml, $function(gpu.handle, &mut value, &mut period)) };
            into.readings.set($signal, done.map(|()| percent(value.into())));
        })
    };
}

macro_rules! process_list {
    ($function:ident => $signal:ident) => {
        query(stringify!($function), &[$signal], |gpu, _, into| {
            // SAFETY: `processes::read` passes a live handle, and a buffer with its length.
            let list = |nvml: &super::Nvml, handle, count, to| unsafe {
                call!(nvml, $function(handle, count, to))
            };
            into.readings.set($signal, processes::read(gpu, list, &mut into.processes));
        })
    };
}

const CORRECTED: u32 = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_CORRECTED;
const UNCORRECTED: u32 = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED;
const VOLATILE: u32 = sys::nvmlEccCounterType_enum_NVML_VOLATILE_ECC;
const AGGREGATE: u32 = sys::nvmlEccCounterType_enum_NVML_AGGREGATE_ECC;
const DIE: u32 = sys::nvmlTemperatureSensors_enum_NVML_TEMPERATURE_GPU;

#[rustfmt::skip]
pub(super) static QUERIES: &[(Query, Read)] = &[
    // First, since the mode decides whose processes are listed.
    query("nvmlDeviceGetMigMode", &[MigMode, MigInstances], mig::read_layout),

    query("nvmlDeviceGetUtilizationRates", &[Utilization, MemoryUtilization], utilization),
    query("nvmlDeviceGetFieldValues: power", &[Power], fields::read),
    // A one-second average on most GPUs since Ampere, so only a fallback.
    scalar!(nvmlDeviceGetPowerUsage() => Power, milli),

    query("nvmlDeviceGetFieldValues: counters", &[
        EccCorrected, EccUncorrected, Energy,
        PowerCapTime, SyncBoostTime, SwThermalTime, HwThermalTime, PowerBrakeTime,
    ], fields::read),
    scalar!(nvmlDeviceGetTotalEccErrors(CORRECTED, VOLATILE) => EccCorrected, plain),
    scalar!(nvmlDeviceGetTotalEccErrors(UNCORRECTED, VOLATILE) => EccUncorrected, plain),
    scalar!(nvmlDeviceGetTotalEnergyConsumption() => Energy, milli),
    query("nvmlDeviceGetMemoryInfo_v2", &[MemoryUsed, MemoryTotal], memory_v2),
    // Counts the driver's own reserve as used.
    query("nvmlDeviceGetMemoryInfo", &[MemoryUsed, MemoryTotal], memory_v1),
    scalar!(nvmlDeviceGetCurrentClocksEventReasons() => ThrottleReasons, plain),
    scalar!(nvmlDeviceGetCurrentClocksThrottleReasons() => ThrottleReasons, plain),

    (Query { name: "nvmlGpmSampleGet", signals: SignalSet::PROFILING }, gpm::read),
    // The PCIe counters may have only 32 bits, so they too are a fallback.
    query("nvmlDeviceGetFieldValues: board", &[
        LifetimeEccCorrected, LifetimeEccUncorrected, MemoryTemperature,
        PcieTx, PcieRx, NvlinkTx, NvlinkRx,
    ], fields::read),
    scalar!(nvmlDeviceGetTotalEccErrors(CORRECTED, AGGREGATE) => LifetimeEccCorrected, plain),
    scalar!(nvmlDeviceGetTotalEccErrors(UNCORRECTED, AGGREGATE) => LifetimeEccUncorrected, plain),
    codec!(nvmlDeviceGetEncoderUtilization => Encoder),
    codec!(nvmlDeviceGetDecoderUtilization => Decoder),
    query("nvmlDeviceGetTemperatureV", &[Temperature], temperature),
    scalar!(nvmlDeviceGetTemperature(DIE) => Temperature, plain),
    scalar!(nvmlDeviceGetClockInfo(sys::nvmlClockType_enum_NVML_CLOCK_SM) => SmClock, mega),
    scalar!(nvmlDeviceGetClockInfo(sys::nvmlClockType_enum_NVML_CLOCK_MEM) => MemoryClock, mega),
    process_list!(nvmlDeviceGetComputeRunningProcesses_v3 => ComputeProcesses),
    process_list!(nvmlDeviceGetComputeRunningProcesses_v2 => ComputeProcesses),
    process_list!(nvmlDeviceGetGraphicsRunningProcesses_v3 => GraphicsProcesses),
    process_list!(nvmlDeviceGetGraphicsRunningProcesses_v2 => GraphicsProcesses),
    process_list!(nvmlDeviceGetMPSComputeRunningProcesses_v3 => MpsProcesses),
    process_list!(nvmlDeviceGetMPSComputeRunningProcesses_v2 => MpsProcesses),
    query("nvmlDeviceGetProcessUtilization", &[ActiveProcesses], processes::read_utilization),

    scalar!(nvmlDeviceGetEnforcedPowerLimit() => PowerLimit, milli),
    query("nvmlDeviceGetRemappedRows", &[
        RemappedCorrected, RemappedUncorrected, RemapPending, RemapFailed,
    ], health::remapped_rows),
    query("nvmlDeviceGetSramEccErrorStatus", &[SramUncorrected, SramThresholdExceeded], health::sram),
    query("nvmlDeviceGetUnrepairableMemoryFlag", &[MemoryUnrepairable], health::unrepairable),
    query("nvmlDeviceGetFieldValues: health", &[
        RetiredCorrected, RetiredUncorrected, RetirementPending, EccEnabled, RecoveryAction, PcieReplays,
        Nvlinks, NvlinkFlitErrors, NvlinkDataErrors, NvlinkReplays, NvlinkRecoveries,
    ], fields::read),
    query("nvmlDeviceGetFieldValues: NVLink 5", &[NvlinkRecoveries, NvlinkEffectiveErrors], fields::read_nvlink5),
    query("nvmlDeviceGetFieldValues: link states", &[NvlinksUp], health::link_states),
    query("nvmlDeviceGetNvLinkState", &[NvlinksUp], health::link_states_one_by_one),
    scalar!(nvmlDeviceGetCurrPcieLinkGeneration() => PcieGeneration, plain),
    scalar!(nvmlDeviceGetMaxPcieLinkGeneration() => PcieMaxGeneration, plain),
    scalar!(nvmlDeviceGetCurrPcieLinkWidth() => PcieWidth, plain),
    scalar!(nvmlDeviceGetMaxPcieLinkWidth() => PcieMaxWidth, plain),
    query("nvmlDeviceGetGpuFabricInfoV: 3", &[FabricReady, FabricHealth], health::fabric::<3>),
    query("nvmlDeviceGetGpuFabricInfoV: 2", &[FabricReady, FabricHealth], health::fabric::<2>),
];

fn plain(value: f64) -> f64 {
    value
}

fn percent(value: f64) -> f64 {
    value / 100.0
}

fn milli(value: f64) -> f64 {
    value / 1e3
}

fn mega(value: f64) -> f64 {
    value * 1e6
}

fn utilization(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let mut rates = sys::nvmlUtilization_t { gpu: 0, memory: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetUtilizationRates(gpu.handle, &mut rates)) };
    into.readings.set(Utilization, done.map(|()| percent(rates.gpu.into())));
    into.readings.set(MemoryUtilization, done.map(|()| percent(rates.memory.into())));
}

fn memory_v2(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let version = struct_version::<sys::nvmlMemory_v2_t>(2);
    let mut memory = sys::nvmlMemory_v2_t { version, total: 0, reserved: 0, free: 0, used: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetMemoryInfo_v2(gpu.handle, &mut memory)) };
    record_memory(done, memory.used, memory.total, into);
}

fn memory_v1(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let mut memory = sys::nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetMemoryInfo(gpu.handle, &mut memory)) };
    record_memory(done, memory.used, memory.total, into);
}

fn record_memory(done: Result<(), Unknown>, used: u64, total: u64, into: &mut Harvest) {
    into.readings.set(MemoryUsed, done.map(|()| used as f64));
    into.readings.set(MemoryTotal, done.map(|()| total as f64));
}

fn temperature(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let version = struct_version::<sys::nvmlTemperature_t>(1);
    let mut sensor = sys::nvmlTemperature_t { version, sensorType: DIE, temperature: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetTemperatureV(gpu.handle, &mut sensor)) };
    into.readings.set(Temperature, done.map(|()| sensor.temperature.into()));
}
