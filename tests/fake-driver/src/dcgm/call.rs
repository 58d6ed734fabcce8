//! DCGM's return codes, and the macro that defines an entry point.

/// The return codes other than success. Each is named after its `DCGM_ST_` constant.
#[derive(Clone, Copy)]
pub(super) enum DcgmStatus {
    BadParameter = -1,
    NotConfigured = -5,
    InitError = -7,
    Uninitialized = -10,
    VersionMismatch = -12,
    UnknownField = -13,
    NotWatched = -16,
    ConnectionNotValid = -21,
    MaxLimit = -24,
    DuplicateKey = -26,
    InUse = -34,
    ProfilingNotSupported = -36,
}

/// Defines DCGM entry points. Each body returns a `Result<(), DcgmStatus>`, and may use the pointer
/// arguments, which `dcgm_agent.h` obliges the caller to make valid.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            #[allow(unused_unsafe)]
            // SAFETY: the caller passes pointers that are valid as `dcgm_agent.h` describes them.
            let body = || -> Result<(), $crate::dcgm::call::DcgmStatus> { unsafe { $body } };
            match body() {
                Ok(()) => 0,
                Err(status) => status as i32,
            }
        }
    )*};
}
pub(super) use export;

/// Copies `bytes` into the caller's struct, starting at `offset`.
pub(super) fn write_at(to: &mut [u8], offset: usize, bytes: &[u8]) {
    to[offset..offset + bytes.len()].copy_from_slice(bytes);
}
