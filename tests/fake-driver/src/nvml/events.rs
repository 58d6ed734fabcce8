//! Event sets. A set does not deliver events from before their GPU was registered in it.

use std::ffi::{c_uint, c_ulonglong};
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlEventData_t};

use super::call::{KERNEL, call_gpu, export, initialized};
use super::handle::DeviceId;
use super::output::write_out;
use crate::cell::SharedU64;
use crate::code;
use crate::host::node;
use crate::node::{MAX_GPUS, SentEvent};

const SINGLE_BIT_ECC_ERROR: u64 = 0x1;
const DOUBLE_BIT_ECC_ERROR: u64 = 0x2;
const SUPPORTED_TYPES: u64 =
    SINGLE_BIT_ECC_ERROR | DOUBLE_BIT_ECC_ERROR | SentEvent::XID | SentEvent::MIG_CHANGE;
const NO_INSTANCE: c_uint = c_uint::MAX;

struct FakeEventSet {
    /// The number of the next event that this set will look at.
    next_event: SharedU64,
    /// These are indexed by the GPU's position in the node.
    registrations: [Registration; MAX_GPUS],
}

struct Registration {
    /// A mask of event types. It is 0 for a GPU that is not registered.
    types: SharedU64,
    /// The number of the first event that was sent after the GPU was registered.
    first_event: SharedU64,
}

impl FakeEventSet {
    fn delivers(&self, event: &SentEvent, number: u64) -> bool {
        let registration = &self.registrations[event.gpu_position];
        registration.types.get() & event.kind != 0 && number >= registration.first_event.get()
    }
}

fn event_data(event: &SentEvent) -> nvmlEventData_t {
    nvmlEventData_t {
        device: DeviceId::whole_gpu(event.gpu_position).to_handle(),
        eventType: event.kind,
        eventData: event.data,
        gpuInstanceId: NO_INSTANCE,
        computeInstanceId: NO_INSTANCE,
    }
}

export! {
    fn nvmlEventSetCreate(to: *mut *mut FakeEventSet) {
        initialized()?.unfreed_objects.add(1);
        write_out(to, Box::into_raw(Box::new_zeroed().assume_init()))
    }

    fn nvmlEventSetFree(set: *mut FakeEventSet) {
        drop(Box::from_raw(set));
        node().unfreed_objects.subtract(1);
        Ok(())
    }

    fn nvmlDeviceGetSupportedEventTypes(device: nvmlDevice_t, to: *mut c_ulonglong) {
        call_gpu(device, KERNEL)?;
        write_out(to, SUPPORTED_TYPES)
    }

    fn nvmlDeviceRegisterEvents(device: nvmlDevice_t, types: c_ulonglong, set: *mut FakeEventSet) {
        call_gpu(device, KERNEL)?;
        if types & !SUPPORTED_TYPES != 0 {
            return Err(code::NOT_SUPPORTED);
        }

        let registration = &(*set).registrations[DeviceId::from_handle(device).gpu_position];
        registration.first_event.set(node().events_sent.get());
        registration.types.set(types);
        Ok(())
    }

    fn nvmlEventSetWait_v2(set: *mut FakeEventSet, to: *mut nvmlEventData_t, milliseconds: c_uint) {
        let node = initialized()?;
        let set = &*set;
        let deadline = Instant::now() + Duration::from_millis(milliseconds.into());
        loop {
            let number = set.next_event.get();
            if number == node.events_sent.get() {
                let time_left = deadline.checked_duration_since(Instant::now());
                node.events_sent.wait(number, time_left.ok_or(code::TIMEOUT)?);
                continue;
            }

            set.next_event.add(1);
            let event = node.event(number);
            if set.delivers(&event, number) {
                return write_out(to, event_data(&event));
            }
        }
    }
}
