//! What every entry point does first: it counts the call, finds the GPU, and hangs or fails if the
//! test has asked for that.

use std::ffi::c_uint;

use nvml_wrapper_sys::bindings::nvmlDevice_t;

use super::handle::DeviceId;
use crate::code::{self, NvmlCode};
use crate::cost::{CallClass, enter_driver, wait_if_slow};
use crate::gpu::FakeGpu;
use crate::host::node;
use crate::instance::FakeMigDevice;
use crate::node::FakeDriverState;

pub(super) type CallResult = Result<(), NvmlCode>;

pub(super) const PAGE: CallClass = CallClass::Page(1);
pub(super) const KERNEL: CallClass = CallClass::Kernel(1);
pub(super) const FIRMWARE: CallClass = CallClass::Firmware(1);
/// The corrected and the uncorrected total take four firmware calls between them.
pub(super) const ECC_TOTAL: CallClass = CallClass::Page(2);

/// Defines NVML entry points. Each body returns a `CallResult`, and may write through the pointer
/// arguments, which `nvml.h` obliges the caller to make valid.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $crate::code::NvmlCode {
            unsafe fn body($($argument: $type),*) -> $crate::nvml::call::CallResult {
                #[allow(unused_unsafe)]
                // SAFETY: the caller passes pointers that are valid as `nvml.h` describes them.
                unsafe { $body }
            }

            $crate::host::node().calls.add(1);
            // SAFETY: the caller's pointers are passed on unchanged.
            let result = unsafe { body($($argument),*) };
            result.err().unwrap_or($crate::code::SUCCESS)
        }
    )*};
}
pub(super) use export;

/// Returns the node, unless every call is to fail or `nvmlInit` has not been called.
pub(super) fn initialized() -> Result<&'static FakeDriverState, NvmlCode> {
    node().error.injected_error()?;
    if node().sessions.get() == 0 { Err(code::UNINITIALIZED) } else { Ok(node()) }
}

/// Fails as an older library does, which lacks the entry point.
pub(super) fn require_driver(major: u64) -> CallResult {
    if node().driver_major() >= major { Ok(()) } else { Err(code::FUNCTION_NOT_FOUND) }
}

pub(super) fn require_root() -> CallResult {
    if node().unprivileged.get() == 0 { Ok(()) } else { Err(code::NO_PERMISSION) }
}

/// Checks the version at the start of a versioned struct, which includes the struct's size.
pub(super) fn require_struct_version<T>(given: c_uint, version: c_uint) -> CallResult {
    let expected = size_of::<T>() as c_uint | version << 24;
    if given == expected { Ok(()) } else { Err(code::ARGUMENT_VERSION_MISMATCH) }
}

/// The GPU or the MIG device for which a call was made.
pub(super) struct CalledDevice {
    pub(super) id: DeviceId,
    pub(super) gpu: &'static FakeGpu,
    pub(super) mig_device: Option<&'static FakeMigDevice>,
}

/// Makes a call of that class, for an entry point that takes a GPU or a MIG device.
pub(super) fn call_device(
    handle: nvmlDevice_t,
    class: CallClass,
) -> Result<CalledDevice, NvmlCode> {
    let node = initialized()?;
    let id = DeviceId::from_handle(handle);
    let gpus = &node.gpus[..node.gpu_count.get() as usize];
    let gpu = gpus.get(id.gpu_position).ok_or(code::INVALID_ARGUMENT)?;

    gpu.calls.add(1);
    if gpu.unlisted.get() == 1 {
        return Err(code::GPU_IS_LOST);
    }
    wait_if_slow(gpu);
    enter_driver(gpu, class)?;

    let mig_device = match id.mig_index {
        Some(index) => Some(gpu.mig_device(index).ok_or(code::INVALID_ARGUMENT)?),
        None => None,
    };
    Ok(CalledDevice { id, gpu, mig_device })
}

/// Like `call_device`, for an entry point that takes only a whole GPU.
pub(super) fn call_gpu(
    handle: nvmlDevice_t,
    class: CallClass,
) -> Result<&'static FakeGpu, NvmlCode> {
    let called = call_device(handle, class)?;
    if called.mig_device.is_some() { Err(code::INVALID_ARGUMENT) } else { Ok(called.gpu) }
}

/// Like `call_gpu`, for an entry point that is not supported in MIG mode.
pub(super) fn call_gpu_without_mig(
    handle: nvmlDevice_t,
    class: CallClass,
) -> Result<&'static FakeGpu, NvmlCode> {
    let gpu = call_gpu(handle, class)?;
    if gpu.is_mig_enabled() { Err(code::NOT_SUPPORTED) } else { Ok(gpu) }
}
