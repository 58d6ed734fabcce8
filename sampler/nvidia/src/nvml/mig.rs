//! MIG: the mode, the layout, and a device for each GPU instance.
//!
//! NVML has a handle for each compute instance. Those of one GPU instance share its memory and
//! its profiling counters, so they are one device here.

use std::hash::{DefaultHasher, Hash, Hasher};

use arrayvec::ArrayVec;
use nvml_wrapper_sys::bindings as sys;

use super::{Device, text};
use crate::identity::mig_profile;
use crate::signal::{Signal, SignalSet};
use crate::source::{Harvest, Instance};
use crate::{MigInfo, Unknown};

const MAX_HANDLES: usize = 16;

pub(super) type Handles<T> = ArrayVec<T, MAX_HANDLES>;

#[expect(clippy::large_enum_variant, reason = "reading the layout must not allocate")]
pub(super) enum Role {
    Whole,
    /// A board in MIG mode, with each compute instance's handle and GPU instance id.
    Divided(Handles<(sys::nvmlDevice_t, u32)>),
    Instance {
        board: sys::nvmlDevice_t,
        id: u32,
    },
}

pub(super) fn read_layout(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let (mut mode, mut pending) = (0, 0);
    // SAFETY: the handle is live, and the pointers are to locals of the declared types.
    let done =
        unsafe { call!(gpu.nvml, nvmlDeviceGetMigMode(gpu.handle, &mut mode, &mut pending)) };
    into.readings.set(Signal::MigMode, done.map(|()| mode.into()));
    let mut fingerprint = DefaultHasher::new();
    let count = match done {
        Ok(()) if mode == sys::NVML_DEVICE_MIG_ENABLE => list(gpu, &mut fingerprint),
        Ok(()) | Err(Unknown::Unsupported) => {
            gpu.mig = Role::Whole;
            done.map(|()| 0.0)
        }
        Err(cause) => Err(cause),
    };
    if count.is_ok() || done == Err(Unknown::Unsupported) {
        into.layout = Some(fingerprint.finish());
    }
    into.readings.set(Signal::MigInstances, count);
}

/// Ids and handles are both used again, so the fingerprint takes in the UUIDs.
fn list(gpu: &mut Device, fingerprint: &mut DefaultHasher) -> Result<f64, Unknown> {
    const EMPTY: Result<(), Unknown> =
        Err(Unknown::Error(sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND));
    let (nvml, mut places, mut found) = (&gpu.nvml, 0, ArrayVec::<_, MAX_HANDLES>::new());
    // SAFETY: the handles are this library's, and the pointers are to locals of the declared
    // types and lengths.
    unsafe {
        call!(nvml, nvmlDeviceGetMaxMigDeviceCount(gpu.handle, &mut places))?;
        for place in 0..places.min(MAX_HANDLES as u32) {
            let (mut handle, mut id, mut uuid) = (std::ptr::null_mut(), 0, [0; 96]);
            match call!(nvml, nvmlDeviceGetMigDeviceHandleByIndex(gpu.handle, place, &mut handle)) {
                EMPTY => continue,
                other => other?,
            }
            call!(nvml, nvmlDeviceGetGpuInstanceId(handle, &mut id))?;
            call!(nvml, nvmlDeviceGetUUID(handle, uuid.as_mut_ptr(), 96))?;
            (handle, id, uuid).hash(fingerprint);
            found.push((handle, id));
        }
    }
    found.sort_unstable_by_key(|&(handle, id)| (id, handle));
    let instances = found.chunk_by(|a, b| a.1 == b.1).count();
    gpu.mig = Role::Divided(found);
    Ok(instances as f64)
}

pub(super) fn instances(gpu: &Device) -> Result<Vec<Instance>, Unknown> {
    let Role::Divided(found) = &gpu.mig else { return Ok(Vec::new()) };
    let open = |parts: &[(sys::nvmlDevice_t, u32)]| -> Result<Instance, Unknown> {
        let (nvml, (first, id)) = (&gpu.nvml, parts[0]);
        // SAFETY: the handles are this library's. `text` passes a buffer and its length, and
        // zeroes are valid attributes.
        let info = unsafe {
            let uuid =
                |&(handle, _): &_| text(|to, n| call!(nvml, nvmlDeviceGetUUID(handle, to, n)));
            let name = text(|to, n| call!(nvml, nvmlDeviceGetName(first, to, n)));
            let mut attributes: sys::nvmlDeviceAttributes_t = std::mem::zeroed();
            let described = call!(nvml, nvmlDeviceGetAttributes_v2(first, &mut attributes));
            let mut most = 0;
            let counted = call!(nvml, nvmlDeviceGetMaxMigDeviceCount(gpu.handle, &mut most));
            MigInfo {
                id,
                board_slices: counted.map(|()| most).ok(),
                profile: name.ok().and_then(|name| mig_profile(&name)),
                slices: described.map(|()| attributes.gpuInstanceSliceCount).ok(),
                uuids: parts.iter().map(uuid).collect::<Result<_, _>>()?,
            }
        };
        let mut device = Device::new(nvml.clone(), first, gpu.architecture);
        device.mig = Role::Instance { board: gpu.handle, id };
        Ok((info, Box::new(device)))
    };
    found.chunk_by(|a, b| a.1 == b.1).map(open).collect()
}
