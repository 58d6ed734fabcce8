//! Field values: many signals in one NVML call, each with its own type and return code.

use arrayvec::ArrayVec;
use nvml_wrapper_sys::bindings::{self as sys, field_id::*};

use super::version::Version;
use super::{Device, status};
use crate::Unknown;
use crate::signal::{Signal, SignalSet};
use crate::source::Harvest;

const MAX_FIELDS: usize = Signal::ALL.len();

/// The signal's field id on this driver, and what its value is divided by to give base units.
fn field(signal: Signal, version: Option<Version>) -> Option<(u32, f64)> {
    let slowdown = |offset| Some((version?.first_slowdown_field()? + offset, 1e9));
    match signal {
        Signal::Power => Some((NVML_FI_DEV_POWER_INSTANT, 1e3)),
        Signal::Energy => Some((NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION, 1e3)),
        Signal::EccCorrected => Some((NVML_FI_DEV_ECC_SBE_VOL_TOTAL, 1.0)),
        Signal::EccUncorrected => Some((NVML_FI_DEV_ECC_DBE_VOL_TOTAL, 1.0)),
        Signal::LifetimeEccCorrected => Some((NVML_FI_DEV_ECC_SBE_AGG_TOTAL, 1.0)),
        Signal::LifetimeEccUncorrected => Some((NVML_FI_DEV_ECC_DBE_AGG_TOTAL, 1.0)),
        Signal::MemoryTemperature => Some((NVML_FI_DEV_MEMORY_TEMP, 1.0)),
        Signal::PowerCapTime => Some((NVML_FI_DEV_PERF_POLICY_POWER, 1e9)),
        Signal::SyncBoostTime => Some((NVML_FI_DEV_PERF_POLICY_SYNC_BOOST, 1e9)),
        Signal::SwThermalTime => slowdown(0),
        Signal::HwThermalTime => slowdown(1),
        Signal::PowerBrakeTime => slowdown(2),
        _ => None,
    }
}

pub(super) fn read(gpu: &mut Device, wanted: SignalSet, into: &mut Harvest) {
    let mut asked = ArrayVec::<(Signal, f64), MAX_FIELDS>::new();
    let mut values = ArrayVec::<sys::nvmlFieldValue_t, MAX_FIELDS>::new();
    for signal in wanted.iter() {
        let Some((id, divisor)) = field(signal, gpu.version) else {
            into.readings.set(signal, Err(Unknown::Unsupported));
            continue;
        };
        asked.push((signal, divisor));
        values.push(sys::nvmlFieldValue_t {
            fieldId: id,
            scopeId: 0,
            timestamp: 0,
            latencyUsec: 0,
            valueType: sys::nvmlValueType_enum_NVML_VALUE_TYPE_COUNT,
            // A field that the driver passes over must not read as a successful zero.
            nvmlReturn: sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED,
            value: sys::nvmlValue_t { ullVal: 0 },
        });
    }
    if values.is_empty() {
        return;
    }
    let (count, first) = (values.len() as i32, values.as_mut_ptr());
    // SAFETY: the handle is live, and `first` points to `count` initialised values.
    let done = unsafe { call!(gpu.nvml, nvmlDeviceGetFieldValues(gpu.handle, count, first)) };
    for ((signal, divisor), value) in asked.into_iter().zip(&values) {
        let reading = done.and_then(|()| decode(signal, value)).map(|raw| raw / divisor);
        into.readings.set(signal, reading);
    }
}

fn decode(signal: Signal, field: &sys::nvmlFieldValue_t) -> Result<f64, Unknown> {
    status(field.nvmlReturn)?;
    let value = field.value;
    // SAFETY: all eight bytes were initialised, and every member is valid for any bits.
    unsafe {
        Ok(match field.valueType {
            // Driver 545 labels this integer a double. A GPU without the sensor may answer zero.
            _ if signal == Signal::MemoryTemperature => match value.uiVal {
                0 => return Err(Unknown::Unsupported),
                celsius => celsius.into(),
            },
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
