//! `nvmlDeviceGetFieldValues`, in which each field has a type and a return code, and some ids mean
//! different things in different drivers.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::ops::Range;

use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlFieldValue_t, nvmlValue_t};

use super::call::{ECC_TOTAL, FIRMWARE, KERNEL, PAGE, call_gpu, export};
use super::health::is_link_up;
use crate::code::{self, NvmlCode};
use crate::cost::{CallClass, enter_driver};
use crate::gpu::FakeGpu;
use crate::host::node;
use crate::profile::GpuModel;
use crate::reading::FakeReading;

/// The scope that asks for the sum over all links. Any other scope is the number of one link.
const ALL_LINKS: u32 = u32::MAX;

/// The ids that the slowdown times and the power smoothing settings have had in some driver.
const FIRST_MOVED_ID: u32 = 251;
const LAST_MOVED_ID: u32 = 273;

/// What a client reads when it asks for a moved id and gets a power smoothing setting.
const POWER_SMOOTHING_SETTING: u64 = 1_000_000_000;

/// This fills a failed field's value, and the bytes that a 32-bit value leaves unused.
const GARBAGE: u64 = 0x5a5a_5a5a_0000_002a;

const LINK_INACTIVE: u64 = 0;
const LINK_ACTIVE: u64 = 1;
const LINK_ASLEEP: u64 = 2;

/// The values of `nvmlValueType_t` that occur.
#[derive(Clone, Copy)]
enum ValueType {
    Double = 0,
    UnsignedInt = 1,
    UnsignedLongLong = 3,
}

#[derive(Clone, Copy)]
struct TypedNumber {
    value_type: ValueType,
    number: u64,
}

type FieldResult = Result<TypedNumber, NvmlCode>;

fn int(number: u64) -> FieldResult {
    Ok(TypedNumber { value_type: ValueType::UnsignedInt, number })
}

fn long(number: u64) -> FieldResult {
    Ok(TypedNumber { value_type: ValueType::UnsignedLongLong, number })
}

/// The ids of the software thermal, hardware thermal and power brake times in this driver.
fn slowdown_ids() -> Range<u32> {
    let driver = node().driver_version();
    if driver >= [580, 82, 0] {
        269..272
    } else if driver >= [575, 0, 0] {
        251..254
    } else {
        0..0
    }
}

/// Reads a counter that is spread evenly over the links.
fn spread_over_links(gpu: &FakeGpu, scope: u32, total: &FakeReading) -> Result<u64, NvmlCode> {
    let links = if scope == ALL_LINKS { 1 } else { gpu.nvlinks.read()?.max(1) };
    Ok(total.read()? / links)
}

/// Reads a counter of errors that are all on the last link, so that a client which reads only the
/// first link sees none.
fn on_last_link(gpu: &FakeGpu, link: u32, total: &FakeReading) -> Result<u64, NvmlCode> {
    match (u64::from(link) + 1).cmp(&gpu.nvlinks.read()?) {
        Ordering::Less => Ok(0),
        Ordering::Equal => total.read(),
        Ordering::Greater => Err(code::INVALID_ARGUMENT),
    }
}

fn link_state(gpu: &FakeGpu, link: u32) -> Result<u64, NvmlCode> {
    if !is_link_up(gpu, link)? {
        return Ok(LINK_INACTIVE);
    }
    // An NVLink 5 sleeps while it is idle.
    Ok(if gpu.profile() == GpuModel::Gb200 { LINK_ASLEEP } else { LINK_ACTIVE })
}

fn is_link_error_total(id: u32) -> bool {
    matches!(
        id,
        NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL
            | NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL
            | NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL
            | NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL
    )
}

fn read_field(gpu: &FakeGpu, id: u32, scope: u32) -> FieldResult {
    let driver = node().driver_major();
    match id {
        NVML_FI_DEV_ECC_CURRENT => int(gpu.ecc_enabled.read()?),
        NVML_FI_DEV_ECC_SBE_VOL_TOTAL => long(gpu.ecc_corrected.read()?),
        NVML_FI_DEV_ECC_DBE_VOL_TOTAL => long(gpu.ecc_uncorrected.read()?),
        NVML_FI_DEV_ECC_SBE_AGG_TOTAL => long(gpu.lifetime_ecc_corrected.read()?),
        NVML_FI_DEV_ECC_DBE_AGG_TOTAL => long(gpu.lifetime_ecc_uncorrected.read()?),
        NVML_FI_DEV_RETIRED_SBE => int(gpu.retired_corrected.read()?),
        NVML_FI_DEV_RETIRED_DBE => int(gpu.retired_uncorrected.read()?),
        NVML_FI_DEV_RETIRED_PENDING => int(gpu.retirement_pending.read()?),
        NVML_FI_DEV_GET_GPU_RECOVERY_ACTION if driver >= 565 => int(gpu.recovery_action.read()?),

        NVML_FI_DEV_PERF_POLICY_POWER => long(gpu.power_cap_nanoseconds.read()?),
        NVML_FI_DEV_PERF_POLICY_SYNC_BOOST => long(gpu.sync_boost_nanoseconds.read()?),
        // Tests do not steer the other throttle times, so each gets a value that shows its id.
        NVML_FI_DEV_PERF_POLICY_THERMAL
        | NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT..=NVML_FI_DEV_PERF_POLICY_TOTAL_BASE_CLOCKS => {
            long(u64::from(id) * 1_000_000)
        }
        FIRST_MOVED_ID..=LAST_MOVED_ID => read_moved_field(gpu, id),

        // R545 labels this integer as a double.
        NVML_FI_DEV_MEMORY_TEMP if driver == 545 => {
            Ok(TypedNumber { value_type: ValueType::Double, number: gpu.memory_celsius.read()? })
        }
        NVML_FI_DEV_MEMORY_TEMP => int(gpu.memory_celsius.read()?),
        NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION | NVML_FI_DEV_ENERGY => {
            long(gpu.energy_millijoules.read()?)
        }
        NVML_FI_DEV_POWER_AVERAGE if driver >= 530 => int(gpu.average_milliwatts.read()?),
        NVML_FI_DEV_POWER_INSTANT if driver >= 530 => int(gpu.instant_milliwatts.read()?),

        NVML_FI_DEV_PCIE_REPLAY_COUNTER => int(gpu.pcie_replays.read()?),
        NVML_FI_DEV_PCIE_COUNT_TX_BYTES if driver >= 555 => int(gpu.pcie_tx_bytes.read()?),
        NVML_FI_DEV_PCIE_COUNT_RX_BYTES if driver >= 555 => int(gpu.pcie_rx_bytes.read()?),
        _ => read_nvlink_field(gpu, id, scope),
    }
}

fn read_moved_field(gpu: &FakeGpu, id: u32) -> FieldResult {
    let slowdown_ids = slowdown_ids();
    if slowdown_ids.contains(&id) {
        let times = [
            &gpu.sw_thermal_nanoseconds,
            &gpu.hw_thermal_nanoseconds,
            &gpu.power_brake_nanoseconds,
        ];
        return long(times[(id - slowdown_ids.start) as usize].read()?);
    }
    if node().driver_major() >= 570 {
        int(POWER_SMOOTHING_SETTING)
    } else {
        Err(code::NOT_SUPPORTED)
    }
}

fn read_nvlink_field(gpu: &FakeGpu, id: u32, scope: u32) -> FieldResult {
    let driver = node().driver_major();
    let is_hopper = gpu.profile() == GpuModel::H100;
    let has_nvlink5 = gpu.profile() == GpuModel::Gb200;
    let spread = |total| spread_over_links(gpu, scope, total);
    let of_link = |total| on_last_link(gpu, scope, total);

    // Hopper counts errors for each link. Its totals are missing, or from R550 always 0.
    if is_hopper && is_link_error_total(id) {
        return if driver < 550 { Err(code::NOT_SUPPORTED) } else { long(0) };
    }

    match id {
        NVML_FI_DEV_NVLINK_LINK_COUNT => int(gpu.nvlinks.read()?),
        NVML_FI_DEV_NVLINK_GET_STATE if driver >= 520 => int(link_state(gpu, scope)?),
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX => long(spread(&gpu.nvlink_tx_bytes)? / 1024),
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX => long(spread(&gpu.nvlink_rx_bytes)? / 1024),

        NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL => long(gpu.nvlink_flit_errors.read()?),
        NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL => long(gpu.nvlink_data_errors.read()?),
        NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL => long(gpu.nvlink_replays.read()?),
        NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL if !has_nvlink5 => {
            long(gpu.nvlink_recoveries.read()?)
        }

        NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY if is_hopper => long(of_link(&gpu.nvlink_replays)?),
        NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY if is_hopper => long(of_link(&gpu.nvlink_recoveries)?),
        NVML_FI_DEV_NVLINK_ERROR_DL_CRC if is_hopper => long(of_link(&gpu.nvlink_flit_errors)?),

        NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS if has_nvlink5 => {
            long(spread(&gpu.nvlink_recoveries)?)
        }
        NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS => long(spread(&gpu.nvlink_effective_errors)?),
        _ => Err(code::NOT_SUPPORTED),
    }
}

/// The request that the library makes to the driver for a field. Fields with equal requests share
/// one within a call.
#[derive(PartialEq, Eq)]
struct DriverRequest {
    class: CallClass,
    /// The lowest id of the fields that the request answers.
    first_id: u32,
    /// This is `None` if the request answers every scope.
    scope: Option<u32>,
}

impl DriverRequest {
    fn for_field(field: &nvmlFieldValue_t) -> Self {
        let id = field.fieldId;
        let all_scopes = |class, first_id| Self { class, first_id, scope: None };
        let one_scope = |first_id| Self { class: FIRMWARE, first_id, scope: Some(field.scopeId) };
        match id {
            NVML_FI_DEV_ECC_SBE_VOL_TOTAL..=NVML_FI_DEV_ECC_DBE_AGG_TOTAL => {
                all_scopes(ECC_TOTAL, id)
            }
            NVML_FI_DEV_MEMORY_TEMP | NVML_FI_DEV_POWER_AVERAGE | NVML_FI_DEV_POWER_INSTANT => {
                all_scopes(PAGE, id)
            }
            NVML_FI_DEV_ECC_CURRENT | NVML_FI_DEV_NVLINK_LINK_COUNT => all_scopes(KERNEL, id),
            NVML_FI_DEV_RETIRED_SBE..=NVML_FI_DEV_RETIRED_PENDING => {
                all_scopes(FIRMWARE, NVML_FI_DEV_RETIRED_SBE)
            }
            _ if is_link_error_total(id) => {
                all_scopes(FIRMWARE, NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL)
            }
            NVML_FI_DEV_PERF_POLICY_POWER..=NVML_FI_DEV_PERF_POLICY_TOTAL_BASE_CLOCKS
            | FIRST_MOVED_ID..=LAST_MOVED_ID => all_scopes(FIRMWARE, NVML_FI_DEV_PERF_POLICY_POWER),
            NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX | NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX => {
                one_scope(NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX)
            }
            NVML_FI_DEV_NVLINK_GET_STATE => all_scopes(CallClass::Kernel(38), id),
            NVML_FI_DEV_PCIE_COUNT_TX_BYTES | NVML_FI_DEV_PCIE_COUNT_RX_BYTES => {
                all_scopes(FIRMWARE, NVML_FI_DEV_PCIE_COUNT_TX_BYTES)
            }
            _ => one_scope(id),
        }
    }
}

/// Reads a field, and pays for its request unless an earlier field of the same call has made it.
fn request_field(
    gpu: &FakeGpu,
    field: &nvmlFieldValue_t,
    earlier: &[nvmlFieldValue_t],
) -> FieldResult {
    let result = read_field(gpu, field.fieldId, field.scopeId);
    // The library knows which fields a GPU lacks without asking the driver.
    if matches!(result, Err(code::NOT_SUPPORTED)) {
        return result;
    }

    let request = DriverRequest::for_field(field);
    let was_made = earlier.iter().any(|other| {
        other.nvmlReturn == code::SUCCESS && DriverRequest::for_field(other) == request
    });
    if !was_made {
        enter_driver(gpu, request.class)?;
    }
    result
}

fn write_field(field: &mut nvmlFieldValue_t, result: FieldResult) {
    field.value = nvmlValue_t { ullVal: GARBAGE };
    field.nvmlReturn = result.err().unwrap_or(code::SUCCESS);
    let Ok(TypedNumber { value_type, number }) = result else { return };

    field.valueType = value_type as u32;
    match value_type {
        ValueType::UnsignedLongLong => field.value.ullVal = number,
        ValueType::UnsignedInt | ValueType::Double => field.value.uiVal = number as u32,
    }
}

export! {
    fn nvmlDeviceGetFieldValues(device: nvmlDevice_t, count: c_int, fields: *mut nvmlFieldValue_t) {
        let gpu = call_gpu(device, CallClass::Library)?;
        node().field_values_error.injected_error()?;
        if count <= 0 || fields.is_null() {
            return Err(code::INVALID_ARGUMENT);
        }

        let fields = std::slice::from_raw_parts_mut(fields, count as usize);
        for index in 0..fields.len() {
            let result = request_field(gpu, &fields[index], &fields[..index]);
            write_field(&mut fields[index], result);
        }
        Ok(())
    }
}
