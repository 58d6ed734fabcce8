//! How far the log has been read, so that a restart neither misses a fault nor counts it again.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use serde::{Deserialize, Serialize};

use super::file::LINE_BYTES;

/// A first start reads no more than this much of the end of a file.
const EARLIER_BYTES: u64 = 16 << 20;

/// The place just after the last Xid, or where reading began. It is stored as it is here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct KernelLogPosition {
    pub(super) boot_id: String,
    /// The number of the last record. The kernel numbers its records from zero in each boot.
    pub(super) sequence: Option<u64>,
    /// In a file: its inode, and the offset.
    pub(super) file: Option<(u64, u64)>,
}

/// The number of a record such as `4,1027,73455921,-;NVRM: …`.
pub(super) fn sequence_number(line: &str) -> Option<u64> {
    let mut fields = line.split_once(';')?.0.split(',');
    fields.next()?.parse::<u16>().ok()?;
    fields.next()?.parse().ok()
}

impl KernelLogPosition {
    /// Moves past all that the log holds now, and calls `on_line` with the lines on the way.
    pub(super) fn at_end(
        file: &mut File,
        boot_id: &str,
        mut on_line: impl FnMut(&str),
    ) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let mut position = Self { boot_id: boot_id.into(), ..Self::default() };
        if metadata.file_type().is_fifo() {
            return Ok(position);
        }
        let start = metadata.len().saturating_sub(EARLIER_BYTES);
        if metadata.is_file() {
            file.seek(SeekFrom::Start(start))?;
        }
        // The rest of a line could be anyone's words.
        let mut is_line_start = start == 0;
        let mut reader = BufReader::with_capacity(LINE_BYTES, &*file);
        let mut line = Vec::new();
        loop {
            match io::Read::take(&mut reader, LINE_BYTES as u64).read_until(b'\n', &mut line) {
                Ok(0) => break,
                // `/dev/kmsg` has no such record, and another device may have no end.
                Ok(LINE_BYTES) if !metadata.is_file() && !line.ends_with(b"\n") => {
                    return Err(gpuwarden_io::input::too_large("a record", LINE_BYTES));
                }
                Ok(_) => {
                    if is_line_start {
                        let text = String::from_utf8_lossy(&line);
                        position.sequence = sequence_number(&text).or(position.sequence);
                        on_line(text.trim_end());
                    }
                    is_line_start = line.ends_with(b"\n");
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) => return Err(error),
            }
            line.clear();
        }
        if metadata.is_file() {
            position.file = Some((metadata.ino(), file.stream_position()?));
        }
        Ok(position)
    }

    /// Goes on from here in a log that has just been opened. Returns the last record that is old.
    pub(super) fn resume(&mut self, file: &mut File, boot_id: &str) -> io::Result<Option<u64>> {
        let metadata = file.metadata()?;
        if self.boot_id != boot_id {
            self.boot_id = boot_id.into();
            self.sequence = None;
        }

        let in_same_file = self
            .file
            .filter(|&(inode, offset)| inode == metadata.ino() && offset <= metadata.len());
        self.file = metadata.is_file().then(|| in_same_file.unwrap_or((metadata.ino(), 0)));
        if let Some((_, offset)) = self.file {
            file.seek(SeekFrom::Start(offset))?;
        }
        Ok(self.sequence.filter(|_| in_same_file.is_none()))
    }
}
