//! DCGM's fields that are not signals and that NVML can answer, each in DCGM's unit.

use std::time::Instant;

use gpuwarden_sampler::FieldValue::{Double, Integer, OfPeers, Text};
use gpuwarden_sampler::{FieldReading, Unknown};
use nvml_wrapper::enum_wrappers::device::{Clock, InfoRom, TemperatureThreshold};
use nvml_wrapper::struct_wrappers::device::BAR1MemoryInfo;
use nvml_wrapper_sys::bindings::{self as sys, field_id::*};

use super::fields::{self, ALL_LINKS};
use super::handle::{GpuHandle, read_integer};
use super::library::{call, call_wrapper, non_empty, struct_version};
use super::state::{LinkTraffic, MigRole, NvmlDevice};

const MIB: f64 = 1_048_576.0;
const RESERVED_MEMORY: u16 = 253;

/// DCGM's id for the throughput of each link.
const LINK_THROUGHPUT_IDS: [u16; 18] =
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

type ReadField = fn(&mut NvmlDevice) -> FieldReading;

/// Each of DCGM's ids, and how it is read.
#[rustfmt::skip]
const TABLE: &[(u16, ReadField)] = &[
    (2, nvml_version),
    (51, brand),
    (56, |gpu| info_rom_version(gpu, InfoRom::OEM)),
    (64, peers),
    (80, |gpu| info_rom_version(gpu, InfoRom::ECC)),
    (81, |gpu| info_rom_version(gpu, InfoRom::Power)),
    (82, info_rom_image_version),
    (85, vbios_version),
    (90, |gpu| bar1(gpu).map(|memory| Integer(memory.total as f64 / MIB))),
    (92, |gpu| bar1(gpu).map(|memory| Integer(memory.used as f64 / MIB))),
    (93, |gpu| bar1(gpu).map(|memory| Integer(memory.free as f64 / MIB))),
    (102, |gpu| clock(gpu, Clock::Video)),
    (110, |gpu| applications_clock(gpu, Clock::SM)),
    (111, |gpu| applications_clock(gpu, Clock::Memory)),
    (113, |gpu| max_clock(gpu, Clock::SM)),
    (114, |gpu| max_clock(gpu, Clock::Memory)),
    (115, |gpu| max_clock(gpu, Clock::Video)),
    (151, |gpu| threshold(gpu, TemperatureThreshold::MemoryMax)),
    (152, |gpu| threshold(gpu, TemperatureThreshold::GpuMax)),
    (153, temperature_margin),
    (158, |gpu| threshold(gpu, TemperatureThreshold::Slowdown)),
    (159, |gpu| threshold(gpu, TemperatureThreshold::Shutdown)),
    (160, power_limit),
    (190, |gpu| integer(read_integer!(gpu.handle, nvmlDeviceGetPerformanceState()))),
    (191, |gpu| integer(read_integer!(gpu.handle, nvmlDeviceGetFanSpeed()))),
    (241, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_THERMAL, 0).map(Integer)),
    (243, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT, 0).map(Integer)),
    (244, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_LOW_UTILIZATION, 0).map(Integer)),
    (245, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_RELIABILITY, 0).map(Integer)),
    (246, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_TOTAL_APP_CLOCKS, 0).map(Integer)),
    (247, |gpu| field(gpu, NVML_FI_DEV_PERF_POLICY_TOTAL_BASE_CLOCKS, 0).map(Integer)),
    (RESERVED_MEMORY, reserved_memory),
    (287, |gpu| field(gpu, NVML_FI_DEV_C2C_LINK_GET_MAX_BW, 0).map(Integer)),
    (497, |gpu| sum_of_links(gpu, NVML_FI_DEV_NVLINK_ERROR_DL_CRC)),
    (498, |gpu| sum_of_links(gpu, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY)),
    (499, |gpu| sum_of_links(gpu, NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY)),
    (526, licence),
    (1211, |gpu| field(gpu, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS, ALL_LINKS).map(Integer)),
    (1212, |gpu| field(gpu, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS, ALL_LINKS).map(Integer)),
    (1213, |gpu| field(gpu, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, ALL_LINKS).map(Integer)),
    (1501, |gpu| field(gpu, NVML_FI_DEV_PCIE_COUNT_CORRECTABLE_ERRORS, 0).map(Integer)),
];

/// Whether the field with this DCGM id can be read with no DCGM.
pub fn is_in_nvml(id: u16) -> bool {
    LINK_THROUGHPUT_IDS.contains(&id) || TABLE.iter().any(|&(listed_id, _)| listed_id == id)
}

/// `None` if the field is not this device's to read, or has no value yet.
pub(super) fn read(gpu: &mut NvmlDevice, id: u16) -> Option<FieldReading> {
    if matches!(gpu.mig, MigRole::Instance) && id != RESERVED_MEMORY {
        return None;
    }
    if let Some(link) = LINK_THROUGHPUT_IDS.iter().position(|&link_id| link_id == id) {
        return throughput(gpu, link as u32);
    }
    let (_, read_field) = TABLE.iter().find(|&&(listed_id, _)| listed_id == id)?;
    Some(read_field(gpu))
}

fn integer(answer: Result<u32, Unknown>) -> FieldReading {
    answer.map(|value| Integer(value.into()))
}

fn text(answer: Result<String, Unknown>) -> FieldReading {
    answer.and_then(non_empty).map(Text)
}

fn nvml_version(gpu: &mut NvmlDevice) -> FieldReading {
    text(call_wrapper(&"nvmlSystemGetNVMLVersion", || gpu.handle.library.nvml.sys_nvml_version()))
}

fn brand(gpu: &mut NvmlDevice) -> FieldReading {
    let code = read_integer!(gpu.handle, nvmlDeviceGetBrand())?;
    let name = BRANDS.get(code as usize).unwrap_or(&BRANDS[0]);
    Ok(Text(name.to_string()))
}

fn info_rom_version(gpu: &NvmlDevice, object: InfoRom) -> FieldReading {
    text(gpu.handle.ask(&"nvmlDeviceGetInforomVersion", |gpu| gpu.info_rom_version(object)))
}

fn info_rom_image_version(gpu: &mut NvmlDevice) -> FieldReading {
    text(gpu.handle.ask(&"nvmlDeviceGetInforomImageVersion", |gpu| gpu.info_rom_image_version()))
}

fn vbios_version(gpu: &mut NvmlDevice) -> FieldReading {
    text(gpu.handle.ask(&"nvmlDeviceGetVbiosVersion", |gpu| gpu.vbios_version()))
}

fn bar1(gpu: &NvmlDevice) -> Result<BAR1MemoryInfo, Unknown> {
    gpu.handle.ask(&"nvmlDeviceGetBAR1MemoryInfo", |gpu| gpu.bar1_memory_info())
}

fn clock(gpu: &NvmlDevice, clock: Clock) -> FieldReading {
    integer(gpu.handle.ask(&"nvmlDeviceGetClockInfo", |gpu| gpu.clock_info(clock)))
}

fn applications_clock(gpu: &NvmlDevice, clock: Clock) -> FieldReading {
    integer(gpu.handle.ask(&"nvmlDeviceGetApplicationsClock", |gpu| gpu.applications_clock(clock)))
}

fn max_clock(gpu: &NvmlDevice, clock: Clock) -> FieldReading {
    integer(gpu.handle.ask(&"nvmlDeviceGetMaxClockInfo", |gpu| gpu.max_clock_info(clock)))
}

fn threshold(gpu: &NvmlDevice, kind: TemperatureThreshold) -> FieldReading {
    integer(
        gpu.handle.ask(&"nvmlDeviceGetTemperatureThreshold", |gpu| gpu.temperature_threshold(kind)),
    )
}

fn power_limit(gpu: &mut NvmlDevice) -> FieldReading {
    let milliwatts =
        gpu.handle.ask(&"nvmlDeviceGetPowerManagementLimit", |gpu| gpu.power_management_limit())?;
    Ok(Double(f64::from(milliwatts) / 1e3))
}

fn reserved_memory(gpu: &mut NvmlDevice) -> FieldReading {
    let memory = gpu.handle.ask(&"nvmlDeviceGetMemoryInfo_v2", |gpu| gpu.memory_info())?;
    Ok(Integer(memory.reserved as f64 / MIB))
}

fn field(gpu: &NvmlDevice, id: u32, scope: u32) -> Result<f64, Unknown> {
    let mut values = [fields::request(id, scope)];
    fields::fetch(gpu, &mut values)?;
    let value = fields::number(&values[0])?;
    if value < i64::MAX as f64 { Ok(value) } else { Err(Unknown::OutOfRange) }
}

fn sum_of_links(gpu: &NvmlDevice, id: u32) -> FieldReading {
    let counts = (0..gpu.nvlinks.max(1)).map(|link| field(gpu, id, link));
    counts.sum::<Result<_, _>>().map(Integer)
}

/// In thousands of KiB a second, since the last reading.
fn throughput(gpu: &mut NvmlDevice, link: u32) -> Option<FieldReading> {
    let directions = [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX];
    let kibibytes: f64 = match directions.into_iter().map(|id| field(gpu, id, link)).sum() {
        Ok(sum) => sum,
        Err(cause) => return Some(Err(cause)),
    };
    let traffic = LinkTraffic { read_at: Instant::now(), kibibytes };
    let before = gpu.link_traffic.insert(link, traffic)?;
    let carried = (kibibytes - before.kibibytes).max(0.0);
    Some(Ok(Integer(carried / 1e3 / before.read_at.elapsed().as_secs_f64())))
}

fn temperature_margin(gpu: &mut NvmlDevice) -> FieldReading {
    let handle = &gpu.handle;
    let version = struct_version::<sys::nvmlMarginTemperature_t>(1);
    let mut margin = sys::nvmlMarginTemperature_t { version, marginTemperature: 0 };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    unsafe { call!(handle.library, nvmlDeviceGetMarginTemperature(handle.raw(), &mut margin)) }?;
    Ok(Integer(margin.marginTemperature.into()))
}

/// 1 for a licensed vGPU. A GPU that needs no licence has 0.
fn licence(gpu: &mut NvmlDevice) -> FieldReading {
    const VGPU_FEATURE: u32 = 1;
    let handle = &gpu.handle;
    // SAFETY: it holds only numbers.
    let mut licences: sys::nvmlGridLicensableFeatures_t = unsafe { std::mem::zeroed() };
    // SAFETY: the handle is live, and the pointer is to a local of the declared type.
    unsafe {
        call!(handle.library, nvmlDeviceGetGridLicensableFeatures_v4(handle.raw(), &mut licences))
    }?;

    let count = licences.licensableFeaturesCount as usize;
    let mut features = licences.gridLicensableFeatures.iter().take(count);
    let is_licensed =
        features.any(|feature| feature.featureCode == VGPU_FEATURE && feature.featureState > 0);
    Ok(Integer((licences.isGridLicenseSupported != 0 && is_licensed).into()))
}

/// This is asked only once, since these calls touch the other GPUs and would hang with any of them.
fn peers(gpu: &mut NvmlDevice) -> FieldReading {
    gpu.peers.get_or_insert_with(|| read_peers(&gpu.handle)).clone()
}

fn read_peers(handle: &GpuHandle) -> FieldReading {
    const OVER_NVLINK: u32 = 2;
    let mut statuses = Vec::new();
    for index in 0..handle.library.gpu_count()? {
        let Ok(peer) = GpuHandle::by_index(&handle.library, index) else { continue };
        if peer.raw() != handle.raw() {
            let status = read_integer!(handle, nvmlDeviceGetP2PStatus(peer.raw(), OVER_NVLINK))?;
            statuses.push((index, status));
        }
    }
    Ok(OfPeers(statuses))
}
