//! Finds the node from inside the process that has loaded the library, and makes calls hang.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use crate::cell::SharedU64;
use crate::node::{FakeDriverState, STATE_FILE};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

static HUNG_CALLS: AtomicU32 = AtomicU32::new(0);

/// This simulates a library whose destructor needs a lock that a stuck call holds. A program that
/// leaves through `exit` while a call hangs will hang too.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = wait_for_hung_calls;

extern "C" fn wait_for_hung_calls() {
    while hung_calls() > 0 {
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// The node in the state file beside this library.
pub(crate) fn node() -> &'static FakeDriverState {
    static NODE: OnceLock<&FakeDriverState> = OnceLock::new();
    NODE.get_or_init(|| {
        // SAFETY: zeroes are a valid `Dl_info`. The address is inside this library, so `dladdr`
        // succeeds and leaves the path that it was loaded by.
        let library = unsafe {
            let mut info = std::mem::zeroed();
            libc::dladdr(node as *const _, &mut info);
            CStr::from_ptr(info.dli_fname)
        };
        let state = Path::new(OsStr::from_bytes(library.to_bytes())).with_file_name(STATE_FILE);
        FakeDriverState::map(&state).expect("the state file beside the fake library")
    })
}

/// How many calls of this process are hanging now.
pub(crate) fn hung_calls() -> u32 {
    HUNG_CALLS.load(SeqCst)
}

/// A call that finds the cell at 1 does not return until it is 0.
pub(crate) fn hang_if(hung: &SharedU64) {
    if hung.get() == 1 {
        HUNG_CALLS.fetch_add(1, SeqCst);
        while hung.get() != 0 {
            std::thread::sleep(POLL_INTERVAL);
        }
        HUNG_CALLS.fetch_sub(1, SeqCst);
    }
}
