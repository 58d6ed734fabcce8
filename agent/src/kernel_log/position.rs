//! How far the log has been read, so that a restart neither misses a fault nor counts it again.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use serde::{Deserialize, Serialize};

use super::LINE_BYTES;

/// Just after the last Xid, or where we began. It is stored as it is here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(super) boot_id: String,
    /// Of the kernel's records, which are numbered from zero at each boot.
    pub(super) sequence: Option<u64>,
    /// In a file: its inode, and the offset.
    pub(super) file: Option<(u64, u64)>,
}

/// From a record such as `4,1027,73455921,-;NVRM: …`.
pub(super) fn sequence(line: &str) -> Option<u64> {
    let mut fields = line.split_once(';')?.0.split(',');
    fields.next()?.parse::<u16>().ok()?;
    fields.next()?.parse().ok()
}

impl Position {
    /// Moves past all that the log holds now.
    pub(super) fn at_end(file: &mut File, boot_id: &str) -> io::Result<Self> {
        let (metadata, mut position) =
            (file.metadata()?, Self { boot_id: boot_id.into(), ..Self::default() });
        if metadata.file_type().is_fifo() {
            return Ok(position);
        }
        // The last record's number is found only by reading it.
        if metadata.is_file() {
            file.seek(SeekFrom::Start(metadata.len().saturating_sub(LINE_BYTES as u64)))?;
        }
        let mut reader = BufReader::with_capacity(LINE_BYTES, &*file);
        let mut line = Vec::new();
        loop {
            match io::Read::take(&mut reader, LINE_BYTES as u64).read_until(b'\n', &mut line) {
                Ok(0) => break,
                Ok(_) => {
                    position.sequence =
                        sequence(&String::from_utf8_lossy(&line)).or(position.sequence)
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
        if std::mem::replace(&mut self.boot_id, boot_id.into()) != boot_id {
            self.sequence = None;
        }
        let known = self
            .file
            .filter(|&(inode, offset)| inode == metadata.ino() && offset <= metadata.len());
        self.file = metadata.is_file().then(|| known.unwrap_or((metadata.ino(), 0)));
        if let Some((_, offset)) = self.file {
            file.seek(SeekFrom::Start(offset))?;
        }
        Ok(self.sequence.filter(|_| known.is_none()))
    }
}
