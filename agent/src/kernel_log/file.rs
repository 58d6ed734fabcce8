//! Opens the kernel log, which is a device or a file, and reads its lines as they come.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::Duration;

use gpuwarden_sampler::{Clock, XidReport};
use nix::libc::O_NONBLOCK;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// `/dev/kmsg` refuses a buffer that is shorter than its record. A longer line is cut to this.
pub(super) const LINE_BYTES: usize = 16 * 1024;

/// This much of a line is kept for the recording of an incident.
const RECORDED_BYTES: usize = 512;

/// How often a file is checked for new lines. A device wakes its reader.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path)?;
    if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
}

/// What the operator should do about a log that cannot be read.
pub(crate) fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::PermissionDenied => {
            "Give the agent CAP_SYSLOG and permission to read it. A pod must be privileged"
        }
        _ => "Mount the host's /dev/kmsg, or correct host.kernel_log",
    }
}

/// Adds the start of the line to the report that was found in it.
pub(super) fn with_line(report: XidReport, line: &str) -> XidReport {
    let start = &line[..line.floor_char_boundary(RECORDED_BYTES)];
    XidReport { line: Some(start.into()), ..report }
}

/// Calls `on_line` with each line and the number of bytes that it takes in the file. Returns when
/// the file has been replaced or cut short.
pub(super) fn read_lines(
    file: &File,
    path: &Path,
    clock: Clock,
    mut on_line: impl FnMut(&str, u64),
) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(LINE_BYTES, file);
    let mut line = Vec::new();
    let mut length = 0;
    let mut was_replaced = false;
    loop {
        match reader.fill_buf() {
            Ok([]) if was_replaced => return Ok(()),
            Ok([]) => {
                let now = clock.now();
                thread::sleep(Clock::next_deadline(now, POLL_INTERVAL) - now);
                was_replaced = is_replaced(file, path)?;
            }
            Ok(bytes) => {
                for part in bytes.split_inclusive(|&byte| byte == b'\n') {
                    line.extend(part.iter().take(LINE_BYTES - line.len()));
                    length += part.len() as u64;
                    if part.ends_with(b"\n") {
                        on_line(String::from_utf8_lossy(&line).trim_end(), length);
                        line.clear();
                        length = 0;
                    }
                }
                let taken = bytes.len();
                reader.consume(taken);
            }
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock => wait_until_readable(file),
                // A broken pipe means that the kernel has overwritten records before we read them.
                ErrorKind::Interrupted | ErrorKind::BrokenPipe => {}
                _ => return Err(error),
            },
        }
    }
}

fn wait_until_readable(file: &File) {
    // The next read reports whatever is wrong with the file.
    let _ = poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
}

fn is_replaced(mut file: &File, path: &Path) -> io::Result<bool> {
    let opened = file.metadata()?;
    // Between the two steps of a rotation there is no file, and the old one may still grow.
    let has_moved = path
        .metadata()
        .is_ok_and(|named| named.dev() != opened.dev() || named.ino() != opened.ino());
    Ok(has_moved || (opened.is_file() && opened.len() < file.stream_position()?))
}
