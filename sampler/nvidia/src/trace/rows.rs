//! Lines to rows of readings, past titles, repeated headers and lines that were cut off.

use std::io::Read;

use super::columns::{self, Header};
use super::lines::{Cells, Lines};
use super::number::{self, Unit};
use super::stamp::Stamp;
use super::{TraceError, Warnings};
use gpuwarden_sampler::{GpuInfo, Readings, Unknown};

/// How far down the header may be.
const MAX_TITLE_LINES: u64 = 100;

/// Between two rows. nvidia-smi's complaints count as rows, since they can go on for days.
const MAX_LINES_WITHOUT_ROW: u64 = 100_000;
const MAX_HEADERS_WITHOUT_ROW: u64 = 1_000;

/// What nvidia-smi prints between the rows when a GPU fails.
const COMPLAINTS: [&str; 4] = [
    "Unable to determine",
    "No devices were found",
    "NVIDIA-SMI has failed",
    "Failed to initialize",
];

pub(super) struct Row {
    pub(super) line: u64,
    pub(super) timestamp: String,
    pub(super) stamp: Stamp,
    pub(super) index: Option<u32>,
    /// What else the row says of its GPU.
    pub(super) gpu: GpuInfo,
    /// Whether the header has any column that tells GPUs apart.
    pub(super) identifies: bool,
    pub(super) readings: Readings,
}

pub(super) struct Rows<R> {
    lines: Lines<R>,
    header: Header,
    cells: Cells,
    last_cell_above: String,
    decimal_mark: Option<char>,
    pub(super) warnings: Warnings,
}

impl<R: Read> Rows<R> {
    pub(super) fn new(input: R) -> Result<Self, TraceError> {
        let mut lines = Lines::new(input);
        if let Some(format) = lines.binary_format()? {
            return Err(TraceError::File(format!("this is {format}")));
        }
        let header = Self::find_header(&mut lines)?;
        let cells = Cells::new(header.separator);
        Ok(Self {
            lines,
            header,
            cells,
            last_cell_above: String::new(),
            decimal_mark: None,
            warnings: Warnings::default(),
        })
    }

    fn find_header(lines: &mut Lines<R>) -> Result<Header, TraceError> {
        let mut unusable = None;
        loop {
            match Header::parse(&lines.text) {
                Some(Ok(header)) => return Ok(header),
                Some(Err(cause)) => unusable = Some(TraceError::Line { line: lines.number, cause }),
                None => {}
            }
            if lines.number >= MAX_TITLE_LINES || !lines.advance()? {
                return Err(unusable.unwrap_or_else(|| match lines.number {
                    0 => TraceError::File("the file is empty".into()),
                    _ => TraceError::Line {
                        line: 1,
                        cause: "no header names the columns. Record with `nvidia-smi \
                                --query-gpu=timestamp,index,... --format=csv`, without noheader"
                            .into(),
                    },
                }));
            }
        }
    }

    pub(super) fn next(&mut self) -> Result<Option<Row>, TraceError> {
        const CUT: &str = "skipped a line that looks cut off";
        // A short line is an error, unless the log ends or starts again right after it.
        let mut short_line = None;
        let mut last_content = self.lines.number;
        let mut headers = 0;
        while self.lines.advance()? {
            let line = self.lines.number;
            if line - last_content > MAX_LINES_WITHOUT_ROW || headers > MAX_HEADERS_WITHOUT_ROW {
                let cause = "100,000 lines or 1,000 headers have passed with no row".into();
                return Err(TraceError::Line { line, cause });
            }
            self.split()?;
            if self.cells.filled() == 0 || self.cells.get(0).starts_with("```") {
                continue;
            }
            let cause = match self.row(line) {
                Ok(_) if !self.lines.ended && self.last_cell_looks_cut() => String::new(),
                Ok(row) if short_line.is_none() => {
                    let last_cell = self.cells.get(self.header.width - 1);
                    last_cell.as_ref().clone_into(&mut self.last_cell_above);
                    return Ok(Some(row));
                }
                Ok(_) => String::new(),
                Err(cause) => cause,
            };
            if let Some((header, cut)) = self.repeated_header() {
                headers += 1;
                self.header = header.map_err(|cause| TraceError::Line { line, cause })?;
                self.cells = Cells::new(self.header.separator);
                if let Some(line) = short_line.take().map(|(line, _)| line).or(cut.then_some(line))
                {
                    self.warnings.add(line, CUT);
                }
            } else if let Some((line, cause)) = short_line {
                return Err(TraceError::Line { line, cause });
            } else if COMPLAINTS.iter().any(|start| self.cells.get(0).starts_with(start)) {
                self.warnings.add(line, "skipped an error message from nvidia-smi");
                last_content = line;
                headers = 0;
            } else if self.cells.len() < self.header.width || !self.lines.ended {
                short_line = Some((line, cause));
            } else {
                return Err(TraceError::Line { line, cause });
            }
        }
        if let Some((line, _)) = short_line {
            self.warnings.add(line, CUT);
        }
        Ok(None)
    }

    fn split(&mut self) -> Result<(), TraceError> {
        if self.header.wrapped {
            self.cells.split(columns::unwrap(&self.lines.text));
            return Ok(());
        }
        let line = self.lines.number;
        for _ in 0..8 {
            if self.cells.split(&self.lines.text) || !self.lines.extend()? {
                return Ok(());
            }
        }
        Err(TraceError::Line { line, cause: "a quote is never closed".into() })
    }

    /// The header on this line, and whether the stump of an interrupted row comes before it.
    fn repeated_header(&self) -> Option<(Result<Header, String>, bool)> {
        let text = &self.lines.text;
        let start = text.windows(9).position(|word| word.eq_ignore_ascii_case(b"timestamp"))?;
        let cut = text.first().is_some_and(u8::is_ascii_digit);
        Some((Header::parse(if cut { &text[start..] } else { text })?, cut))
    }

    fn last_cell_looks_cut(&self) -> bool {
        let last = self.header.width - 1;
        let Header { timestamp, index, uuid, pci_bus_id, serial, .. } = self.header;
        let cell = self.cells.get(last);
        if self.header.readings.iter().any(|reading| reading.column == last) {
            return number::looks_cut(&cell, &self.last_cell_above);
        }
        [Some(timestamp), index, uuid, pci_bus_id, serial].contains(&Some(last))
            && cell.len() < self.last_cell_above.len()
    }

    fn row(&mut self, line: u64) -> Result<Row, String> {
        let (header, cells) = (&self.header, &self.cells);
        if cells.len() < header.width || cells.filled() > header.width {
            let found = cells.len().min(header.width).max(cells.filled());
            return Err(format!("{found} cells, but the header has {}", header.width));
        }
        let timestamp = cells.get(header.timestamp).into_owned();
        let stamp = Stamp::parse(&timestamp).ok_or_else(|| {
            format!("timestamp {} is not a time like 2026/07/03 22:10:46.109", quote(&timestamp))
        })?;
        let text =
            |column: Option<usize>| Some(cells.get(column?)).filter(|c| !number::is_blank(c));
        let owned = |column| text(column).map(|cell| cell.into_owned());
        let shown = |column: &columns::Reading| {
            number::decimal_mark(&cells.get(column.column), column.unit)
        };
        self.decimal_mark = self.decimal_mark.or_else(|| header.readings.iter().find_map(shown));
        let mark = self.decimal_mark.or((header.separator == b',').then_some('.'));
        let index = text(header.index).map(|cell| {
            let whole = number::parse(&cell, Unit::Count, mark)
                .ok()
                .filter(|n| n.fract() == 0.0 && *n >= 0.0);
            whole
                .map(|n| n as u32)
                .ok_or_else(|| format!("index {} is not a GPU's index", quote(&cell)))
        });

        let mut readings = Readings::default();
        for column in &header.readings {
            if readings.value(column.signal).is_some() {
                continue;
            }
            let Some(cell) = text(Some(column.column)) else {
                readings.set(column.signal, Err(Unknown::Unsupported));
                continue;
            };
            let value = number::parse(&cell, column.unit, mark)
                .map_err(|fault| format!("{} {} {fault}", column.name, quote(&cell)))?;
            readings.set(column.signal, Ok(value));
            let doubt = match readings.value(column.signal) {
                None => "left out a value that is out of range",
                Some(ratio) if column.unit == Unit::Percent && ratio > 0.0 && ratio < 0.01 => {
                    "read a fraction as under 1%. If a spreadsheet turned 45% into 0.45, turn it back"
                }
                Some(_) => continue,
            };
            self.warnings.add(line, &format!("{}: {doubt}", column.name));
        }

        Ok(Row {
            line,
            timestamp,
            stamp,
            index: index.transpose()?,
            gpu: GpuInfo {
                uuid: owned(header.uuid).unwrap_or_default(),
                pci_bus_id: owned(header.pci_bus_id),
                serial: owned(header.serial),
                model: owned(header.model),
                ..GpuInfo::default()
            },
            identifies: header
                .index
                .or(header.uuid)
                .or(header.pci_bus_id)
                .or(header.serial)
                .is_some(),
            readings,
        })
    }
}

/// A cell in an error message: short, and with control characters escaped.
fn quote(cell: &str) -> String {
    format!("{:?}", cell.chars().take(40).collect::<String>())
}
