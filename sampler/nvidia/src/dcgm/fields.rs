//! The table of DCGM fields. Ids are numbers, since version 4.6 renames many of the macros.

use gpuwarden_sampler::Signal::{self, *};
use gpuwarden_sampler::{SignalSet, Unknown};

use crate::codes;

/// The ids of the fields that say what a GPU is.
pub(super) mod identity {
    pub(crate) const DRIVER_VERSION: u16 = 1;
    pub(crate) const NAME: u16 = 50;
    pub(crate) const NVML_INDEX: u16 = 52;
    pub(crate) const SERIAL: u16 = 53;
    pub(crate) const UUID: u16 = 54;
    pub(crate) const MINOR: u16 = 55;
    pub(crate) const PCI_BUS_ID: u16 = 57;
    pub(crate) const COMPUTE_CAPABILITY: u16 = 63;
    pub(crate) const MEMORY_AFFINITY: u16 = 86;
    pub(crate) const VIRTUALIZATION_MODE: u16 = 500;
}

#[derive(Clone, Copy)]
pub(super) struct DcgmField {
    pub(super) signal: Signal,
    pub(super) id: u16,
    /// Gives base units. For traffic, that is bytes a second.
    pub(super) convert: fn(f64) -> Result<f64, Unknown>,
}

macro_rules! fields {
    ($($signal:ident $id:literal $convert:ident,)*) => {
        &[$(DcgmField { signal: $signal, id: $id, convert: $convert },)*]
    };
}

/// Each signal, its field's id, and its conversion. Fields 1422 to 1424 are left out, because DCGM
/// asks for those throttle times by NVML ids that some drivers give to other fields.
pub(super) const PREFERRED: &[DcgmField] = fields! {
    Utilization 203 percent,
    MemoryUtilization 204 percent,
    Encoder 206 percent,
    Decoder 207 percent,
    Power 157 nonzero,
    PowerLimit 164 plain,
    Energy 156 milli,
    MemoryUsed 252 mebi,
    MemoryTotal 250 mebi,
    Temperature 150 plain,
    MemoryTemperature 140 nonzero,
    SmClock 100 mega,
    MemoryClock 101 mega,
    ThrottleReasons 112 throttle_reasons,
    PowerCapTime 240 nano,
    SyncBoostTime 242 nano,
    EccCorrected 310 plain,
    EccUncorrected 311 plain,
    LifetimeEccCorrected 312 plain,
    LifetimeEccUncorrected 313 plain,
    RemappedUncorrected 393 plain,
    RemappedCorrected 394 plain,
    RemapFailed 395 plain,
    RemapPending 396 plain,
    RetiredCorrected 390 plain,
    RetiredUncorrected 391 plain,
    RetirementPending 392 plain,
    SramThresholdExceeded 346 plain,
    RecoveryAction 1523 recovery_request,
    MemoryUnrepairable 1507 plain,
    EccEnabled 300 plain,
    PcieMaxGeneration 235 plain,
    PcieMaxWidth 236 plain,
    PcieGeneration 237 plain,
    PcieWidth 238 plain,
    PcieReplays 202 plain,
    NvlinkFlitErrors 409 plain,
    NvlinkDataErrors 419 plain,
    NvlinkReplays 429 plain,
    NvlinkRecoveries 439 plain,
    NvlinkEffectiveErrors 1219 plain,
    FabricReady 170 fabric_ready,
    FabricHealth 175 fabric_condition,
    MigMode 67 plain,
    GraphicsActive 1001 plain,
    SmActive 1002 plain,
    SmOccupancy 1003 plain,
    TensorActive 1004 plain,
    DramActive 1005 plain,
    Fp64Active 1006 plain,
    Fp32Active 1007 plain,
    Fp16Active 1008 plain,
    PcieTx 1009 plain,
    PcieRx 1010 plain,
    NvlinkTx 1011 plain,
    NvlinkRx 1012 plain,
};

/// Average power, and NVLink 5's count of recoveries.
pub(super) const FALLBACKS: &[DcgmField] =
    fields! { Power 155 plain, NvlinkRecoveries 1213 plain, };

/// The preferred fields and the fallbacks of those signals.
pub(super) fn of(signals: SignalSet) -> impl Iterator<Item = &'static DcgmField> {
    PREFERRED.iter().chain(FALLBACKS).filter(move |field| signals.contains(field.signal))
}

fn plain(value: f64) -> Result<f64, Unknown> {
    Ok(value)
}

fn percent(value: f64) -> Result<f64, Unknown> {
    Ok(value / 100.0)
}

fn milli(value: f64) -> Result<f64, Unknown> {
    Ok(value / 1e3)
}

fn nano(value: f64) -> Result<f64, Unknown> {
    Ok(value / 1e9)
}

fn mega(value: f64) -> Result<f64, Unknown> {
    Ok(value * 1e6)
}

fn mebi(value: f64) -> Result<f64, Unknown> {
    Ok(value * 1_048_576.0)
}

fn throttle_reasons(mask: f64) -> Result<f64, Unknown> {
    Ok(codes::throttle_reasons(codes::checked(mask)?).value())
}

fn recovery_request(value: f64) -> Result<f64, Unknown> {
    Ok(codes::recovery_request(codes::checked(value)?).value())
}

fn fabric_condition(summary: f64) -> Result<f64, Unknown> {
    let condition =
        codes::fabric_condition(codes::checked(summary)?).ok_or(Unknown::Unsupported)?;
    Ok(condition.value())
}

/// DCGM caches some unsupported values as a valid zero.
fn nonzero(value: f64) -> Result<f64, Unknown> {
    if value == 0.0 { Err(Unknown::Unsupported) } else { Ok(value) }
}

/// From the fabric manager's status: not started, starting, done or failed.
fn fabric_ready(status: f64) -> Result<f64, Unknown> {
    match status {
        1.0 | 2.0 | 4.0 => Ok(0.0),
        3.0 => Ok(1.0),
        _ => Err(Unknown::Unsupported),
    }
}
