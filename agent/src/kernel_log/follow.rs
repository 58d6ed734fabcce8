//! Follows the kernel log on a thread, from where the last run left it. A first run looks at what
//! the log already holds, and follows it from its end.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use gpuwarden_nvidia::KernelLogParser;
use gpuwarden_sampler::{Clock, PciAddress, XidReport};

use super::earlier::{EarlierFaults, EarlierFaultsReader};
use super::file::{advice, open, read_lines, with_line};
use super::position::{KernelLogPosition, sequence_number};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) enum KernelLogEvent {
    /// Sent when it changes. The error says what failed and what to do about it.
    State(Result<(), String>),
    /// The log has been read up to this position, and its last line had this Xid.
    Read(Option<XidReport>, KernelLogPosition),
    /// The driver could not start the GPU at this address.
    FailedStart(PciAddress),
    /// Sent once, if no earlier run has read the log.
    Earlier(EarlierFaults),
}

/// Starts the thread. Whatever is logged after this returns is seen.
pub(crate) fn follow(
    path: &Path,
    clock: Clock,
    boot_id: String,
    saved: Option<KernelLogPosition>,
    notify: impl Fn(KernelLogEvent) + Send + 'static,
) -> io::Result<()> {
    let mut follower = LogFollower {
        path: path.into(),
        clock,
        boot_id,
        position: saved,
        parser: KernelLogParser::default(),
        last_state: None,
        notify: Box::new(notify),
    };
    let opened = follower.open();
    thread::Builder::new().name("kernel-log".into()).spawn(move || follower.run(opened))?;
    Ok(())
}

struct LogFollower {
    path: PathBuf,
    clock: Clock,
    boot_id: String,
    /// `None` until the log has first been opened, in this run or an earlier one.
    position: Option<KernelLogPosition>,
    parser: KernelLogParser,
    last_state: Option<Result<(), String>>,
    notify: Box<dyn Fn(KernelLogEvent) + Send>,
}

struct OpenedLog {
    file: File,
    /// The records up to this one have been read before.
    last_old_record: Option<u64>,
    earlier_faults: Option<EarlierFaults>,
}

impl LogFollower {
    fn run(mut self, mut opened: io::Result<OpenedLog>) {
        loop {
            if let Err(error) = opened.and_then(|log| self.read(log)) {
                let path = self.path.display();
                self.set_state(Err(format!("cannot read {path}: {error}. {}", advice(&error))));
                thread::sleep(RETRY_INTERVAL);
            }
            opened = self.open();
        }
    }

    fn open(&mut self) -> io::Result<OpenedLog> {
        let mut file = open(&self.path)?;
        if let Some(position) = &mut self.position {
            let last_old_record = position.resume(&mut file, &self.boot_id)?;
            return Ok(OpenedLog { file, last_old_record, earlier_faults: None });
        }

        let mut reader = EarlierFaultsReader::default();
        let end =
            KernelLogPosition::at_end(&mut file, &self.boot_id, |line| reader.add_line(line))?;
        self.position = Some(end);
        Ok(OpenedLog { file, last_old_record: None, earlier_faults: Some(reader.faults) })
    }

    fn set_state(&mut self, state: Result<(), String>) {
        if self.last_state.as_ref() != Some(&state) {
            self.last_state = Some(state.clone());
            (self.notify)(KernelLogEvent::State(state));
        }
    }

    /// Returns when the file has been replaced or cut short.
    fn read(&mut self, log: OpenedLog) -> io::Result<()> {
        let OpenedLog { file, mut last_old_record, earlier_faults } = log;
        self.set_state(Ok(()));
        let notify = &self.notify;
        if let Some(faults) = earlier_faults {
            notify(KernelLogEvent::Earlier(faults));
        }
        let position = self.position.get_or_insert_default();
        notify(KernelLogEvent::Read(None, position.clone()));

        read_lines(&file, &self.path, self.clock, |line, length| {
            if let Some((_, offset)) = &mut position.file {
                *offset += length;
            }
            if let Some(number) = sequence_number(line) {
                if last_old_record.is_some_and(|last_old| number <= last_old) {
                    return;
                }
                position.sequence = Some(number);
                last_old_record = None;
            }

            if let Some(report) = self.parser.parse_line(line) {
                notify(KernelLogEvent::Read(Some(with_line(report, line)), position.clone()));
            } else if let Some(address) = self.parser.failed_start(line) {
                notify(KernelLogEvent::FailedStart(address));
                notify(KernelLogEvent::Read(None, position.clone()));
            }
        })
    }
}
