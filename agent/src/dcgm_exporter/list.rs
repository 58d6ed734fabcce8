//! A list of counters: on each line a name, a type and a help text.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use gpuwarden_config::ConfigError;
use gpuwarden_config::dcgm_exporter::Dialect;
use regex_lite::Regex;

use super::table::{Field, default_list, oldest_list};

const TYPES: [&str; 5] = ["gauge", "counter", "label", "histogram", "summary"];

/// Its image has its lists there, and its charts name them.
const SHIPPED_IN: &str = "/etc/dcgm-exporter/";

#[derive(Clone, Debug)]
pub(super) enum Origin {
    BuiltIn(Dialect),
    File(PathBuf),
    /// With what to call it.
    Text(PathBuf, String),
}

impl Origin {
    pub(super) fn of_flag(path: Option<&str>) -> Self {
        let path = path.map_or(Path::new(SHIPPED_IN).join("default-counters.csv"), PathBuf::from);
        let is_missing = path.try_exists().is_ok_and(|exists| !exists);
        match path.to_str().and_then(|own| own.strip_prefix(SHIPPED_IN)).filter(|_| is_missing) {
            Some("default-counters.csv" | "dcp-metrics-included.csv") => {
                Self::BuiltIn(Dialect::Legacy)
            }
            Some("1.x-compatibility-metrics.csv") => Self::Text(path, oldest_list()),
            _ => Self::File(path),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) name: String,
    pub(super) kind: &'static str,
    pub(super) help: String,
    pub(super) field: Field,
}

pub(super) struct List {
    pub(super) rows: Vec<Row>,
    /// The rows that cannot be served, each as its place and its name.
    pub(super) skipped: Vec<String>,
    /// With what it held when it was last read.
    file: Option<(PathBuf, Option<Vec<u8>>)>,
}

fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(rest.as_chunks().0.iter().map(|&own| unit(own))))
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace(['\u{feff}', '\u{200b}'], "")
        .replace('\u{a0}', " ")
}

/// A spreadsheet quotes a text that has a comma, and pads short rows.
fn unquoted(help: &str) -> String {
    let help = help.trim_end_matches(|own: char| own.is_whitespace() || own == ',' || own == ';');
    help.strip_prefix('"')
        .and_then(|own| own.strip_suffix('"'))
        .map_or(help.into(), |own| own.trim().replace("\"\"", "\""))
}

fn parse(path: &Path, bytes: &[u8]) -> Result<List, ConfigError> {
    let form = Regex::new(r#"^"? *(\w+) *"?\s*[,;\t]\s*"? *(\w+) *"?\s*[,;\t]\s*(.*)$"#)
        .expect("a valid pattern");
    let invalid = |line, message| ConfigError::Invalid { path: path.into(), line, message };
    let mut list = List { rows: Vec::new(), skipped: Vec::new(), file: None };
    for (number, line) in (1..).zip(decode(bytes).lines().map(str::trim_start)) {
        if line
            .trim_start_matches(['"', ',', ';', ' ', '\t'])
            .chars()
            .next()
            .is_none_or(|own| own == '#')
        {
            continue;
        }
        let Some(parts) = form.captures(line) else {
            let start: String = line.chars().take(60).collect();
            return Err(invalid(
                number,
                format!(
                    "expected a name, a type and a help text, with commas between, in {start:?}"
                ),
            ));
        };
        let (name, kind) =
            (&parts[1], TYPES.into_iter().find(|own| own.eq_ignore_ascii_case(&parts[2])));
        let kind = kind.ok_or_else(|| {
            invalid(number, format!("the type {} is none of {}", &parts[2], TYPES.join(", ")))
        })?;
        let is_known = |own: &Row| own.name == name && (own.kind == "label") == (kind == "label");
        match Field::named(name) {
            Some(_) if list.rows.iter().any(is_known) => {}
            Some(field) => {
                list.rows.push(Row { name: name.into(), kind, help: unquoted(&parts[3]), field })
            }
            // It may be of another entity, or of a later DCGM.
            None if name.starts_with("DCGM_FI_") || name.starts_with("DCGM_EXP_") => {
                list.skipped.push(format!("{}:{number}: {name}", path.display()));
            }
            None => return Err(invalid(number, format!("{name} is not the name of a DCGM field"))),
        }
    }
    match list.rows.iter().any(|row| row.kind != "label") {
        true => Ok(list),
        false => Err(invalid(
            1,
            format!(
                "it lists no counter that can be served{}",
                list.skipped.iter().map(|own| format!("; {own} is none")).collect::<String>()
            ),
        )),
    }
}

impl List {
    pub(super) fn load(origin: Origin) -> Result<Self, ConfigError> {
        match origin {
            Origin::BuiltIn(dialect) => {
                parse("the built-in list".as_ref(), default_list(dialect).as_bytes())
            }
            Origin::Text(name, text) => parse(&name, text.as_bytes()),
            Origin::File(path) => match gpuwarden_io::input::read(&path) {
                Ok(bytes) => Ok(Self {
                    file: Some((path.clone(), Some(bytes.clone()))),
                    ..parse(&path, &bytes)?
                }),
                Err(cause) => Err(ConfigError::Unreadable { path, cause }),
            },
        }
    }

    /// Reads its file again, on another thread. `None` if that has not changed. A bad one leaves the
    /// rows as they are.
    pub(super) async fn renew(list: &RefCell<Self>) -> Option<Result<(), ConfigError>> {
        let (path, before) = list.borrow().file.clone()?;
        let read = move || {
            let now = gpuwarden_io::input::read(&path).ok();
            (now != before).then(|| (Self::load(Origin::File(path.clone())), (path, now)))
        };
        let (loaded, file) = tokio::task::spawn_blocking(read).await.ok()??;
        list.borrow_mut().file = Some(file);
        Some(loaded.map(|new| *list.borrow_mut() = new))
    }

    /// That of most of its names.
    pub(super) fn dialect(&self) -> Dialect {
        let count =
            |dialect| self.rows.iter().filter(|row| row.field.dialect == Some(dialect)).count();
        if count(Dialect::Current) > count(Dialect::Legacy) {
            Dialect::Current
        } else {
            Dialect::Legacy
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<String>, String> {
        let list = parse("list".as_ref(), bytes).map_err(|error| error.to_string())?;
        Ok(list.rows.iter().map(|own| format!("{} {} {}", own.name, own.kind, own.help)).collect())
    }

    #[test]
    fn a_list_as_people_save_it_reads_as_a_clean_one() {
        let clean = "DCGM_FI_DEV_GPU_TEMP, gauge, Hot, or \"not\".\ndcgm_fb_used,counter,\n";
        let expected = ["DCGM_FI_DEV_GPU_TEMP gauge Hot, or \"not\".", "dcgm_fb_used counter "];
        let wide: Vec<_> =
            format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            clean.as_bytes(),
            &wide,
            format!("\u{feff}  # a, b, \"c, d\r\n \r\n{}", clean.replace('\n', " \r\n")).as_bytes(),
            clean.replace(" gauge, ", "\tgauge\t,\t").replace('\n', "\r").as_bytes(),
            clean.repeat(2).as_bytes(),
            b"\"# a, b\",,\n,,\n\"DCGM_FI_DEV_GPU_TEMP\",\" Gauge\",\" Hot, or \"\"not\"\".\",,\ndcgm_fb_used\tcounter\t",
        ] {
            assert_eq!(read(bytes).unwrap(), expected);
        }
    }

    #[test]
    fn a_bad_row_is_named_by_its_line() {
        for (text, expected) in [
            ("\n#\nDCGM_FI_DEV_GPU_TEMP, gauge", "list:3: expected a name, a type and a help text"),
            ("\r\nDCGM_FI_DEV_GPU_TEMP, gague, x", "list:2: the type gague is none of"),
            ("GPU_TEMP, gauge, x", "list:1: GPU_TEMP is not the name"),
            ("# nothing\n", "list:1: it lists no counter"),
        ] {
            let error = read(text.as_bytes()).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn each_built_in_list_is_of_its_dialect_and_needs_no_dcgm() {
        assert_eq!(read(oldest_list().as_bytes()).unwrap().len(), 20);
        for (dialect, rows) in [(Dialect::Legacy, 26), (Dialect::Current, 27)] {
            let list = List::load(Origin::BuiltIn(dialect)).unwrap();
            assert_eq!((list.dialect(), list.rows.len()), (dialect, rows));
            assert!(
                list.rows.iter().all(|row| !row.field.needs_dcgm()
                    && row.field.dialect.is_none_or(|own| own == dialect))
            );
        }
    }

    fn starts() -> [String; 3] {
        [default_list(Dialect::Legacy), default_list(Dialect::Current), oldest_list()]
            .map(|list| list.split_inclusive('\n').take(4).collect())
    }

    proptest::proptest! {
        #[test]
        fn fuzz_a_list_is_refused_by_its_line_or_gives_rows_that_can_be_served(bytes in gpuwarden_harness::damaged(starts())) {
            match parse("list".as_ref(), &bytes) {
                Ok(list) => assert!(list.rows.iter().all(|row| row.name.is_ascii() && !row.help.contains(['\n', '\r']))),
                Err(error) => assert!(matches!(error, ConfigError::Invalid { line, .. } if line <= 1 + decode(&bytes).lines().count())),
            }
        }
    }
}
