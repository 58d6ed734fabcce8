//! Follows the kernel log from where it was left, or at first from its end, after a look at
//! what it already holds. It is only ever opened for reading.

mod earlier;
mod parse;
mod position;

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::xid::XidReport;
use gpuwarden_sampler::Clock;
use nix::libc::O_NONBLOCK;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub(crate) use self::earlier::EarlierFaults;
use self::earlier::EarlierReader;
use self::parse::Parser;
pub(crate) use self::position::KernelLogPosition;

/// `/dev/kmsg` refuses a buffer that is shorter than its record. A longer line is cut to this.
const LINE_BYTES: usize = 16 * 1024;

/// Of a line, for the flight recorder.
const KEPT_BYTES: usize = 512;

/// How often a file is looked at. A device wakes us itself.
const POLL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(2);

pub(crate) enum KernelLogEvent {
    /// Sent when it changes. The error says what failed and what to do about it.
    State(Result<(), String>),
    /// With the position after it. Where we begin comes with no Xid.
    Read(Option<XidReport>, KernelLogPosition),
    /// The driver could not start the GPU at this address.
    FailedStart(PciAddress),
    /// Sent once, if no earlier run has read the log.
    Earlier(EarlierFaults),
}

pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path)?;
    if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
}

pub(crate) fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::PermissionDenied => {
            "Give the agent CAP_SYSLOG and leave to read it. A pod must be privileged"
        }
        _ => "Mount the host's /dev/kmsg, or correct host.kernel_log",
    }
}

/// Whatever is logged after this returns is seen.
pub(crate) fn follow(
    path: &Path,
    clock: Clock,
    boot_id: String,
    saved: Option<KernelLogPosition>,
    tell: impl Fn(KernelLogEvent) + Send + 'static,
) -> io::Result<()> {
    let mut log = Log { path: path.into(), boot_id, position: saved, earlier: None };
    let mut opened = log.open();
    let work = move || {
        let (mut parser, mut said) = (Parser::new(), None);
        let mut say = |state: Result<(), String>| {
            if said.replace(state.clone()).as_ref() != Some(&state) {
                tell(KernelLogEvent::State(state));
            }
        };
        loop {
            let ended = opened.and_then(|(file, mut old)| {
                say(Ok(()));
                if let Some(faults) = log.earlier.take() {
                    tell(KernelLogEvent::Earlier(faults));
                }
                let position = log.position.get_or_insert_default();
                tell(KernelLogEvent::Read(None, position.clone()));
                read(file, &log.path, clock, |line, bytes| {
                    position.file.iter_mut().for_each(|(_, offset)| *offset += bytes);
                    let sequence = position::sequence(line);
                    if sequence.is_some() && sequence <= old {
                        return;
                    }
                    if sequence.is_some() {
                        (position.sequence, old) = (sequence, None);
                    }
                    if let Some(report) = parser.line(line) {
                        tell(KernelLogEvent::Read(Some(with_line(report, line)), position.clone()));
                    } else if let Some(address) = parser.failed_start(line) {
                        tell(KernelLogEvent::FailedStart(address));
                        tell(KernelLogEvent::Read(None, position.clone()));
                    }
                })
            });
            if let Err(error) = &ended {
                say(Err(format!("cannot read {}: {error}. {}", log.path.display(), advice(error))));
                thread::sleep(RETRY);
            }
            opened = log.open();
        }
    };
    thread::Builder::new().name("kernel-log".into()).spawn(work).map(drop)
}

fn with_line(report: XidReport, line: &str) -> XidReport {
    XidReport { line: Some(line[..line.floor_char_boundary(KEPT_BYTES)].into()), ..report }
}

struct Log {
    path: PathBuf,
    boot_id: String,
    position: Option<KernelLogPosition>,
    earlier: Option<EarlierFaults>,
}

impl Log {
    /// With the last record that has been seen before.
    fn open(&mut self) -> io::Result<(File, Option<u64>)> {
        let mut file = open(&self.path)?;
        let old = match &mut self.position {
            Some(position) => position.resume(&mut file, &self.boot_id)?,
            None => {
                let mut reader = EarlierReader::new();
                let end =
                    KernelLogPosition::at_end(&mut file, &self.boot_id, |line| reader.line(line))?;
                self.position = Some(end);
                self.earlier = Some(reader.faults);
                None
            }
        };
        Ok((file, old))
    }
}

/// Returns when the file has been replaced or cut short.
fn read(file: File, path: &Path, clock: Clock, mut each: impl FnMut(&str, u64)) -> io::Result<()> {
    let (mut reader, mut line) = (BufReader::with_capacity(LINE_BYTES, &file), Vec::new());
    let (mut replaced, mut length) = (false, 0);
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
                    length += part.len() as u64;
                    if part.ends_with(b"\n") {
                        each(
                            String::from_utf8_lossy(&line).trim_end(),
                            std::mem::take(&mut length),
                        );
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
