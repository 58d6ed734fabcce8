//! NVML's events: one set, which each GPU joins when it is opened, and one thread waits on.
//!
//! The wrapper frees the whole set when one GPU fails to join, and drops the newer kinds of event.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpuwarden_sampler::{DriverEvent, Unknown};
use nvml_wrapper_sys::bindings as sys;

use super::handle::{GpuHandle, read_integer};
use super::library::{Library, call};

const XID: u64 = 0x8;
const MIG_CHANGE: u64 = 0x100;
const RECOVERY_ACTION: u64 = 0x8000;

pub(super) struct EventSet {
    library: Arc<Library>,
    set: sys::nvmlEventSet_t,
    /// Never held during a call.
    gpus: Mutex<Vec<RegisteredGpu>>,
}

// SAFETY: NVML is thread-safe, and only it looks behind the pointer.
unsafe impl Send for EventSet {}
// SAFETY: the same.
unsafe impl Sync for EventSet {}

#[derive(Clone, PartialEq)]
struct RegisteredGpu {
    handle_address: usize,
    uuid: Arc<str>,
}

impl EventSet {
    pub(super) fn create(library: &Arc<Library>) -> Option<Self> {
        let mut set = std::ptr::null_mut();
        // SAFETY: the pointer is to a local of the declared type.
        unsafe { call!(library, nvmlEventSetCreate(&mut set)) }.ok()?;
        Some(Self { library: library.clone(), set, gpus: Mutex::default() })
    }

    fn gpus(&self) -> MutexGuard<'_, Vec<RegisteredGpu>> {
        self.gpus.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A failure is not reported, because the kernel log still tells of the GPU's faults.
    pub(super) fn register(&self, handle: &GpuHandle, uuid: &str) {
        let gpu = RegisteredGpu { handle_address: handle.raw().addr(), uuid: uuid.into() };
        if self.gpus().contains(&gpu) {
            return;
        }
        // It is listed first, since an event can come before the call returns.
        self.gpus().insert(0, gpu.clone());
        let joined = self.join(handle);
        if joined.is_err() {
            self.gpus().retain(|other| *other != gpu);
        }
    }

    fn join(&self, handle: &GpuHandle) -> Result<(), Unknown> {
        let supported = read_integer!(handle, nvmlDeviceGetSupportedEventTypes())?;
        let kinds = supported & (XID | MIG_CHANGE | RECOVERY_ACTION);
        // SAFETY: the handle and the set are live.
        unsafe { call!(self.library, nvmlDeviceRegisterEvents(handle.raw(), kinds, self.set)) }
    }

    pub(super) fn wait(&self, timeout: Duration) -> Option<DriverEvent> {
        if self.gpus().is_empty() {
            return None;
        }
        let milliseconds = timeout.as_millis() as u32;
        // SAFETY: it holds only numbers and a pointer.
        let mut event: sys::nvmlEventData_t = unsafe { std::mem::zeroed() };
        // SAFETY: the set is live, and the pointer is to a local of the declared type.
        unsafe { call!(self.library, nvmlEventSetWait_v2(self.set, &mut event, milliseconds)) }
            .ok()?;

        let gpus = self.gpus();
        let gpu = gpus.iter().find(|gpu| gpu.handle_address == event.device.addr())?;
        let uuid = gpu.uuid.clone();
        Some(match event.eventType {
            XID => DriverEvent::Fault { uuid, code: event.eventData.try_into().ok()? },
            _ => DriverEvent::Changed { uuid },
        })
    }
}

impl Drop for EventSet {
    fn drop(&mut self) {
        // SAFETY: the set is live, and nothing else can be using it.
        let _ = unsafe { call!(self.library, nvmlEventSetFree(self.set)) };
    }
}
