//! NVML's return codes. Each is named as in `nvml.h`, without `NVML_ERROR_`.

/// A return code of NVML.
pub type NvmlCode = u32;

/// The call succeeded.
pub const SUCCESS: NvmlCode = 0;
/// `nvmlInit` has not been called.
pub const UNINITIALIZED: NvmlCode = 1;
/// An argument is invalid.
pub const INVALID_ARGUMENT: NvmlCode = 2;
/// This GPU lacks the feature.
pub const NOT_SUPPORTED: NvmlCode = 3;
/// The caller lacks a privilege.
pub const NO_PERMISSION: NvmlCode = 4;
/// What was asked for does not exist.
pub const NOT_FOUND: NvmlCode = 6;
/// The caller's buffer is too small.
pub const INSUFFICIENT_SIZE: NvmlCode = 7;
/// The kernel module is not loaded.
pub const DRIVER_NOT_LOADED: NvmlCode = 9;
/// A wait ended without an event.
pub const TIMEOUT: NvmlCode = 10;
/// This version of the library lacks the function.
pub const FUNCTION_NOT_FOUND: NvmlCode = 13;
/// The GPU has fallen off the bus.
pub const GPU_IS_LOST: NvmlCode = 15;
/// The GPU cannot be used until it is reset.
pub const RESET_REQUIRED: NvmlCode = 16;
/// The library and the kernel module have different versions.
pub const LIB_RM_VERSION_MISMATCH: NvmlCode = 18;
/// A struct has a version that the library does not know.
pub const ARGUMENT_VERSION_MISMATCH: NvmlCode = 25;
/// The driver had an internal error.
pub const UNKNOWN: NvmlCode = 999;
