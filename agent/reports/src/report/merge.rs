//! Reads nodes' ledger logs, and counts each row once however often it comes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use gpuwarden_io::input::too_large;
use gpuwarden_model::ledger::{Amounts, LedgerRow};

use super::downtime::DowntimeRows;
use super::log_line::{Found, LineReader, MAX_LINE_BYTES};

/// An agent writes a row for each GPU every hour, so no log of its has so much else in between.
const MAX_LINES_BETWEEN_ROWS: u64 = 1_000_000;
const MAX_BYTES_BETWEEN_ROWS: usize = 256 << 20;

/// Damaged rows wait for a whole copy, which may be in a later file.
const MAX_DAMAGED_ROWS: usize = 1_000;

fn open(path: &Path) -> io::Result<impl BufRead> {
    let file: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut file = BufReader::new(file);
    let bytes: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        _ => Box::new(file),
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(BufReader::with_capacity(64 << 10, text))
}

/// What two copies of a row are compared by.
#[derive(Clone, Copy)]
struct Figures {
    ended_at: f64,
    seconds: f32,
    idle_seconds: f32,
    price: f32,
}

impl Figures {
    fn of(entry: &LedgerRow) -> Self {
        Self {
            ended_at: entry.ended_at,
            seconds: entry.amounts.seconds() as f32,
            idle_seconds: entry.amounts.idle_seconds as f32,
            price: entry.gpu_hour_price.unwrap_or(0.0) as f32,
        }
    }

    /// Collectors that parse a row and write it anew may round its numbers.
    fn agree(self, other: Self) -> bool {
        let differences = [
            self.seconds - other.seconds,
            self.idle_seconds - other.idle_seconds,
            self.price - other.price,
        ];
        differences.iter().all(|difference| difference.abs() <= 0.001)
    }

    /// A backup can hold a row that was still open. An agent that starts on it logs that row again.
    fn is_earlier_state_of(self, later: Self) -> bool {
        self.ended_at < later.ended_at && self.seconds < later.seconds
    }
}

struct DamagedRow {
    id: Option<String>,
    error: anyhow::Error,
}

struct Merger<Visit> {
    visit: Visit,
    /// By id.
    seen: HashMap<String, Figures>,
    damaged: Vec<DamagedRow>,
    downtime: DowntimeRows,
}

/// Lines that are not the ledger's are passed over. A row that cannot be used is an error, unless
/// it is also there whole: the agent writes a row again that a crash has cut short.
pub fn merge(paths: &[PathBuf], visit: impl FnMut(LedgerRow)) -> anyhow::Result<()> {
    let mut merger = Merger {
        visit,
        seen: HashMap::new(),
        damaged: Vec::new(),
        downtime: DowntimeRows::default(),
    };
    for path in paths {
        merger.read_file(path)?;
    }
    merger.downtime.finish(merger.visit);
    merger.damaged.into_iter().next().map_or(Ok(()), |row| Err(row.error))
}

impl<Visit: FnMut(LedgerRow)> Merger<Visit> {
    fn read_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let name = path.display();
        let mut file = open(path).with_context(|| format!("cannot read {name}"))?;
        let mut reader = LineReader::default();
        let mut line = Vec::new();
        let mut has_text = false;
        let mut last_row_at = 0;
        let mut bytes_since_row = 0;
        for number in 1_u64.. {
            let place = || format!("{name}:{number}");
            line.clear();
            let length = (file.by_ref().take(MAX_LINE_BYTES as u64 + 1))
                .read_until(b'\n', &mut line)
                .with_context(|| format!("cannot read {}", place()))?;
            ensure!(
                length <= MAX_LINE_BYTES,
                "{}: {}",
                place(),
                too_large("the line", MAX_LINE_BYTES)
            );
            has_text |= !line.trim_ascii().is_empty();
            bytes_since_row += length;

            let findings = if length == 0 { reader.finish() } else { reader.read(&line) };
            for found in findings {
                last_row_at = number;
                bytes_since_row = 0;
                self.add(found, place)?;
            }
            if length == 0 {
                break;
            }
            if number - last_row_at >= MAX_LINES_BETWEEN_ROWS
                || bytes_since_row > MAX_BYTES_BETWEEN_ROWS
            {
                bail!(
                    "{}: a million lines or 256 MiB have passed with no row of a ledger. \
                     If this is the right file, give only the agent's lines",
                    place()
                );
            }
        }
        ensure!(
            last_row_at > 0 || !has_text,
            "{name} has no row of a ledger. Expected lines of JSON as state.ledger_log writes them"
        );
        Ok(())
    }

    fn add(&mut self, found: Found, place: impl Fn() -> String) -> anyhow::Result<()> {
        match found {
            Found::Row(mut entry) => {
                let figures = Figures::of(&entry);
                if let Some(&earlier) = self.seen.get(&entry.id) {
                    if earlier.agree(figures) || figures.is_earlier_state_of(earlier) {
                        return Ok(());
                    }
                    ensure!(
                        earlier.is_earlier_state_of(figures),
                        "{}: cannot use this row: an earlier row has its id {:?}, and other figures. One of the two is damaged, so search for the id and delete that one",
                        place(),
                        entry.id
                    );
                    let mut rest = Amounts::default();
                    rest.add(&entry.amounts, 1.0 - f64::from(earlier.seconds / figures.seconds));
                    entry.amounts = rest;
                    entry.started_at = earlier.ended_at;
                }
                self.damaged.retain(|damaged| damaged.id.as_ref() != Some(&entry.id));
                self.seen.insert(entry.id.clone(), figures);
                if let Some(entry) = self.downtime.hold_back(*entry) {
                    (self.visit)(entry);
                }
            }
            Found::Damaged { id: Some(id), .. } if self.seen.contains_key(&id) => {}
            Found::Damaged { id, cause } => {
                let error = anyhow::anyhow!(
                    "{}: cannot use this row: {cause}. Repair the line, or delete it to go without",
                    place()
                );
                self.damaged.push(DamagedRow { id, error });
                if self.damaged.len() > MAX_DAMAGED_ROWS {
                    return Err(self.damaged.swap_remove(0).error);
                }
            }
        }
        Ok(())
    }
}
