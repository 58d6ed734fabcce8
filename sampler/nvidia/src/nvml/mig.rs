//! MIG: the mode, the layout, and a device for each GPU instance.
//!
//! NVML has a handle for each compute instance. Those of one GPU instance share its memory and
//! its profiling counters, so they are one device here.

use std::ffi::c_char;
use std::hash::{DefaultHasher, Hash, Hasher};

use gpuwarden_sampler::{MigInfo, OpenedInstance, Signal, SignalSet, TickOutput, Unknown};
use nvml_wrapper_sys::bindings as sys;

use super::handle::{GpuHandle, read_integer};
use super::library::{NOT_FOUND, call};
use super::state::{ComputeInstance, ComputeInstances, MAX_COMPUTE_INSTANCES, MigRole, NvmlDevice};
use crate::codes::mig_profile;

const UUID_LENGTH: u32 = sys::NVML_DEVICE_UUID_V2_BUFFER_SIZE;

pub(super) fn read_layout(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let mode =
        gpu.handle.ask(&"nvmlDeviceGetMigMode", |gpu| gpu.mig_mode()).map(|mode| mode.current);
    output.readings.set(Signal::MigMode, mode.map(f64::from));

    let mut fingerprint = DefaultHasher::new();
    let count = match mode {
        Ok(sys::NVML_DEVICE_MIG_ENABLE) => update_instances(gpu, &mut fingerprint),
        Ok(_) | Err(Unknown::Unsupported) => {
            gpu.mig = MigRole::Whole;
            mode.map(|_| 0.0)
        }
        Err(cause) => Err(cause),
    };
    if count.is_ok() || mode == Err(Unknown::Unsupported) {
        output.layout = Some(fingerprint.finish());
    }
    output.readings.set(Signal::MigInstances, count);
}

/// Returns the number of GPU instances. Ids and handles are both used again, so the fingerprint
/// takes in the UUIDs.
fn update_instances(gpu: &mut NvmlDevice, fingerprint: &mut DefaultHasher) -> Result<f64, Unknown> {
    let mut parts = ComputeInstances::new();
    for slot in 0..slot_count(&gpu.handle)?.min(MAX_COMPUTE_INSTANCES as u32) {
        let handle = match gpu.handle.mig_device(slot) {
            Err(NOT_FOUND) => continue,
            answer => answer?,
        };
        let gpu_instance_id = read_integer!(handle, nvmlDeviceGetGpuInstanceId())?;
        (handle.raw(), gpu_instance_id, uuid_bytes(&handle)?).hash(fingerprint);
        parts.push(ComputeInstance { handle, gpu_instance_id });
    }

    parts.sort_unstable_by_key(|part| (part.gpu_instance_id, part.handle.raw()));
    let count = by_gpu_instance(&parts).count();
    gpu.mig = MigRole::Divided(parts);
    Ok(count as f64)
}

/// The most MIG devices that the board can have, which is also its number of compute slices.
fn slot_count(board: &GpuHandle) -> Result<u32, Unknown> {
    board.ask(&"nvmlDeviceGetMaxMigDeviceCount", |gpu| gpu.mig_device_count())
}

/// The UUID, read with no allocation.
fn uuid_bytes(handle: &GpuHandle) -> Result<[c_char; UUID_LENGTH as usize], Unknown> {
    let mut uuid = [0; _];
    // SAFETY: the handle is live, and the buffer has that length.
    unsafe {
        call!(handle.library, nvmlDeviceGetUUID(handle.raw(), uuid.as_mut_ptr(), UUID_LENGTH))
    }?;
    Ok(uuid)
}

fn by_gpu_instance(parts: &[ComputeInstance]) -> impl Iterator<Item = &[ComputeInstance]> {
    parts.chunk_by(|left, right| left.gpu_instance_id == right.gpu_instance_id)
}

pub(super) fn open_instances(board: &NvmlDevice) -> Result<Vec<OpenedInstance>, Unknown> {
    let MigRole::Divided(parts) = &board.mig else { return Ok(Vec::new()) };
    by_gpu_instance(parts).map(|parts| open_instance(board, parts)).collect()
}

fn open_instance(board: &NvmlDevice, parts: &[ComputeInstance]) -> Result<OpenedInstance, Unknown> {
    let first = &parts[0];
    let name = first.handle.name();
    let attributes = first.handle.ask(&"nvmlDeviceGetAttributes_v2", |gpu| gpu.attributes());
    let info = MigInfo {
        id: first.gpu_instance_id,
        profile: name.ok().and_then(|name| mig_profile(&name)),
        slices: attributes.map(|attributes| attributes.gpu_instance_slice_count).ok(),
        board_slices: slot_count(&board.handle).ok(),
        uuids: parts.iter().map(|part| part.handle.uuid()).collect::<Result<_, _>>()?,
    };
    Ok(OpenedInstance { info, device: Box::new(board.instance(first)) })
}
