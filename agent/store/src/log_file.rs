//! `state.ledger_log`: each closed row as a line of JSON, at least once.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use gpuwarden_model::ledger::{LOG_VERSION, LedgerRow, LogLine};

use crate::cell::json;

const LONGEST_MENDED_LINE: u64 = 64 << 10;

pub(crate) fn lines(rows: impl IntoIterator<Item = LedgerRow>) -> String {
    let line = |entry| json(&LogLine { gpuwarden_ledger: LOG_VERSION, entry }) + "\n";
    rows.into_iter().map(line).collect()
}

/// The file is opened each time, so that it can be rotated with no signal.
pub(crate) fn append(path: &Path, lines: &str) -> io::Result<()> {
    if path == "-" {
        return write_each_line(&mut io::stdout(), lines);
    }
    let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return write_each_line(&mut file, lines);
    }
    let ending = ending_of_cut_line(&last_bytes(path, metadata.len())?, lines);
    file.write_all(&[ending, lines.as_bytes()].concat())?;
    file.sync_data()
}

fn last_bytes(path: &Path, length: u64) -> io::Result<Vec<u8>> {
    let start = length.saturating_sub(LONGEST_MENDED_LINE);
    let mut bytes = vec![0; (length - start) as usize];
    File::open(path)?.read_exact_at(&mut bytes, start)?;
    Ok(bytes)
}

/// A crash or a full disk can cut the last line short. Its row was then not marked as logged, so it
/// is among `lines`, and the line can be completed.
fn ending_of_cut_line<'a>(end_of_log: &[u8], lines: &'a str) -> &'a [u8] {
    let cut_line = end_of_log.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    if cut_line.is_empty() {
        return b"";
    }
    let mut rows = lines.split_inclusive('\n');
    rows.find_map(|row| row.as_bytes().strip_prefix(cut_line)).unwrap_or(b"\n")
}

/// A pipe takes up to 4 KiB whole or not at all, so an exit while it is full leaves no half row.
fn write_each_line(pipe: &mut impl Write, lines: &str) -> io::Result<()> {
    for line in lines.split_inclusive('\n') {
        pipe.write_all(line.as_bytes())?;
    }
    pipe.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wherever_a_write_was_cut_short_the_next_leaves_only_whole_rows() {
        let entry = |id: &str| LedgerRow {
            id: id.into(),
            job_name: Some("é".into()),
            ..LedgerRow::default()
        };
        let rows = lines([entry("a"), entry("b")]);
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        for length in (0..rows.len()).step_by(7) {
            std::fs::write(&path, &rows.as_bytes()[..length]).unwrap();
            append(&path, &rows).unwrap();
            let log = std::fs::read_to_string(&path).unwrap();
            assert!(log.ends_with(&rows));
            assert!(log.lines().all(|line| rows.lines().any(|row| row == line)), "{log}");
        }
    }
}
