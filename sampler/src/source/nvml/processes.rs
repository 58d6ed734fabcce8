//! Process lists, read in one call into a buffer that suits both of NVML's record layouts.

use std::ffi::c_uint;

use nvml_wrapper_sys::bindings as sys;

use super::mig::Role;
use super::{Device, Nvml};
use crate::{ProcessList, Unknown};

const RECORD_WORDS: usize = size_of::<sys::nvmlProcessInfo_t>() / size_of::<u64>();
const LONG_RECORD_WORDS: usize = RECORD_WORDS + 1;
const MEMORY_NOT_AVAILABLE: u64 = u64::MAX;

type List = unsafe fn(
    &Nvml,
    sys::nvmlDevice_t,
    *mut c_uint,
    *mut sys::nvmlProcessInfo_t,
) -> Result<(), Unknown>;

/// In both layouts, the first word starts with the pid and the second is the memory.
pub(super) struct Records(Vec<u64>);

impl Records {
    pub(super) fn new() -> Self {
        Self(vec![0; ProcessList::CAPACITY * LONG_RECORD_WORDS])
    }
}

/// Adds one of the driver's lists to `into`, and returns its length. `list` makes the call.
pub(super) fn read(gpu: &mut Device, list: List, into: &mut ProcessList) -> Result<f64, Unknown> {
    let handles = match &gpu.mig {
        Role::Whole => std::slice::from_ref(&gpu.handle),
        Role::Instance { handles, .. } => handles,
        // Its processes are its instances', and only root could list them here.
        Role::Divided(_) => return Err(Unknown::Unsupported),
    };
    let long = gpu.version.is_some_and(|version| version.has_long_process_records());
    let words = if long { LONG_RECORD_WORDS } else { RECORD_WORDS };
    let mut total = 0.0;
    for &handle in handles {
        let mut count = ProcessList::CAPACITY as c_uint;
        // SAFETY: the handle is live, and the buffer is aligned for, and holds, `count` records
        // of the longer layout.
        unsafe { list(&gpu.nvml, handle, &mut count, gpu.records.0.as_mut_ptr().cast()) }?;
        for record in gpu.records.0.chunks_exact(words).take(count as usize) {
            let [a, b, c, d, ..] = record[0].to_ne_bytes();
            let memory_bytes = Some(record[1]).filter(|&bytes| bytes != MEMORY_NOT_AVAILABLE);
            into.add(u32::from_ne_bytes([a, b, c, d]), memory_bytes)?;
        }
        total += f64::from(count);
    }
    Ok(total)
}
