//! A number in the memory that the test and the library share.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::code::NvmlCode;

/// An atomic number that both the test and the library can read and write.
#[repr(transparent)]
pub struct SharedU64(AtomicU64);

impl SharedU64 {
    /// Reads the number.
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    /// Replaces the number.
    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Adds to the number.
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, SeqCst);
    }

    pub(crate) fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, SeqCst);
    }

    /// Treats the cell as an injected error: zero is success, and anything else is NVML's code.
    pub(crate) fn injected_error(&self) -> Result<(), NvmlCode> {
        match self.get() {
            0 => Ok(()),
            code => Err(code as NvmlCode),
        }
    }

    /// If the cell holds `value`, sleeps until `wake` is called or the timeout passes. A futex lets
    /// the caller sleep as it would in the real driver, without polling.
    pub(crate) fn wait(&self, value: u64, timeout: Duration) {
        let time = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        };
        // SAFETY: the pointers are to the cell's low half and to a local of the declared type.
        unsafe {
            libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAIT, value as u32, &time)
        };
    }

    pub(crate) fn wake(&self) {
        // SAFETY: the pointer is to the cell's low half.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}
