//! Sessions, handles, and what each GPU is.

use std::ffi::{c_char, c_uint};

use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlPciInfo_t};

use crate::call::{Answer, check, gpu, handle, index, initialized, node, put, put_text};
use crate::{Node, code};

fn init() -> Answer {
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
        let [major, minor, patch] = initialized()?.driver_version();
        put_text(to, length, &format!("{major}.{minor}.{patch:02}"))
    }

    fn nvmlDeviceGetCount_v2(to: *mut c_uint) {
        put(to, initialized()?.gpu_count.get() as c_uint)
    }

    fn nvmlDeviceGetHandleByIndex_v2(number: c_uint, to: *mut nvmlDevice_t) {
        gpu(handle(number as usize))?;
        put(to, handle(number as usize))
    }

    fn nvmlDeviceGetIndex(device: nvmlDevice_t, to: *mut c_uint) {
        gpu(device)?;
        put(to, index(device) as c_uint)
    }

    fn nvmlDeviceGetMinorNumber(device: nvmlDevice_t, to: *mut c_uint) {
        put(to, gpu(device)?.minor.get() as c_uint)
    }

    fn nvmlDeviceGetUUID(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        gpu(device)?;
        put_text(to, length, &Node::uuid(index(device)))
    }

    fn nvmlDeviceGetName(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        gpu(device)?;
        put_text(to, length, "NVIDIA H100 80GB HBM3")
    }

    fn nvmlDeviceGetSerial(device: nvmlDevice_t, to: *mut c_char, length: c_uint) {
        gpu(device)?;
        put_text(to, length, &format!("165{:010}", index(device)))
    }

    fn nvmlDeviceGetPciInfo_v3(device: nvmlDevice_t, to: *mut nvmlPciInfo_t) {
        gpu(device)?;
        let bus = 0x18 + 8 * index(device) as c_uint;
        let mut pci = nvmlPciInfo_t { bus, pciDeviceId: 0x2330_10de, ..std::mem::zeroed() };
        put_text(pci.busIdLegacy.as_mut_ptr(), 16, &format!("0000:{bus:02X}:00.0"))?;
        put_text(pci.busId.as_mut_ptr(), 32, &format!("00000000:{bus:02X}:00.0"))?;
        put(to, pci)
    }

    fn nvmlDeviceGetMigMode(device: nvmlDevice_t, current: *mut c_uint, pending: *mut c_uint) {
        gpu(device)?;
        put(current, 0).and(put(pending, 0))
    }

    fn nvmlDeviceIsMigDeviceHandle(device: nvmlDevice_t, to: *mut c_uint) {
        gpu(device)?;
        put(to, 0)
    }
}
