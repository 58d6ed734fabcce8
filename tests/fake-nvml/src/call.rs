//! What every entry point does first: find the node, count the call, hang or fail as told.

use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use nvml_wrapper_sys::bindings::nvmlDevice_t;

use crate::{Cell, Gpu, Node, STATE_FILE, code};

pub(crate) type Answer = Result<(), u32>;

static HUNG_CALLS: AtomicU32 = AtomicU32::new(0);

/// Stands for a library whose destructor needs a lock that a stuck call holds. A program that
/// leaves through `exit` while a call hangs will hang too.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn wait_for_hung_calls() {
        while HUNG_CALLS.load(SeqCst) > 0 {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    wait_for_hung_calls
};

pub(crate) fn node() -> &'static Node {
    static NODE: OnceLock<&Node> = OnceLock::new();
    NODE.get_or_init(|| {
        // SAFETY: zeroes are a valid `Dl_info`. The address is inside this library, so `dladdr`
        // succeeds and leaves the path that it was loaded by.
        let library = unsafe {
            let mut info = std::mem::zeroed();
            libc::dladdr(node as *const _, &mut info);
            CStr::from_ptr(info.dli_fname)
        };
        let state = Path::new(OsStr::from_bytes(library.to_bytes())).with_file_name(STATE_FILE);
        Node::map(&state).expect("the state file beside the fake library")
    })
}

pub(crate) fn count() {
    node().calls.add(1);
}

pub(crate) fn check(error: &Cell) -> Answer {
    match error.get() {
        0 => Ok(()),
        code => Err(code as u32),
    }
}

pub(crate) fn initialized() -> Result<&'static Node, u32> {
    check(&node().error)?;
    if node().sessions.get() == 0 { Err(code::UNINITIALIZED) } else { Ok(node()) }
}

/// Stands for an entry point that older libraries lack.
pub(crate) fn since_driver(major: u64) -> Answer {
    if node().driver_version()[0] >= major { Ok(()) } else { Err(code::FUNCTION_NOT_FOUND) }
}

pub(crate) fn handle(index: usize) -> nvmlDevice_t {
    std::ptr::without_provenance_mut(index + 1)
}

pub(crate) fn index(handle: nvmlDevice_t) -> usize {
    handle.addr().wrapping_sub(1)
}

pub(crate) fn gpu(handle: nvmlDevice_t) -> Result<&'static Gpu, u32> {
    let node = initialized()?;
    let gpus = &node.gpus[..node.gpu_count.get() as usize];
    let gpu = gpus.get(index(handle)).ok_or(code::INVALID_ARGUMENT)?;
    gpu.calls.add(1);
    if gpu.hung.get() == 1 {
        HUNG_CALLS.fetch_add(1, SeqCst);
        while gpu.hung.get() != 0 {
            std::thread::sleep(Duration::from_millis(10));
        }
        HUNG_CALLS.fetch_sub(1, SeqCst);
    }
    check(&gpu.error).map(|()| gpu)
}

/// # Safety
/// `to` is null or valid for a write.
pub(crate) unsafe fn put<T>(to: *mut T, value: T) -> Answer {
    if to.is_null() {
        return Err(code::INVALID_ARGUMENT);
    }
    // SAFETY: by this function's contract.
    unsafe { to.write(value) };
    Ok(())
}

/// # Safety
/// `to` is valid for `length` bytes.
pub(crate) unsafe fn put_text(to: *mut c_char, length: c_uint, text: &str) -> Answer {
    if text.len() >= length as usize {
        return Err(code::INSUFFICIENT_SIZE);
    }
    // SAFETY: the text and its terminator fit, as just checked.
    unsafe {
        to.copy_from(text.as_ptr().cast(), text.len());
        put(to.add(text.len()), 0)
    }
}

/// Checks the version at the start of a versioned struct.
pub(crate) fn struct_version<T>(given: c_uint, version: c_uint) -> Answer {
    let expected = size_of::<T>() as c_uint | version << 24;
    if given == expected { Ok(()) } else { Err(code::ARGUMENT_VERSION_MISMATCH) }
}
