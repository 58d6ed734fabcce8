//! Bytes to numbered lines, and lines to cells, whatever the encoding and the line ends.

use std::io::{BufRead, BufReader, Read};

use csv_core::ReadRecordResult;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use super::TraceError;

/// A row with every column that nvidia-smi has is under 10 KiB.
const MAX_LINE_BYTES: usize = 64 * 1024;

/// Of one line, with the zeros that a crash has left in it.
const MAX_RAW_LINE_BYTES: usize = 16 << 20;

pub(super) struct Lines<R> {
    input: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    after_carriage_return: bool,
    /// The current line, without its end.
    pub(super) text: Vec<u8>,
    pub(super) number: u64,
    /// False for a last line that has no end.
    pub(super) ended: bool,
}

impl<R: Read> Lines<R> {
    pub(super) fn new(input: R) -> Self {
        let decoder =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        Self {
            input: BufReader::with_capacity(64 * 1024, decoder),
            after_carriage_return: false,
            text: Vec::new(),
            number: 0,
            ended: true,
        }
    }

    /// Names the file's format if it is a binary one that logs often end up in.
    pub(super) fn binary_format(&mut self) -> Result<Option<&'static str>, TraceError> {
        // A binary file may well have a first line that is too long.
        let advanced = self.advance();
        Ok(match self.text[..] {
            [0x1f, 0x8b, ..] => Some("gzip data: pipe it through zcat and give - as the file"),
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                Some("a workbook or a zip archive: save it as CSV")
            }
            [1..=255, 0, 1..=255, 0, ..] | [0, 1..=255, 0, 1..=255, ..] => {
                Some("UTF-16 without a byte-order mark: save it as UTF-8")
            }
            _ => advanced.map(|_| None)?,
        })
    }

    /// Moves to the next line. False at the end of the file.
    pub(super) fn advance(&mut self) -> Result<bool, TraceError> {
        self.text.clear();
        self.append_line()
    }

    /// Joins the next line to this one, for a quoted cell that holds a line break.
    pub(super) fn extend(&mut self) -> Result<bool, TraceError> {
        self.text.push(b' ');
        self.append_line()
    }

    fn append_line(&mut self) -> Result<bool, TraceError> {
        let before = self.text.len();
        let mut raw_bytes = 0;
        self.ended = false;
        while !self.ended {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                break;
            }
            if std::mem::take(&mut self.after_carriage_return) && buffer[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            // A crash leaves a run of NULs where the file's last blocks were never written.
            let line = &buffer[..end.unwrap_or(buffer.len())];
            self.text.extend(line.iter().filter(|&&byte| byte != 0 || self.number == 0));
            self.ended = end.is_some();
            self.after_carriage_return = end.is_some_and(|end| buffer[end] == b'\r');
            let used = line.len() + usize::from(self.ended);
            self.input.consume(used);
            raw_bytes += used;
            if self.text.len() > MAX_LINE_BYTES || raw_bytes > MAX_RAW_LINE_BYTES {
                let cause = "over 64 KiB without a line end or a closing quote".into();
                return Err(TraceError::Line { line: self.number + 1, cause });
            }
        }
        let found = self.ended || self.text.len() > before;
        self.number += u64::from(found);
        Ok(found)
    }
}

/// The cells of one line.
pub(super) struct Cells {
    parser: csv_core::Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    count: usize,
}

impl Cells {
    pub(super) fn new(separator: u8) -> Self {
        let parser = csv_core::ReaderBuilder::new().delimiter(separator).build();
        Self { parser, bytes: Vec::new(), ends: Vec::new(), count: 0 }
    }

    /// Splits `line`. False if it ends inside a quoted cell.
    pub(super) fn split(&mut self, line: &[u8]) -> bool {
        self.bytes.resize(line.len() + 1, 0);
        self.ends.resize(line.len() + 2, 0);
        self.parser.reset();
        let (_, _, bytes, cells) = self.parser.read_record(line, &mut self.bytes, &mut self.ends);
        let (result, _, _, last) =
            self.parser.read_record(b"\n", &mut self.bytes[bytes..], &mut self.ends[cells..]);
        self.count = cells + last;
        line.is_empty() || result == ReadRecordResult::Record
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    /// The cell without padding. Empty if there is none.
    pub(super) fn get(&self, column: usize) -> std::borrow::Cow<'_, str> {
        if column >= self.count {
            return "".into();
        }
        let start = column.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        fn trim(text: &str) -> &str {
            text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\u{feff}'))
        }
        match String::from_utf8_lossy(&self.bytes[start..self.ends[column]]) {
            std::borrow::Cow::Borrowed(text) => trim(text).into(),
            std::borrow::Cow::Owned(text) => trim(&text).to_owned().into(),
        }
    }

    /// The number of cells up to the last that holds anything.
    pub(super) fn filled(&self) -> usize {
        (0..self.count).rfind(|&column| !self.get(column).is_empty()).map_or(0, |last| last + 1)
    }
}
