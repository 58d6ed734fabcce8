//! A cell's number, as nvidia-smi prints it or a spreadsheet in any locale saves it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Percent,
    Watts,
    Mebibytes,
    Celsius,
    Megahertz,
    Count,
}

impl Unit {
    pub(super) fn symbol(self) -> &'static str {
        match self {
            Self::Percent => "%",
            Self::Watts => "W",
            Self::Mebibytes => "MiB",
            Self::Celsius => "C",
            Self::Megahertz => "MHz",
            Self::Count => "",
        }
    }

    /// Whether `text` is this unit, or none.
    pub(super) fn is_written(self, text: &str) -> bool {
        text.is_empty() || text.trim_start_matches('°').eq_ignore_ascii_case(self.symbol())
    }

    fn to_base(self, value: f64) -> f64 {
        match self {
            Self::Percent => value / 100.0,
            Self::Mebibytes => value * 1024.0 * 1024.0,
            Self::Megahertz => value * 1e6,
            Self::Watts | Self::Celsius | Self::Count => value,
        }
    }
}

/// Whether the cell says that there is no value: `[N/A]`, `[Unknown Error]`, `#N/A` and the like.
pub(super) fn is_blank(cell: &str) -> bool {
    let spelt = |blank: &&str| cell.eq_ignore_ascii_case(blank);
    (cell.starts_with('[') && cell.ends_with(']'))
        || ["", "-", "N/A", "#N/A", "NA", "NaN", "null", "ERR!"].iter().any(spelt)
}

/// The decimal mark that a cell gives away, in a column whose values have no thousands to mark.
pub(super) fn decimal_mark(cell: &str, unit: Unit) -> Option<char> {
    let small = matches!(unit, Unit::Percent | Unit::Watts | Unit::Celsius) && !is_blank(cell);
    cell.chars().rfind(|c| matches!(c, '.' | ',')).filter(|_| small)
}

/// The value in base units, or what is wrong with the cell. `mark` is the file's decimal mark.
pub(super) fn parse(cell: &str, unit: Unit, mark: Option<char>) -> Result<f64, &'static str> {
    let end = cell.rfind(|c: char| c.is_ascii_digit()).ok_or("is not a number")? + 1;
    let (digits, written_unit) = (&cell[..end], cell[end..].trim());
    let value = decimal(digits, unit, mark)?;
    if !unit.is_written(written_unit) {
        return Err("is not in the column's unit");
    }
    Ok(unit.to_base(value))
}

fn decimal(text: &str, unit: Unit, mark: Option<char>) -> Result<f64, &'static str> {
    let is_mark = |c| matches!(c, '.' | ',');
    let is_spacer = |c: char| c.is_whitespace() || matches!(c, '\'' | '’');
    let number = |text: &str| text.parse().map_err(|_| "is not a number");
    let (whole, fraction) = text.rsplit_once(is_mark).unwrap_or((text, ""));
    let groups_thousands = |text: &str| {
        let mut groups = text.split(|c| is_mark(c) || is_spacer(c));
        let first = groups.next().unwrap_or_default();
        (1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|g| g.len() == 3)
    };
    let digits = |text: &str| text.replace(|c| is_mark(c) || is_spacer(c), "");

    let mixes_marks = text.contains('.') && text.contains(',');
    if !fraction.is_empty() && !mixes_marks && groups_thousands(text) {
        const DOUBT: &str = "could hold a decimal mark or a thousands separator";
        match unit {
            _ if whole.contains(is_mark) => return number(&digits(text)),
            Unit::Mebibytes | Unit::Megahertz | Unit::Count
                if !text.contains(mark.ok_or(DOUBT)?) =>
            {
                return number(&digits(text));
            }
            Unit::Watts if whole.len() == 1 && text.contains(',') => return Err(DOUBT),
            _ => {}
        }
    }
    match whole.contains(|c| is_mark(c) || is_spacer(c)) {
        false if !text.contains(',') => number(text),
        true if !groups_thousands(whole) => Err("is not a number"),
        _ => number(&format!("{}.{fraction}", digits(whole))),
    }
}

/// Whether the last cell of a file with no final line end looks like the start of a longer one,
/// going by the cell above it.
pub(super) fn looks_cut(cell: &str, above: &str) -> bool {
    let tail = |text: &str| text.trim_start_matches(|c: char| c.is_ascii_digit()).len();
    match (cell.is_empty(), is_blank(cell) || is_blank(above)) {
        (true, _) => !above.is_empty(),
        (false, true) => false,
        (false, false) if tail(above) == 0 => cell.len() < above.len(),
        (false, false) => tail(cell) < tail(above),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_the_same_in_every_locale() {
        for cell in [
            "1056.12",
            "1056.12 W",
            "1056,12",
            "1,056.12",
            "1.056,12 W",
            "1\u{a0}056,12",
            "1.05612E+03",
        ] {
            assert_eq!(parse(cell, Unit::Watts, None), Ok(1056.12), "{cell}");
        }
        for cell in ["1410", "1410 MHz", "1'410", "1410.00", "1410,000", "1 410"] {
            assert_eq!(parse(cell, Unit::Megahertz, None), Ok(1.41e9), "{cell}");
        }
        assert_eq!(parse("30,000,000", Unit::Count, None), Ok(3e7));
        assert_eq!(parse("56.120", Unit::Watts, None), Ok(56.12));
        assert_eq!(parse("45%", Unit::Percent, None), Ok(0.45));
    }

    #[test]
    fn three_digits_after_a_mark_go_by_the_files_decimal_mark() {
        let read = |mark| ["3.000", "3,000"].map(|cell| parse(cell, Unit::Count, mark).ok());
        assert_eq!(read(Some('.')), [Some(3.0), Some(3000.0)]);
        assert_eq!(read(Some(',')), [Some(3000.0), Some(3.0)]);
        assert_eq!(read(None), [None, None]);
    }

    #[test]
    fn doubtful_numbers_are_refused() {
        for cell in ["1,050", "12 kW", "1.2.3", "5 6", "watts", "12-4"] {
            assert!(parse(cell, Unit::Watts, None).is_err(), "{cell}");
        }
    }
}
