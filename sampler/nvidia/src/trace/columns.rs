//! The header: which column holds what.

use super::lines::Cells;
use super::number::Unit;
use gpuwarden_sampler::Signal::{self, *};

/// nvidia-smi's names, as `normal` spells them. Of several for one signal, the first wins.
const READINGS: &[(&str, Signal, Unit)] = &[
    ("utilization.gpu", Utilization, Unit::Percent),
    ("utilization.memory", MemoryUtilization, Unit::Percent),
    ("utilization.encoder", Encoder, Unit::Percent),
    ("utilization.decoder", Decoder, Unit::Percent),
    ("power.draw.instant", Power, Unit::Watts),
    ("gpu.power.draw.instant", Power, Unit::Watts),
    ("power.draw", Power, Unit::Watts),
    ("power.draw.average", Power, Unit::Watts),
    ("gpu.power.draw.average", Power, Unit::Watts),
    ("memory.used", MemoryUsed, Unit::Mebibytes),
    ("memory.total", MemoryTotal, Unit::Mebibytes),
    ("temperature.gpu", Temperature, Unit::Celsius),
    ("temperature.memory", MemoryTemperature, Unit::Celsius),
    ("clocks.current.sm", SmClock, Unit::Megahertz),
    ("clocks.sm", SmClock, Unit::Megahertz),
    ("clocks.current.memory", MemoryClock, Unit::Megahertz),
    ("clocks.mem", MemoryClock, Unit::Megahertz),
    ("ecc.errors.corrected.volatile.total", EccCorrected, Unit::Count),
    ("ecc.errors.corrected.volatile.dram", EccCorrected, Unit::Count),
    ("ecc.errors.corrected.volatile.device.memory", EccCorrected, Unit::Count),
    ("ecc.errors.uncorrected.volatile.total", EccUncorrected, Unit::Count),
    ("ecc.errors.corrected.aggregate.total", LifetimeEccCorrected, Unit::Count),
    ("ecc.errors.uncorrected.aggregate.total", LifetimeEccUncorrected, Unit::Count),
];

const SEPARATORS: [u8; 4] = *b",;\t|";

pub(super) struct Reading {
    pub(super) column: usize,
    pub(super) name: &'static str,
    pub(super) signal: Signal,
    pub(super) unit: Unit,
}

pub(super) struct Header {
    pub(super) separator: u8,
    /// A spreadsheet that expects another separator keeps each line in one cell, and may quote it.
    pub(super) wrapped: bool,
    pub(super) width: usize,
    pub(super) timestamp: usize,
    pub(super) index: Option<usize>,
    pub(super) uuid: Option<usize>,
    pub(super) pci_bus_id: Option<usize>,
    pub(super) serial: Option<usize>,
    pub(super) model: Option<usize>,
    pub(super) readings: Vec<Reading>,
}

/// A column's name in lower case with dots between its words, and the unit in its brackets.
fn normal(cell: &str) -> (String, &str) {
    let (name, unit) = cell.split_once(['[', '(']).unwrap_or((cell, ""));
    let words: Vec<_> =
        name.split(|c: char| !c.is_alphanumeric()).filter(|w| !w.is_empty()).collect();
    (words.join(".").to_lowercase(), unit.trim_end_matches([']', ')']).trim())
}

/// A wrapped line without its quotes and the empty cells after it.
pub(super) fn unwrap(line: &[u8]) -> &[u8] {
    let inner = line.strip_prefix(b"\"").unwrap_or(line);
    &inner[..inner.iter().position(|&byte| byte == b'"').unwrap_or(inner.len())]
}

impl Header {
    /// `None` if the line is no header, and an error if it is one that cannot be used.
    pub(super) fn parse(line: &[u8]) -> Option<Result<Self, String>> {
        let plain = SEPARATORS.map(|separator| (separator, false));
        plain.into_iter().chain([(b',', true)]).find_map(|(separator, wrapped)| {
            let mut cells = Cells::new(separator);
            cells.split(if wrapped { unwrap(line) } else { line });
            Self::from_cells(&cells, separator, wrapped)
        })
    }

    fn from_cells(cells: &Cells, separator: u8, wrapped: bool) -> Option<Result<Self, String>> {
        let texts: Vec<_> = (0..cells.filled()).map(|column| cells.get(column)).collect();
        // One cell that holds another separator is a whole line, split the wrong way.
        if texts.len() == 1 && texts[0].bytes().any(|byte| SEPARATORS.contains(&byte)) {
            return None;
        }
        let names: Vec<_> = texts.iter().map(|text| normal(text)).collect();
        let find = |wanted: &[&str]| names.iter().position(|(name, _)| wanted.contains(&&**name));

        let mut readings = Vec::new();
        for &(name, signal, unit) in READINGS {
            let Some(column) = find(&[name]) else { continue };
            if !unit.is_written(names[column].1) {
                let (found, wanted) = (names[column].1, unit.symbol());
                return Some(Err(format!("column {name} is in {found:?}, not in {wanted:?}")));
            }
            // Two counters differ by a fixed amount, which would read as a burst if one stood in for the other.
            if unit == Unit::Count && readings.iter().any(|known: &Reading| known.signal == signal)
            {
                continue;
            }
            readings.push(Reading { column, name, signal, unit });
        }
        Some(match (find(&["timestamp"]), readings.is_empty()) {
            (None, true) => return None,
            (None, false) => {
                Err("the header has no timestamp column: add timestamp to --query-gpu".into())
            }
            (Some(_), true) => {
                Err("the header names no GPU reading, such as utilization.gpu or power.draw".into())
            }
            (Some(timestamp), false) => Ok(Self {
                separator,
                wrapped,
                width: names.len(),
                timestamp,
                index: find(&["index"]),
                uuid: find(&["uuid", "gpu.uuid"]),
                pci_bus_id: find(&["pci.bus.id", "gpu.bus.id", "pci.bus"]),
                serial: find(&["serial", "gpu.serial"]),
                model: find(&["name", "gpu.name"]),
                readings,
            }),
        })
    }
}
