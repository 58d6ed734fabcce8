//! The calls that start and end a session, find the GPUs, and say what each one is.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_uint, c_ulong};
use std::sync::Mutex;

use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlDeviceAddressingMode_t, nvmlPciInfo_t};

use super::call::{
    CallResult, KERNEL, call_device, call_gpu, export, initialized, require_driver,
    require_struct_version,
};
use super::handle::DeviceId;
use super::output::{write_out, write_text};
use crate::code::{self, NvmlCode};
use crate::cost::CallClass;
use crate::host::{hang_if, node};
use crate::node::FakeDriverState;
use crate::profile::GpuModel;

const H100_PCI_DEVICE_ID: c_uint = 0x2330_10de;

/// The memory of a GB200 is itself a NUMA node.
const GB200_MEMORY_NUMA_NODE: c_uint = 2;

const ADDRESSING_MODE_HMM: c_uint = 1;
const ADDRESSING_MODE_ATS: c_uint = 2;

/// What the library remembers until this process has shut it down as often as it has started it.
struct LibraryState {
    sessions: u32,
    /// How the first request for each GPU's UUID ended, by the GPU's position.
    uuid_results: BTreeMap<usize, CallResult>,
}

static LIBRARY_STATE: Mutex<LibraryState> =
    Mutex::new(LibraryState { sessions: 0, uuid_results: BTreeMap::new() });

fn init() -> CallResult {
    hang_if(&node().init_hung);
    node().error.injected_error()?;
    node().sessions.add(1);
    LIBRARY_STATE.lock().unwrap().sessions += 1;
    Ok(())
}

fn shut_down() -> CallResult {
    let mut state = LIBRARY_STATE.lock().unwrap();
    state.sessions = state.sessions.checked_sub(1).ok_or(code::UNINITIALIZED)?;
    if state.sessions == 0 {
        state.uuid_results.clear();
    }
    node().sessions.subtract(1);
    Ok(())
}

/// The library asks the driver only once for a GPU, and remembers a failure as well as a success.
fn uuid(device: nvmlDevice_t) -> Result<String, NvmlCode> {
    let id = DeviceId::from_handle(device);
    if id.mig_index.is_some() {
        let mig_device = call_device(device, KERNEL)?.mig_device.ok_or(code::INVALID_ARGUMENT)?;
        return Ok(mig_device.uuid());
    }

    // The lock is not held during the call, which may hang.
    let earlier_result = LIBRARY_STATE.lock().unwrap().uuid_results.get(&id.gpu_position).copied();
    if let Some(result) = earlier_result {
        call_gpu(device, CallClass::Library)?;
        result?;
    } else {
        let result = call_gpu(device, KERNEL).map(drop);
        LIBRARY_STATE.lock().unwrap().uuid_results.insert(id.gpu_position, result);
        result?;
    }
    Ok(FakeDriverState::uuid(id.gpu_position))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(_: c_uint) -> *const c_char {
    c"error from the fake driver".as_ptr()
}

export! {
    fn nvmlInit_v2() {
        init()
    }

    fn nvmlInitWithFlags(_flags: c_uint) {
        init()
    }

    fn nvmlShutdown() {
        shut_down()
    }

    fn nvmlSystemGetDriverVersion(to: *mut c_char, length: c_uint) {
        write_text(to, length, &initialized()?.driver_version_text())
    }

    fn nvmlDeviceGetCount_v2(to: *mut c_uint) {
        write_out(to, initialized()?.listed_positions().len() as c_uint)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, to: *mut nvmlDevice_t) {
        let positions = initialized()?.listed_positions();
        let position = *positions.get(index as usize).ok_or(code::INVALID_ARGUMENT)?;
        let device = DeviceId::whole_gpu(position).to_handle();
        match call_gpu(device, KERNEL) {
            Err(code @ (code::NO_PERMISSION | code::GPU_IS_LOST)) => Err(code),
            // Any other fault first shows when the GPU is asked what it is.
            _ => write_out(to, device),
        }
    }

    fn nvmlDeviceGetIndex(device: nvmlDevice_t, to: *mut c_uint) {
        call_gpu(device, CallClass::Library)?;
        let position = DeviceId::from_handle(device).gpu_position;
        write_out(to, node().driver_index(position).ok_or(code::GPU_IS_LOST)? as c_uint)
    }

    fn nvmlDeviceGetArchitecture(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_gpu(device, KERNEL)?.profile().specification().architecture)
    }

    fn nvmlDeviceGetMinorNumber(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_gpu(device, KERNEL)?.minor.get() as c_uint)
    }

    fn nvmlDeviceGetUUID(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        write_text(to, length, &uuid(device)?)
    }

    fn nvmlDeviceGetName(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        let called = call_device(device, KERNEL)?;
        let mut name = called.gpu.profile().name().to_owned();
        if let Some(mig_device) = called.mig_device {
            name += &format!(" MIG {}", mig_device.profile_name());
        }
        write_text(to, length, &name)
    }

    fn nvmlDeviceGetSerial(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        call_gpu(device, KERNEL)?;
        write_text(to, length, &FakeDriverState::serial(DeviceId::from_handle(device).gpu_position))
    }

    fn nvmlDeviceGetPciInfo_v3(device: nvmlDevice_t, to: *mut nvmlPciInfo_t) {
        let bus = call_gpu(device, KERNEL)?.pci_bus();
        let mut pci = nvmlPciInfo_t { bus, pciDeviceId: H100_PCI_DEVICE_ID, ..std::mem::zeroed() };
        write_text(pci.busIdLegacy.as_mut_ptr(), 16, &format!("0000:{bus:02X}:00.0"))?;
        write_text(pci.busId.as_mut_ptr(), 32, &format!("00000000:{bus:02X}:00.0"))?;
        write_out(to, pci)
    }

    fn nvmlDeviceGetVirtualizationMode(device: nvmlDevice_t, to: *mut c_uint) {
        write_out(to, call_gpu(device, KERNEL)?.virtualization_mode.get() as c_uint)
    }

    fn nvmlDeviceGetMemoryAffinity(
        device: nvmlDevice_t,
        words: c_uint,
        to: *mut c_ulong,
        _scope: c_uint,
    ) {
        let numa_node = call_gpu(device, KERNEL)?.numa_node.get() as usize;
        for word in 0..words as usize {
            let mask = if word == numa_node / 64 { 1 << (numa_node % 64) } else { 0 };
            write_out(to.add(word), mask)?;
        }
        Ok(())
    }

    fn nvmlDeviceGetNumaNodeId(device: nvmlDevice_t, to: *mut c_uint) {
        require_driver(550)?;
        if call_gpu(device, KERNEL)?.profile() != GpuModel::Gb200 {
            return Err(code::NOT_SUPPORTED);
        }
        write_out(to, GB200_MEMORY_NUMA_NODE)
    }

    fn nvmlDeviceGetAddressingMode(device: nvmlDevice_t, to: *mut nvmlDeviceAddressingMode_t) {
        require_driver(580)?;
        require_struct_version::<nvmlDeviceAddressingMode_t>((*to).version, 1)?;
        let is_gb200 = call_gpu(device, KERNEL)?.profile() == GpuModel::Gb200;
        let mode = if is_gb200 { ADDRESSING_MODE_ATS } else { ADDRESSING_MODE_HMM };
        write_out(&raw mut (*to).value, mode)
    }
}
