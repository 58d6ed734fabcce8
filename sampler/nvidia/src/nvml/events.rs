//! NVML's events: one set, which each GPU joins when it is opened, and one thread waits on.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nvml_wrapper_sys::bindings as sys;

use super::Nvml;
use crate::Notice;

const XID: u64 = 0x8;
const MIG_CHANGE: u64 = 0x100;
const RECOVERY_ACTION: u64 = 0x8000;

pub(super) struct EventSet {
    set: sys::nvmlEventSet_t,
    /// The address of each handle in the set, with its GPU's UUID.
    gpus: Mutex<Vec<(usize, Arc<str>)>>,
}

// SAFETY: NVML is thread-safe, and only it looks behind the pointer.
unsafe impl Send for EventSet {}
// SAFETY: the same.
unsafe impl Sync for EventSet {}

impl EventSet {
    /// Never held during a call.
    fn gpus(&self) -> MutexGuard<'_, Vec<(usize, Arc<str>)>> {
        self.gpus.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn create(nvml: &Nvml) -> Option<EventSet> {
    let mut set = std::ptr::null_mut();
    // SAFETY: the pointer is to a local of the declared type.
    unsafe { call!(nvml, nvmlEventSetCreate(&mut set)) }.ok()?;
    Some(EventSet { set, gpus: Mutex::default() })
}

pub(super) fn free(nvml: &mut Nvml) {
    if let Some(events) = nvml.events.take() {
        // SAFETY: the set is live, and nothing else can be using it.
        let _ = unsafe { call!(nvml, nvmlEventSetFree(events.set)) };
    }
}

/// A GPU that cannot join still has the kernel log. So have the others, should its failure spoil the set.
pub(super) fn register(nvml: &Nvml, handle: sys::nvmlDevice_t, uuid: &str) {
    let Some(events) = &nvml.events else { return };
    let member = (handle.addr(), uuid.into());
    if events.gpus().contains(&member) {
        return;
    }
    // Listed first, since an event can come before the call returns.
    events.gpus().insert(0, member.clone());
    let mut supported = 0;
    // SAFETY: the handle and the set are live, and the pointer is to a local of the declared type.
    let joined = unsafe {
        call!(nvml, nvmlDeviceGetSupportedEventTypes(handle, &mut supported)).and_then(|()| {
            let kinds = supported & (XID | MIG_CHANGE | RECOVERY_ACTION);
            call!(nvml, nvmlDeviceRegisterEvents(handle, kinds, events.set))
        })
    };
    if joined.is_err() {
        events.gpus().retain(|other| *other != member);
    }
}

pub(super) fn next(nvml: &Nvml, patience: Duration) -> Option<Notice> {
    let events = nvml.events.as_ref().filter(|events| !events.gpus().is_empty())?;
    let milliseconds = patience.as_millis() as u32;
    // SAFETY: the set is live, zeroes are a valid event, and the pointer is to that local.
    let event = unsafe {
        let mut event: sys::nvmlEventData_t = std::mem::zeroed();
        call!(nvml, nvmlEventSetWait_v2(events.set, &mut event, milliseconds)).ok()?;
        event
    };
    let uuid = events.gpus().iter().find(|(own, _)| *own == event.device.addr())?.1.clone();
    Some(match event.eventType {
        XID => Notice::Xid { uuid, code: event.eventData.try_into().ok()? },
        _ => Notice::GpuChanged { uuid },
    })
}
