//! The table of DCGM's fields that NVML has and that are no signals, each in DCGM's unit.

use std::collections::BTreeMap;
use std::time::Instant;

use nvml_wrapper_sys::bindings::{self as sys, field_id::*};

use super::fields::ALL_LINKS;
use super::mig::Role;
use super::{Device, fields, struct_version, text};
use crate::FieldValue::{Double, Integer, OfPeers, Text};
use crate::Unknown;
use crate::fields::FieldReading;

const MIB: f64 = 1_048_576.0;
const RESERVED_MEMORY: u16 = 253;

/// The throughput of each link.
const LINKS: [u16; 18] =
    [440, 441, 442, 443, 444, 445, 475, 476, 477, 478, 479, 480, 446, 447, 448, 494, 495, 496];

/// By NVML's code, in DCGM's spelling.
const BRANDS: [&str; 17] = [
    "Unknown",
    "Quadro",
    "Tesla",
    "NVS",
    "Grid",
    "GeForce",
    "Titan",
    "NVIDIA Virtual Applications",
    "NVIDIA Virtual PC",
    "NVIDIA Virtual Compute Server",
    "NVIDIA RTX Virtual Workstation",
    "NVIDIA vGaming",
    "Quadro RTX",
    "NVIDIA RTX",
    "NVIDIA",
    "GeForce RTX",
    "Titan RTX",
];

#[derive(Default)]
pub(super) struct Memory {
    /// By link: when it was last read, and the KiB that it had carried.
    links: BTreeMap<u32, (Instant, f64)>,
    peers: Option<FieldReading>,
}

/// A call that takes the GPU, perhaps some selectors, and a pointer to one integer.
macro_rules! number {
    ($gpu:ident, $function:ident($($selector:expr),*)) => {{
        let mut value = 0;
        // SAFETY: the handle is live, and the pointer is to a local of the declared type.
        unsafe { call!($gpu.nvml, $function($gpu.handle, $($selector,)* &mut value)) }.map(|()| value as f64)
    }};
}

macro_rules! words {
    ($gpu:ident, $function:ident($($argument:expr),*)) => {
        // SAFETY: any handle is live, and `text` passes a buffer and its length.
        text(|to, length| unsafe { call!($gpu.nvml, $function($($argument,)* to, length)) }).map(Text)
    };
}

type Read = fn(&mut Device) -> FieldReading;

/// Clocks are 1 for SM, 2 for memory and 3 for video. Thresholds are 0 for shutdown, 1 for slowdown,
/// and 2 and 3 for the memory's and the GPU's maximum. The InfoROM has 0 OEM, 1 ECC and 2 power.
#[rustfmt::skip]
const TABLE: &[(u16, Read)] = &[
    (2, |gpu| words!(gpu, nvmlSystemGetNVMLVersion())),
    (51, |gpu| number!(gpu, nvmlDeviceGetBrand()).map(|code| Text(BRANDS.get(code as usize).unwrap_or(&BRANDS[0]).to_string()))),
    (56, |gpu| words!(gpu, nvmlDeviceGetInforomVersion(gpu.handle, 0))),
    (64, peers),
    (80, |gpu| words!(gpu, nvmlDeviceGetInforomVersion(gpu.handle, 1))),
    (81, |gpu| words!(gpu, nvmlDeviceGetInforomVersion(gpu.handle, 2))),
    (82, |gpu| words!(gpu, nvmlDeviceGetInforomImageVersion(gpu.handle))),
    (85, |gpu| words!(gpu, nvmlDeviceGetVbiosVersion(gpu.handle))),
    (90, |gpu| bar1(gpu, |own| own.bar1Total)),
    (92, |gpu| bar1(gpu, |own| own.bar1Used)),
    (93, |gpu| bar1(gpu, |own| own.bar1Free)),
    (102, |gpu| number!(gpu, nvmlDeviceGetClockInfo(3)).map(Integer)),
    (110, |gpu| number!(gpu, nvmlDeviceGetApplicationsClock(1)).map(Integer)),
    (111, |gpu| number!(gpu, nvmlDeviceGetApplicationsClock(2)).map(Integer)),
    (113, |gpu| number!(gpu, nvmlDeviceGetMaxClockInfo(1)).map(Integer)),
    (114, |gpu| number!(gpu, nvmlDeviceGetMaxClockInfo(2)).map(Integer)),
    (115, |gpu| number!(gpu, nvmlDeviceGetMaxClockInfo(3)).map(Integer)),
    (151, |gpu| number!(gpu, nvmlDeviceGetTemperatureThreshold(2)).map(Integer)),
    (152, |gpu| number!(gpu, nvmlDeviceGetTemperatureThreshold(3)).map(Integer)),
    (153, margin),
    (158, |gpu| number!(gpu, nvmlDeviceGetTemperatureThreshold(1)).map(Integer)),
    (159, |gpu| number!(gpu, nvmlDeviceGetTemperatureThreshold(0)).map(Integer)),
    (160, |gpu| number!(gpu, nvmlDeviceGetPowerManagementLimit()).map(|milli| Double(milli / 1e3))),
    (190, |gpu| number!(gpu, nvmlDeviceGetPerformanceState()).map(Integer)),
    (191, |gpu| number!(gpu, nvmlDeviceGetFanSpeed()).map(Integer)),
    (241, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_THERMAL, 0).map(Integer)),
    (243, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT, 0).map(Integer)),
    (244, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_LOW_UTILIZATION, 0).map(Integer)),
    (245, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_RELIABILITY, 0).map(Integer)),
    (246, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_TOTAL_APP_CLOCKS, 0).map(Integer)),
    (247, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_TOTAL_BASE_CLOCKS, 0).map(Integer)),
    (RESERVED_MEMORY, reserved),
    (287, |gpu| field(gpu, NVML_FI_DEV_C2C_LINK_GET_MAX_BW, 0).map(Integer)),
    (497, |gpu| of_all_links(gpu, NVML_FI_DEV_NVLINK_ERROR_DL_CRC)),
    (498, |gpu| of_all_links(gpu, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY)),
    (499, |gpu| of_all_links(gpu, NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY)),
    (526, licence),
    (1211, |gpu| field(gpu, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS, ALL_LINKS).map(Integer)),
    (1212, |gpu| field(gpu, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS, ALL_LINKS).map(Integer)),
    (1213, |gpu| field(gpu, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, ALL_LINKS).map(Integer)),
    (1501, |gpu| field(gpu, NVML_FI_DEV_PCIE_COUNT_CORRECTABLE_ERRORS, 0).map(Integer)),
];

pub(crate) fn is_in_nvml(id: u16) -> bool {
    LINKS.contains(&id) || TABLE.iter().any(|own| own.0 == id)
}

/// `None` if it is not this device's to read, or has no value yet.
pub(super) fn read(gpu: &mut Device, id: u16) -> Option<FieldReading> {
    if matches!(gpu.mig, Role::Instance { .. }) && id != RESERVED_MEMORY {
        return None;
    }
    match LINKS.iter().position(|&own| own == id) {
        Some(link) => throughput(gpu, link as u32),
        None => Some(TABLE.iter().find(|own| own.0 == id)?.1(gpu)),
    }
}

fn field(gpu: &Device, id: u32, scope: u32) -> Result<f64, Unknown> {
    let mut values = [fields::request(id, scope)];
    let value = fields::fetch(gpu, &mut values).and_then(|()| fields::number(&values[0]))?;
    if value < i64::MAX as f64 { Ok(value) } else { Err(Unknown::OutOfRange) }
}

fn of_all_links(gpu: &Device, id: u32) -> FieldReading {
    (0..gpu.nvlinks.max(1)).map(|link| field(gpu, id, link)).sum::<Result<_, _>>().map(Integer)
}

/// In thousands of KiB a second, since the last reading.
fn throughput(gpu: &mut Device, link: u32) -> Option<FieldReading> {
    let ways = [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX];
    let kibibytes: f64 = match ways.into_iter().map(|id| field(gpu, id, link)).sum() {
        Ok(sum) => sum,
        Err(cause) => return Some(Err(cause)),
    };
    let (then, before) = gpu.by_id.links.insert(link, (Instant::now(), kibibytes))?;
    Some(Ok(Integer((kibibytes - before).max(0.0) / 1e3 / then.elapsed().as_secs_f64())))
}

fn reserved(gpu: &mut Device) -> FieldReading {
    let version = struct_version::<sys::nvmlMemory_v2_t>(2);
    let mut memory = sys::nvmlMemory_v2_t { version, total: 0, reserved: 0, free: 0, used: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    unsafe { call!(gpu.nvml, nvmlDeviceGetMemoryInfo_v2(gpu.handle, &mut memory)) }?;
    Ok(Integer(memory.reserved as f64 / MIB))
}

fn bar1(gpu: &Device, part: fn(sys::nvmlBAR1Memory_t) -> u64) -> FieldReading {
    let mut memory = sys::nvmlBAR1Memory_t { bar1Total: 0, bar1Free: 0, bar1Used: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    unsafe { call!(gpu.nvml, nvmlDeviceGetBAR1MemoryInfo(gpu.handle, &mut memory)) }?;
    Ok(Integer(part(memory) as f64 / MIB))
}

fn margin(gpu: &mut Device) -> FieldReading {
    let version = struct_version::<sys::nvmlMarginTemperature_t>(1);
    let mut margin = sys::nvmlMarginTemperature_t { version, marginTemperature: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    unsafe { call!(gpu.nvml, nvmlDeviceGetMarginTemperature(gpu.handle, &mut margin)) }?;
    Ok(Integer(margin.marginTemperature.into()))
}

/// 1 for a licensed vGPU. A GPU that needs no licence has 0.
fn licence(gpu: &mut Device) -> FieldReading {
    // SAFETY: it holds only numbers.
    let mut all: sys::nvmlGridLicensableFeatures_t = unsafe { std::mem::zeroed() };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    unsafe { call!(gpu.nvml, nvmlDeviceGetGridLicensableFeatures_v4(gpu.handle, &mut all)) }?;
    let mut features = all.gridLicensableFeatures.iter().take(all.licensableFeaturesCount as usize);
    let is_licensed = features.any(|own| own.featureCode == 1 && own.featureState > 0);
    Ok(Integer((all.isGridLicenseSupported != 0 && is_licensed).into()))
}

/// Asked only once, since these calls touch the other GPUs and would hang with any of them.
fn peers(gpu: &mut Device) -> FieldReading {
    const OVER_NVLINK: u32 = 2;
    let ask = |gpu: &Device| {
        let (mut count, mut peers) = (0, Vec::new());
        // SAFETY: the handles are this library's, and the pointers are to locals of the declared types.
        unsafe {
            call!(gpu.nvml, nvmlDeviceGetCount_v2(&mut count))?;
            for index in 0..count {
                let (mut peer, mut status) = (std::ptr::null_mut(), 0);
                if call!(gpu.nvml, nvmlDeviceGetHandleByIndex_v2(index, &mut peer)).is_ok()
                    && peer != gpu.handle
                {
                    call!(
                        gpu.nvml,
                        nvmlDeviceGetP2PStatus(gpu.handle, peer, OVER_NVLINK, &mut status)
                    )?;
                    peers.push((index, status));
                }
            }
        }
        Ok(OfPeers(peers))
    };
    let known = gpu.by_id.peers.take().unwrap_or_else(|| ask(gpu));
    gpu.by_id.peers.insert(known).clone()
}
