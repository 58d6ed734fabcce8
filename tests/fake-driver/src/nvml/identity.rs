//! Sessions, handles, and what each GPU is.

use std::ffi::{c_char, c_uint, c_ulong};

use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlDeviceAddressingMode_t, nvmlPciInfo_t};

use super::call::{
    Answer, check, device, gpu, handle, index, initialized, node, put, put_text, since_driver,
    struct_version,
};
use crate::host::hang_if;
use crate::{Node, Profile, code};

fn init() -> Answer {
    hang_if(&node().init_hung);
    check(&node().error).map(|()| node().sessions.add(1))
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
        let left = node().sessions.get().checked_sub(1).ok_or(code::UNINITIALIZED)?;
        node().sessions.set(left);
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(to: *mut c_char, length: c_uint) {
        put_text(to, length, &initialized()?.driver_version_text())
    }

    fn nvmlDeviceGetCount_v2(to: *mut c_uint) {
        put(to, initialized()?.gpu_count.get() as c_uint)
    }

    fn nvmlDeviceGetHandleByIndex_v2(number: c_uint, to: *mut nvmlDevice_t) {
        gpu(handle(number as usize, None))?;
        put(to, handle(number as usize, None))
    }

    fn nvmlDeviceGetIndex(device: nvmlDevice_t, to: *mut c_uint) {
        gpu(device)?;
        put(to, index(device) as c_uint)
    }

    fn nvmlDeviceGetMinorNumber(device: nvmlDevice_t, to: *mut c_uint) {
        put(to, gpu(device)?.minor.get() as c_uint)
    }

    fn nvmlDeviceGetUUID(own: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        put_text(to, length, &device(own)?.1.map_or_else(|| Node::uuid(index(own)), |mig| mig.uuid()))
    }

    fn nvmlDeviceGetName(own: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        let (gpu, instance) = device(own)?;
        let suffix = instance.map(|mig| format!(" MIG {}", mig.profile())).unwrap_or_default();
        put_text(to, length, &format!("{}{suffix}", gpu.profile().name()))
    }

    fn nvmlDeviceGetSerial(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        gpu(device)?;
        put_text(to, length, &Node::serial(index(device)))
    }

    fn nvmlDeviceGetPciInfo_v3(device: nvmlDevice_t, to: *mut nvmlPciInfo_t) {
        gpu(device)?;
        let bus = Node::pci_bus(index(device));
        let mut pci = nvmlPciInfo_t { bus, pciDeviceId: 0x2330_10de, ..std::mem::zeroed() };
        put_text(pci.busIdLegacy.as_mut_ptr(), 16, &format!("0000:{bus:02X}:00.0"))?;
        put_text(pci.busId.as_mut_ptr(), 32, &format!("00000000:{bus:02X}:00.0"))?;
        put(to, pci)
    }

    fn nvmlDeviceGetVirtualizationMode(device: nvmlDevice_t, to: *mut c_uint) {
        put(to, gpu(device)?.virtualization_mode.get() as c_uint)
    }

    fn nvmlDeviceGetMemoryAffinity(device: nvmlDevice_t, words: c_uint, to: *mut c_ulong, _scope: c_uint) {
        let node = gpu(device)?.numa_node.get() as usize;
        (0..words as usize).try_for_each(|word| put(to.add(word), c_ulong::from(word == node / 64) << (node % 64)))
    }

    fn nvmlDeviceGetNumaNodeId(device: nvmlDevice_t, to: *mut c_uint) {
        since_driver(550)?;
        if gpu(device)?.profile() == Profile::Gb200 { put(to, 2) } else { Err(code::NOT_SUPPORTED) }
    }

    fn nvmlDeviceGetAddressingMode(device: nvmlDevice_t, to: *mut nvmlDeviceAddressingMode_t) {
        since_driver(580)?;
        struct_version::<nvmlDeviceAddressingMode_t>((*to).version, 1)?;
        put(&raw mut (*to).value, if gpu(device)?.profile() == Profile::Gb200 { 2 } else { 1 })
    }
}
