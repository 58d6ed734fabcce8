//! The loaded library, the two ways to call it, and what its return codes mean.

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use gpuwarden_sampler::{Unknown, watch_call};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings as sys;

use super::version::Version;
use crate::loader;

/// The unversioned name exists only where the development package is installed.
const FILE_NAME: &str = "libnvidia-ml.so.1";

pub(super) const NOT_FOUND: Unknown = Unknown::Error(sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND);

/// Calls a function through the raw bindings. A symbol that the library lacks is unsupported.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        match &$library.nvml.lib().$function {
            Ok(function) => $crate::nvml::library::status(
                gpuwarden_sampler::watch_call(&stringify!($function), || function($($argument),*)),
            ),
            Err(_) => Err(gpuwarden_sampler::Unknown::Unsupported),
        }
    };
}
pub(super) use call;

/// Calls the wrapper. `name` is the NVML function that the wrapper calls in turn.
pub(super) fn call_wrapper<T>(
    name: &'static &'static str,
    call: impl FnOnce() -> Result<T, NvmlError>,
) -> Result<T, Unknown> {
    watch_call(name, call).map_err(cause_of_error)
}

/// An empty name or version is no answer.
pub(super) fn non_empty(text: String) -> Result<String, Unknown> {
    if text.is_empty() { Err(Unknown::OutOfRange) } else { Ok(text) }
}

/// The header's `NVML_STRUCT_VERSION`.
pub(super) const fn struct_version<T>(version: u32) -> u32 {
    size_of::<T>() as u32 | version << 24
}

pub(super) fn status(code: sys::nvmlReturn_t) -> Result<(), Unknown> {
    if code == sys::nvmlReturn_enum_NVML_SUCCESS { Ok(()) } else { Err(cause_of_code(code)) }
}

fn cause_of_code(code: sys::nvmlReturn_t) -> Unknown {
    match code {
        // An older driver answers "invalid" to a field, a sensor or a struct that it does not know.
        sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED
        | sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT
        | sys::nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND
        | sys::nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH
        | sys::nvmlReturn_enum_NVML_ERROR_VGPU_ECC_NOT_SUPPORTED
        | sys::nvmlReturn_enum_NVML_ERROR_DEPRECATED => Unknown::Unsupported,
        // The second is a device cgroup's refusal.
        sys::nvmlReturn_enum_NVML_ERROR_NO_PERMISSION
        | sys::nvmlReturn_enum_NVML_ERROR_OPERATING_SYSTEM => Unknown::Denied,
        sys::nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST => Unknown::Lost,
        sys::nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED => Unknown::ResetRequired,
        sys::nvmlReturn_enum_NVML_ERROR_UNINITIALIZED
        | sys::nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED => Unknown::DriverGone,
        other => Unknown::Error(other),
    }
}

fn cause_of_error(error: NvmlError) -> Unknown {
    match error {
        NvmlError::FailedToLoadSymbol(_) => Unknown::Unsupported,
        NvmlError::Utf8Error(_) => Unknown::OutOfRange,
        other => cause_of_code(other.into()),
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum NvmlStartError {
    #[error(
        "cannot load NVML: {0}. Install the NVIDIA driver, or add the folder that holds \
         {FILE_NAME} to LD_LIBRARY_PATH"
    )]
    Load(#[from] libloading::Error),
    #[error(
        "cannot start NVML: the NVIDIA kernel driver is not loaded. Load it with `modprobe nvidia`"
    )]
    NoKernelDriver,
    #[error("cannot start NVML: permission denied. Give the agent access to /dev/nvidia*")]
    Denied,
    #[error(
        "cannot start NVML: the library and the kernel module differ in version. Reload the \
         module, or reboot"
    )]
    VersionMismatch,
    #[error("cannot start NVML: {0}. See whether nvidia-smi works")]
    Other(Unknown),
}

impl From<Unknown> for NvmlStartError {
    fn from(cause: Unknown) -> Self {
        if cause == Unknown::DriverGone {
            Self::NoKernelDriver
        } else if cause == Unknown::Denied {
            Self::Denied
        } else if cause == Unknown::Error(sys::nvmlReturn_enum_NVML_ERROR_LIB_RM_VERSION_MISMATCH) {
            Self::VersionMismatch
        } else {
            Self::Other(cause)
        }
    }
}

/// NVML, started. Every handle holds a reference, so it shuts down only when no call is under way.
pub(super) struct Library {
    pub(super) nvml: ManuallyDrop<Box<Nvml>>,
    pub(super) driver_version: Option<String>,
    /// Whether DCGM is the main source.
    pub(super) is_supplement: bool,
    pub(super) unrepairable_call: Option<UnrepairableCall>,
}

/// The outer error says that this file is no use. The inner says that no other would do better.
fn load_and_start(path: &Path) -> Result<Result<Box<Nvml>, Unknown>, libloading::Error> {
    match watch_call(&"nvmlInit_v2", || Nvml::builder().lib_path(path.as_os_str()).init()) {
        Ok(nvml) => Ok(Ok(Box::new(nvml))),
        Err(NvmlError::LibloadingError(error)) => Err(error),
        Err(error) => Ok(Err(cause_of_error(error))),
    }
}

impl Library {
    /// With no `path`, the library is looked for in the usual places and under `roots`.
    pub(super) fn start(
        path: Option<&Path>,
        roots: &[PathBuf],
        is_supplement: bool,
    ) -> Result<Self, NvmlStartError> {
        let started = match path {
            Some(path) => load_and_start(path)?,
            None => loader::load(&[FILE_NAME], roots, load_and_start)?,
        };
        let nvml = started?;
        let version = call_wrapper(&"nvmlSystemGetDriverVersion", || nvml.sys_driver_version());
        Ok(Self {
            driver_version: version.and_then(non_empty).ok(),
            is_supplement,
            unrepairable_call: UnrepairableCall::find(nvml.lib()),
            nvml: ManuallyDrop::new(nvml),
        })
    }

    pub(super) fn version(&self) -> Option<Version> {
        Version::parse(self.driver_version.as_deref()?)
    }

    pub(super) fn gpu_count(&self) -> Result<u32, Unknown> {
        call_wrapper(&"nvmlDeviceGetCount_v2", || self.nvml.device_count())
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // The wrapper shuts down as it is dropped, and that can hang like any other call.
        // SAFETY: the field is not used again.
        watch_call(&"nvmlShutdown", || unsafe { ManuallyDrop::drop(&mut self.nvml) });
    }
}

/// A function that is newer than the bindings. It has had two forms: with a version before the flag,
/// and without.
pub(super) struct UnrepairableCall {
    pub(super) function:
        unsafe extern "C" fn(sys::nvmlDevice_t, *mut [u32; 2]) -> sys::nvmlReturn_t,
    pub(super) has_version: bool,
}

impl UnrepairableCall {
    fn find(bindings: &sys::NvmlLib) -> Option<Self> {
        let find = |name: &[u8], has_version| {
            // SAFETY: either form takes a handle and a struct of at most two words.
            let symbol = unsafe { bindings.__library.get(name) }.ok()?;
            Some(Self { function: *symbol, has_version })
        };
        find(b"nvmlDeviceGetUnrepairableMemoryFlag_v1\0", false)
            .or_else(|| find(b"nvmlDeviceGetUnrepairableMemoryFlag\0", true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_means_the_same_through_the_wrapper() {
        for code in (1..40).chain([sys::nvmlReturn_enum_NVML_ERROR_UNKNOWN]) {
            assert_eq!(cause_of_error(code.into()), cause_of_code(code));
        }
    }
}
