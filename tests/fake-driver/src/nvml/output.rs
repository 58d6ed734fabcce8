//! Writes a call's results through the pointers that the caller passed.

use std::ffi::{c_char, c_uint};

use super::call::CallResult;
use crate::code;

/// Writes `value`, and refuses a null pointer as NVML does.
///
/// # Safety
/// `to` is null or valid for a write.
pub(super) unsafe fn write_out<T>(to: *mut T, value: T) -> CallResult {
    if to.is_null() {
        return Err(code::INVALID_ARGUMENT);
    }
    // SAFETY: by this function's contract.
    unsafe { to.write(value) };
    Ok(())
}

/// Writes `text` as a C string, if it fits.
///
/// # Safety
/// `to` is valid for `length` bytes.
pub(super) unsafe fn write_text(to: *mut c_char, length: c_uint, text: &str) -> CallResult {
    if text.len() >= length as usize {
        return Err(code::INSUFFICIENT_SIZE);
    }
    // SAFETY: the text and its terminator fit, as just checked.
    unsafe {
        to.copy_from(text.as_ptr().cast(), text.len());
        write_out(to.add(text.len()), 0)
    }
}
