//! Follows the kernel log from its end. It is only ever opened for reading.

mod parse;

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::Duration;

use gpuwarden_sampler::Clock;
use nix::libc::O_NONBLOCK;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use self::parse::Parser;
use crate::xid::Report;

/// `/dev/kmsg` refuses a buffer that is shorter than its record. A longer line is cut to this.
const LINE_BYTES: usize = 16 * 1024;

/// How often a file is looked at. A device wakes us itself.
const POLL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(2);

pub(crate) enum News {
    /// Sent when it changes. The error says what failed and what to do about it.
    State(Result<(), String>),
    Xid(Report),
}

pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path)?;
    if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
}

pub(crate) fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::PermissionDenied => "Give the agent CAP_SYSLOG and leave to read it",
        _ => "Mount the host's /dev/kmsg, or correct host.kernel_log",
    }
}

/// Whatever is logged after this returns is seen.
pub(crate) fn follow(
    path: &Path,
    clock: Clock,
    tell: impl Fn(News) + Send + 'static,
) -> io::Result<()> {
    let path = path.to_owned();
    let mut opened = open_at_end(&path);
    let work = move || {
        let (mut parser, mut said) = (Parser::new(), None);
        let mut say = |state: Result<(), String>| {
            if said.replace(state.clone()).as_ref() != Some(&state) {
                tell(News::State(state));
            }
        };
        loop {
            let ended = opened.and_then(|file| {
                say(Ok(()));
                read(file, &path, clock, |line| {
                    parser.line(line).map(News::Xid).into_iter().for_each(&tell)
                })
            });
            if let Err(error) = &ended {
                say(Err(format!("cannot read {}: {error}. {}", path.display(), advice(error))));
                thread::sleep(RETRY);
            }
            // All of a file that is new is news. What we were kept from reading may be old.
            let is_new =
                ended.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::NotFound);
            opened = if is_new && path.is_file() { open(&path) } else { open_at_end(&path) };
        }
    };
    thread::Builder::new().name("kernel-log".into()).spawn(work).map(drop)
}

fn open_at_end(path: &Path) -> io::Result<File> {
    let mut file = open(path)?;
    if !file.metadata()?.file_type().is_fifo() {
        file.seek(SeekFrom::End(0))?;
    }
    Ok(file)
}

/// Returns when the file has been replaced or cut short.
fn read(file: File, path: &Path, clock: Clock, mut each: impl FnMut(&str)) -> io::Result<()> {
    let (mut reader, mut line) = (BufReader::with_capacity(LINE_BYTES, &file), Vec::new());
    let mut replaced = false;
    loop {
        match reader.fill_buf() {
            Ok([]) if replaced => return Ok(()),
            Ok([]) => {
                let now = clock.now();
                thread::sleep(Clock::next_deadline(now, POLL) - now);
                replaced = is_replaced(&file, path)?;
            }
            Ok(bytes) => {
                for part in bytes.split_inclusive(|&byte| byte == b'\n') {
                    line.extend(part.iter().take(LINE_BYTES - line.len()));
                    if part.ends_with(b"\n") {
                        each(String::from_utf8_lossy(&line).trim_end());
                        line.clear();
                    }
                }
                let taken = bytes.len();
                reader.consume(taken);
            }
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock => {
                    let _ = poll(
                        &mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)],
                        PollTimeout::NONE,
                    );
                }
                // A broken pipe means that the kernel has overwritten records before we read them.
                ErrorKind::Interrupted | ErrorKind::BrokenPipe => {}
                _ => return Err(error),
            },
        }
    }
}

fn is_replaced(mut file: &File, path: &Path) -> io::Result<bool> {
    let ours = file.metadata()?;
    // Between the two steps of a rotation there is no file, and the old one may still grow.
    let moved =
        path.metadata().is_ok_and(|named| (named.dev(), named.ino()) != (ours.dev(), ours.ino()));
    Ok(moved || (ours.is_file() && ours.len() < file.stream_position()?))
}
