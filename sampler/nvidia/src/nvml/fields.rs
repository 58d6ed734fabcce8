//! Field values: many signals in one NVML call, each with its own type and return code.

use arrayvec::ArrayVec;
use gpuwarden_sampler::{Signal, SignalSet, TickOutput, Unknown};
use nvml_wrapper_sys::bindings::{self as sys, field_id::*};

use super::library::{call, status};
use super::state::NvmlDevice;
use super::version::Version;
use crate::codes;

const MAX_FIELDS: usize = 16;

/// The scope that stands for the sum over all NVLinks.
pub(super) const ALL_LINKS: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub(super) struct NvmlField {
    id: u32,
    scope: u32,
    /// The value is divided by this to give base units.
    divisor: f64,
}

impl NvmlField {
    pub(super) fn count(id: u32, scope: u32) -> Self {
        Self { id, scope, divisor: 1.0 }
    }
}

fn field_of(signal: Signal, version: Option<Version>) -> Option<NvmlField> {
    let scaled = |id, divisor| Some(NvmlField { id, scope: 0, divisor });
    let link_kibibytes = |id| Some(NvmlField { id, scope: ALL_LINKS, divisor: 1.0 / 1024.0 });
    let plain = |id| scaled(id, 1.0);
    let slowdown = |offset| scaled(version?.first_slowdown_field()? + offset, 1e9);
    match signal {
        Signal::Power => scaled(NVML_FI_DEV_POWER_INSTANT, 1e3),
        Signal::Energy => scaled(NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION, 1e3),
        Signal::EccCorrected => plain(NVML_FI_DEV_ECC_SBE_VOL_TOTAL),
        Signal::EccUncorrected => plain(NVML_FI_DEV_ECC_DBE_VOL_TOTAL),
        Signal::LifetimeEccCorrected => plain(NVML_FI_DEV_ECC_SBE_AGG_TOTAL),
        Signal::LifetimeEccUncorrected => plain(NVML_FI_DEV_ECC_DBE_AGG_TOTAL),
        Signal::MemoryTemperature => plain(NVML_FI_DEV_MEMORY_TEMP),
        Signal::PowerCapTime => scaled(NVML_FI_DEV_PERF_POLICY_POWER, 1e9),
        Signal::SyncBoostTime => scaled(NVML_FI_DEV_PERF_POLICY_SYNC_BOOST, 1e9),
        Signal::SwThermalTime => slowdown(0),
        Signal::HwThermalTime => slowdown(1),
        Signal::PowerBrakeTime => slowdown(2),
        Signal::NvlinkTx => link_kibibytes(NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX),
        Signal::NvlinkRx => link_kibibytes(NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX),
        Signal::RetiredCorrected => plain(NVML_FI_DEV_RETIRED_SBE),
        Signal::RetiredUncorrected => plain(NVML_FI_DEV_RETIRED_DBE),
        Signal::RetirementPending => plain(NVML_FI_DEV_RETIRED_PENDING),
        Signal::EccEnabled => plain(NVML_FI_DEV_ECC_CURRENT),
        Signal::RecoveryAction => plain(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION),
        Signal::PcieReplays => plain(NVML_FI_DEV_PCIE_REPLAY_COUNTER),
        Signal::Nvlinks => plain(NVML_FI_DEV_NVLINK_LINK_COUNT),
        _ => None,
    }
}

pub(super) fn read(gpu: &mut NvmlDevice, wanted: SignalSet, output: &mut TickOutput) {
    let version = gpu.version;
    read_by(gpu, wanted, output, |signal| field_of(signal, version));
}

/// Reads in one call the field that `field_of` gives for each wanted signal.
pub(super) fn read_by(
    gpu: &mut NvmlDevice,
    wanted: SignalSet,
    output: &mut TickOutput,
    field_of: impl Fn(Signal) -> Option<NvmlField>,
) {
    let mut asked = ArrayVec::<(Signal, f64), MAX_FIELDS>::new();
    let mut values = ArrayVec::<sys::nvmlFieldValue_t, MAX_FIELDS>::new();
    for signal in wanted.iter() {
        let Some(NvmlField { id, scope, divisor }) = field_of(signal) else {
            output.readings.set(signal, Err(Unknown::Unsupported));
            continue;
        };
        asked.push((signal, divisor));
        values.push(request(id, scope));
    }

    let result = fetch(gpu, &mut values);
    for ((signal, divisor), value) in asked.into_iter().zip(&values) {
        output.readings.set(signal, result.and_then(|()| decode(gpu, signal, value, divisor)));
    }
}

pub(super) const fn request(id: u32, scope: u32) -> sys::nvmlFieldValue_t {
    sys::nvmlFieldValue_t {
        fieldId: id,
        scopeId: scope,
        timestamp: 0,
        latencyUsec: 0,
        valueType: sys::nvmlValueType_enum_NVML_VALUE_TYPE_COUNT,
        // A field that the driver passes over must not read as a successful zero.
        nvmlReturn: sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED,
        value: sys::nvmlValue_t { ullVal: 0 },
    }
}

pub(super) fn fetch(gpu: &NvmlDevice, values: &mut [sys::nvmlFieldValue_t]) -> Result<(), Unknown> {
    if values.is_empty() {
        return Ok(());
    }
    let count = values.len() as i32;
    let first = values.as_mut_ptr();
    // SAFETY: the handle is live, and `first` points to `count` initialised values.
    unsafe { call!(gpu.handle.library, nvmlDeviceGetFieldValues(gpu.handle.raw(), count, first)) }
}

fn decode(
    gpu: &mut NvmlDevice,
    signal: Signal,
    field: &sys::nvmlFieldValue_t,
    divisor: f64,
) -> Result<f64, Unknown> {
    let nonzero = |value: f64| if value == 0.0 { Err(Unknown::Unsupported) } else { Ok(value) };
    status(field.nvmlReturn)?;
    if signal == Signal::MemoryTemperature {
        // Driver 545 labels this integer a double. A GPU without the sensor may answer zero.
        // SAFETY: all eight bytes were initialised, and any bits are valid.
        return nonzero(unsafe { field.value.uiVal }.into());
    }

    let value = number(field)?;
    if signal == Signal::Nvlinks {
        gpu.nvlinks = value as u32;
        return nonzero(value);
    }
    if signal == Signal::RecoveryAction {
        return Ok(codes::recovery_request(codes::checked(value)?).value());
    }
    match gpu.meters.of(signal) {
        Some(meter) => meter.add_count(value as u64, divisor.recip()),
        None => Ok(value / divisor),
    }
}

pub(super) fn number(field: &sys::nvmlFieldValue_t) -> Result<f64, Unknown> {
    status(field.nvmlReturn)?;
    let value = field.value;
    // SAFETY: all eight bytes were initialised, and every member is valid for any bits.
    unsafe {
        Ok(match field.valueType {
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_DOUBLE => value.dVal,
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT => value.uiVal.into(),
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG => value.ulVal as f64,
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG => value.ullVal as f64,
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_SIGNED_LONG_LONG => value.sllVal as f64,
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_SIGNED_INT => value.siVal.into(),
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_SHORT => value.usVal.into(),
            _ => return Err(Unknown::OutOfRange),
        })
    }
}
