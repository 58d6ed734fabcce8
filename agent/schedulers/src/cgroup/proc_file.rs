//! Reads the text files of a process in `/proc`.

use std::io::Read;

use nix::errno::Errno;
use procfs::process::Process;
use procfs::{ProcError, ProcResult};

const MAX_BYTES: u64 = 1 << 20;

/// procfs's parsers for these files refuse names that are not UTF-8, which any user can choose.
pub(super) fn read(process: &Process, name: &str) -> ProcResult<String> {
    let mut bytes = Vec::with_capacity(2048);
    let mut file = process.open_relative(name)?.take(MAX_BYTES);
    file.read_to_end(&mut bytes).map_err(|error| {
        let has_ended = error.raw_os_error() == Some(Errno::ESRCH as i32);
        if has_ended { ProcError::NotFound(None) } else { error.into() }
    })?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
