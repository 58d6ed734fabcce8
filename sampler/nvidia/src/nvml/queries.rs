//! The table of NVML calls: which signals each answers, and in what order they are tried.
//!
//! The calls that lock the whole driver are in `processes`.

use gpuwarden_sampler::Signal::{self, *};
use gpuwarden_sampler::{Query, SignalSet, TickOutput, Unknown};
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper_sys::bindings as sys;

use super::handle::read_integer;
use super::identity::Architecture;
use super::library::{call, struct_version};
use super::state::NvmlDevice;
use super::{fields, health, links, mig};
use crate::codes;

type ReadQuery = fn(&mut NvmlDevice, SignalSet, &mut TickOutput);

pub(super) struct NvmlQuery {
    query: Query,
    pub(super) read: ReadQuery,
}

const fn query(name: &'static str, signals: &[Signal], read: ReadQuery) -> NvmlQuery {
    query_of_set(name, SignalSet::of(signals), read)
}

const fn query_of_set(name: &'static str, signals: SignalSet, read: ReadQuery) -> NvmlQuery {
    NvmlQuery { query: Query::new(name, signals), read }
}

/// A query for one integer, through the raw bindings.
macro_rules! raw {
    ($function:ident($($selector:expr),*) => $signal:ident, $convert:expr) => {
        query(stringify!($function), &[$signal], |gpu, _, output| {
            let value = read_integer!(gpu.handle, $function($($selector),*));
            output.readings.set($signal, value.map(|value| $convert(value as f64)));
        })
    };
}

/// A query for one integer, through a method of the wrapper. Every supported driver must have the
/// function, since the wrapper allocates when one is missing.
macro_rules! wrapped {
    ($function:ident, $method:ident($($argument:expr),*) => $signal:ident, $convert:expr) => {
        query(stringify!($function), &[$signal], |gpu, _, output| {
            let value = gpu.handle.ask(&stringify!($function), |gpu| gpu.$method($($argument),*));
            output.readings.set($signal, value.map(|value| $convert(value as f64)));
        })
    };
}

/// The encoder's or the decoder's utilization, which comes with its sampling period.
macro_rules! codec {
    ($function:ident => $signal:ident) => {
        query(stringify!($function), &[$signal], |gpu, _, output| {
            let mut value = 0;
            let mut period = 0;
            // SAFETY: the handle is live, and the pointers are to locals of the declared types.
            let result = unsafe {
                call!(gpu.handle.library, $function(gpu.handle.raw(), &mut value, &mut period))
            };
            output.readings.set($signal, result.map(|()| percent(value.into())));
        })
    };
}

const CORRECTED: u32 = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_CORRECTED;
const UNCORRECTED: u32 = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED;
const VOLATILE: u32 = sys::nvmlEccCounterType_enum_NVML_VOLATILE_ECC;
const DIE: u32 = sys::nvmlTemperatureSensors_enum_NVML_TEMPERATURE_GPU;

/// Queries that take dozens of kernel calls are made once a minute, and after a fault.
const EVERY_MINUTE: u8 = 6;

/// The table's queries, each at its rate on that architecture.
pub(super) fn for_architecture(architecture: Architecture) -> Vec<Query> {
    let mut link_by_link = SignalSet::of(&[NvlinksUp]);
    if architecture == Architecture::Hopper {
        link_by_link = link_by_link | SignalSet::NVLINK_ERRORS;
    }
    let with_rate = |&NvmlQuery { query, .. }: &NvmlQuery| {
        if (query.signals & link_by_link).is_empty() {
            query
        } else {
            Query { every: EVERY_MINUTE, ..query }
        }
    };
    QUERIES.iter().map(with_rate).collect()
}

#[rustfmt::skip]
pub(super) static QUERIES: &[NvmlQuery] = &[
    query("nvmlDeviceGetMemoryInfo_v2", &[MemoryUsed, MemoryTotal], memory_v2),
    // This older form counts the driver's reserve as used.
    query("nvmlDeviceGetMemoryInfo", &[MemoryUsed, MemoryTotal], memory_v1),
    query("nvmlDeviceGetFieldValues: ECC", &[EccCorrected, EccUncorrected], fields::read),
    raw!(nvmlDeviceGetTotalEccErrors(CORRECTED, VOLATILE) => EccCorrected, plain),
    raw!(nvmlDeviceGetTotalEccErrors(UNCORRECTED, VOLATILE) => EccUncorrected, plain),

    query("nvmlDeviceGetUtilizationRates", &[Utilization, MemoryUtilization], utilization),
    query("nvmlDeviceGetFieldValues: power", &[Power], fields::read),
    // This is a one-second average on most GPUs since Ampere, so it is only a fallback.
    raw!(nvmlDeviceGetPowerUsage() => Power, milli),

    // This comes early, since the mode decides whose processes are listed.
    query("nvmlDeviceGetMigMode", &[MigMode, MigInstances], mig::read_layout),

    query("nvmlDeviceGetFieldValues: counters", &[
        Energy, PowerCapTime, SyncBoostTime, SwThermalTime, HwThermalTime, PowerBrakeTime,
        MemoryTemperature,
    ], fields::read),
    raw!(nvmlDeviceGetTotalEnergyConsumption() => Energy, milli),
    raw!(nvmlDeviceGetCurrentClocksEventReasons() => ThrottleReasons, throttle_reasons),
    raw!(nvmlDeviceGetCurrentClocksThrottleReasons() => ThrottleReasons, throttle_reasons),
    query_of_set("nvmlGpmSampleGet", SignalSet::PROFILING, profiling),
    query("nvmlDeviceGetFieldValues: NVLink traffic", &[NvlinkTx, NvlinkRx], fields::read),
    query("nvmlDeviceGetFieldValues: PCIe counters", &[PcieActive], links::pcie_activity),
    codec!(nvmlDeviceGetEncoderUtilization => Encoder),
    codec!(nvmlDeviceGetDecoderUtilization => Decoder),
    query("nvmlDeviceGetTemperatureV", &[Temperature], temperature),
    raw!(nvmlDeviceGetTemperature(DIE) => Temperature, plain),
    raw!(nvmlDeviceGetClockInfo(sys::nvmlClockType_enum_NVML_CLOCK_SM) => SmClock, mega),
    raw!(nvmlDeviceGetClockInfo(sys::nvmlClockType_enum_NVML_CLOCK_MEM) => MemoryClock, mega),

    wrapped!(nvmlDeviceGetEnforcedPowerLimit, enforced_power_limit() => PowerLimit, milli),
    query("nvmlDeviceGetRemappedRows", &[
        RemappedCorrected, RemappedUncorrected, RemapPending, RemapFailed,
    ], health::remapped_rows),
    query("nvmlDeviceGetSramEccErrorStatus", &[SramUncorrected, SramThresholdExceeded], health::sram),
    query("nvmlDeviceGetUnrepairableMemoryFlag", &[MemoryUnrepairable], health::unrepairable),
    query("nvmlDeviceGetFieldValues: health", &[
        RetiredCorrected, RetiredUncorrected, RetirementPending, EccEnabled, RecoveryAction, PcieReplays,
        LifetimeEccCorrected, LifetimeEccUncorrected, Nvlinks,
    ], fields::read),
    wrapped!(nvmlDeviceGetTotalEccErrors, total_ecc_errors(MemoryError::Corrected, EccCounter::Aggregate)
        => LifetimeEccCorrected, plain),
    wrapped!(nvmlDeviceGetTotalEccErrors, total_ecc_errors(MemoryError::Uncorrected, EccCounter::Aggregate)
        => LifetimeEccUncorrected, plain),
    // These follow the count of links.
    query_of_set("nvmlDeviceGetFieldValues: link errors", SignalSet::NVLINK_ERRORS, links::errors),
    query("nvmlDeviceGetFieldValues: link states", &[NvlinksUp], links::states),
    query("nvmlDeviceGetNvLinkState", &[NvlinksUp], links::states_one_by_one),
    wrapped!(nvmlDeviceGetCurrPcieLinkGeneration, current_pcie_link_gen() => PcieGeneration, plain),
    wrapped!(nvmlDeviceGetMaxPcieLinkGeneration, max_pcie_link_gen() => PcieMaxGeneration, plain),
    wrapped!(nvmlDeviceGetCurrPcieLinkWidth, current_pcie_link_width() => PcieWidth, plain),
    wrapped!(nvmlDeviceGetMaxPcieLinkWidth, max_pcie_link_width() => PcieMaxWidth, plain),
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

fn throttle_reasons(mask: f64) -> f64 {
    // A blank becomes the largest mask, which is out of range too.
    codes::throttle_reasons(mask as u32).value()
}

fn profiling(gpu: &mut NvmlDevice, wanted: SignalSet, output: &mut TickOutput) {
    gpu.profiler.read(wanted, &mut gpu.meters, output);
}

fn utilization(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let mut rates = sys::nvmlUtilization_t { gpu: 0, memory: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let result = unsafe {
        call!(gpu.handle.library, nvmlDeviceGetUtilizationRates(gpu.handle.raw(), &mut rates))
    };
    output.readings.set(Utilization, result.map(|()| percent(rates.gpu.into())));
    output.readings.set(MemoryUtilization, result.map(|()| percent(rates.memory.into())));
}

fn memory_v2(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let version = struct_version::<sys::nvmlMemory_v2_t>(2);
    let mut memory = sys::nvmlMemory_v2_t { version, total: 0, reserved: 0, free: 0, used: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let result = unsafe {
        call!(gpu.handle.library, nvmlDeviceGetMemoryInfo_v2(gpu.handle.raw(), &mut memory))
    };
    record_memory(result, memory.used, memory.total, output);
}

fn memory_v1(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let mut memory = sys::nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let result = unsafe {
        call!(gpu.handle.library, nvmlDeviceGetMemoryInfo(gpu.handle.raw(), &mut memory))
    };
    record_memory(result, memory.used, memory.total, output);
}

fn record_memory(result: Result<(), Unknown>, used: u64, total: u64, output: &mut TickOutput) {
    output.readings.set(MemoryUsed, result.map(|()| used as f64));
    output.readings.set(MemoryTotal, result.map(|()| total as f64));
}

fn temperature(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let version = struct_version::<sys::nvmlTemperature_t>(1);
    let mut sensor = sys::nvmlTemperature_t { version, sensorType: DIE, temperature: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    let result = unsafe {
        call!(gpu.handle.library, nvmlDeviceGetTemperatureV(gpu.handle.raw(), &mut sensor))
    };
    output.readings.set(Temperature, result.map(|()| sensor.temperature.into()));
}
