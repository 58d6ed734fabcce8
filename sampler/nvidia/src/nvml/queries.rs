//! The table of NVML calls: which signals each answers, and in what order they are tried.
//!
//! The calls that lock the whole driver are in `processes`.

use nvml_wrapper_sys::bindings as sys;

use super::identity::Architecture;
use super::{Device, fields, gpm, health, links, mig, struct_version};
use crate::Signal::{self, *};
use crate::Unknown;
use crate::signal::SignalSet;
use crate::source::{Harvest, Query};

type Read = fn(&mut Device, SignalSet, &mut Harvest);

const fn query(name: &'static str, signals: &[Signal], read: Read) -> (Query, Read) {
    (Query::new(name, SignalSet::of(signals)), read)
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

const CORRECTED: u32 = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_CORRECTED;
const UNCORRECTED: u32 = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED;
const VOLATILE: u32 = sys::nvmlEccCounterType_enum_NVML_VOLATILE_ECC;
const AGGREGATE: u32 = sys::nvmlEccCounterType_enum_NVML_AGGREGATE_ECC;
const DIE: u32 = sys::nvmlTemperatureSensors_enum_NVML_TEMPERATURE_GPU;

/// Queries that take dozens of kernel calls are made once a minute, and after a fault.
const EVERY_MINUTE: u8 = 6;

/// The table's queries, each at its rate on that architecture.
pub(super) fn of(architecture: Architecture) -> Vec<Query> {
    let mut link_by_link = SignalSet::of(&[NvlinksUp]);
    if architecture == Architecture::Hopper {
        link_by_link = link_by_link | SignalSet::NVLINK_ERRORS;
    }
    let with_rate = |&(query, _): &(Query, Read)| {
        if (query.signals & link_by_link).is_empty() {
            query
        } else {
            Query { every: EVERY_MINUTE, ..query }
        }
    };
    QUERIES.iter().map(with_rate).collect()
}

#[rustfmt::skip]
pub(super) static QUERIES: &[(Query, Read)] = &[
    query("nvmlDeviceGetMemoryInfo_v2", &[MemoryUsed, MemoryTotal], memory_v2),
    // Counts the driver's own reserve as used.
    query("nvmlDeviceGetMemoryInfo", &[MemoryUsed, MemoryTotal], memory_v1),
    query("nvmlDeviceGetFieldValues: ECC", &[EccCorrected, EccUncorrected], fields::read),
    scalar!(nvmlDeviceGetTotalEccErrors(CORRECTED, VOLATILE) => EccCorrected, plain),
    scalar!(nvmlDeviceGetTotalEccErrors(UNCORRECTED, VOLATILE) => EccUncorrected, plain),

    query("nvmlDeviceGetUtilizationRates", &[Utilization, MemoryUtilization], utilization),
    query("nvmlDeviceGetFieldValues: power", &[Power], fields::read),
    // A one-second average on most GPUs since Ampere, so only a fallback.
    scalar!(nvmlDeviceGetPowerUsage() => Power, milli),

    // Early, since the mode decides whose processes are listed.
    query("nvmlDeviceGetMigMode", &[MigMode, MigInstances], mig::read_layout),

    query("nvmlDeviceGetFieldValues: counters", &[
        Energy, PowerCapTime, SyncBoostTime, SwThermalTime, HwThermalTime, PowerBrakeTime,
        MemoryTemperature,
    ], fields::read),
    scalar!(nvmlDeviceGetTotalEnergyConsumption() => Energy, milli),
    scalar!(nvmlDeviceGetCurrentClocksEventReasons() => ThrottleReasons, plain),
    scalar!(nvmlDeviceGetCurrentClocksThrottleReasons() => ThrottleReasons, plain),
    (Query::new("nvmlGpmSampleGet", SignalSet::PROFILING), gpm::read),
    query("nvmlDeviceGetFieldValues: NVLink traffic", &[NvlinkTx, NvlinkRx], fields::read),
    query("nvmlDeviceGetFieldValues: PCIe counters", &[PcieActive], links::pcie_activity),
    codec!(nvmlDeviceGetEncoderUtilization => Encoder),
    codec!(nvmlDeviceGetDecoderUtilization => Decoder),
    query("nvmlDeviceGetTemperatureV", &[Temperature], temperature),
    scalar!(nvmlDeviceGetTemperature(DIE) => Temperature, plain),
    scalar!(nvmlDeviceGetClockInfo(sys::nvmlClockType_enum_NVML_CLOCK_SM) => SmClock, mega),
    scalar!(nvmlDeviceGetClockInfo(sys::nvmlClockType_enum_NVML_CLOCK_MEM) => MemoryClock, mega),

    scalar!(nvmlDeviceGetEnforcedPowerLimit() => PowerLimit, milli),
    query("nvmlDeviceGetRemappedRows", &[
        RemappedCorrected, RemappedUncorrected, RemapPending, RemapFailed,
    ], health::remapped_rows),
    query("nvmlDeviceGetSramEccErrorStatus", &[SramUncorrected, SramThresholdExceeded], health::sram),
    query("nvmlDeviceGetUnrepairableMemoryFlag", &[MemoryUnrepairable], health::unrepairable),
    query("nvmlDeviceGetFieldValues: health", &[
        RetiredCorrected, RetiredUncorrected, RetirementPending, EccEnabled, RecoveryAction, PcieReplays,
        LifetimeEccCorrected, LifetimeEccUncorrected, Nvlinks,
    ], fields::read),
    scalar!(nvmlDeviceGetTotalEccErrors(CORRECTED, AGGREGATE) => LifetimeEccCorrected, plain),
    scalar!(nvmlDeviceGetTotalEccErrors(UNCORRECTED, AGGREGATE) => LifetimeEccUncorrected, plain),
    // These follow the count of links.
    (Query::new("nvmlDeviceGetFieldValues: link errors", SignalSet::NVLINK_ERRORS), links::errors),
    query("nvmlDeviceGetFieldValues: link states", &[NvlinksUp], links::states),
    query("nvmlDeviceGetNvLinkState", &[NvlinksUp], links::states_one_by_one),
    scalar!(nvmlDeviceGetCurrPcieLinkGeneration() => PcieGeneration, plain),
    scalar!(nvmlDeviceGetMaxPcieLinkGeneration() => PcieMaxGeneration, plain),
    scalar!(nvmlDeviceGetCurrPcieLinkWidth() => PcieWidth, plain),
    scalar!(nvmlDeviceGetMaxPcieLinkWidth() => PcieMaxWidth, plain),
    query("nvmlDeviceGetGpuFabricInfoV: 3", &[FabricReady, FabricHealth], health::fabric::<3>),
    query("nvmlDeviceGetGpuFabricInfoV: 2", &[FabricReady, FabricHealth], health::fabric::<2>),
    query("nvmlDeviceGetGpuFabricInfo", &[FabricReady], health::fabric_v1),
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
