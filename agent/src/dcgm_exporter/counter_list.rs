//! dcgm-exporter's list of counters, which has a name, a type and a help text on each line.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use gpuwarden_config::ConfigError;
use gpuwarden_config::dcgm_exporter::Dialect;
use gpuwarden_io::{decode, input};
use regex_lite::Regex;
use strum::VariantNames;

use super::fields::{ExportedField, default_list, oldest_list};

/// dcgm-exporter's image has its lists in this folder, and its charts name them.
const SHIPPED_IN: &str = "/etc/dcgm-exporter/";

/// A CSV reader would not do: a help text may hold commas without quotes, and the separators may
/// be commas, semicolons or tabs.
const LINE_PATTERN: &str = r#"^"? *(\w+) *"?\s*[,;\t]\s*"? *(\w+) *"?\s*[,;\t]\s*(.*)$"#;

#[derive(Clone, Debug)]
pub(super) enum ListOrigin {
    BuiltIn(Dialect),
    File(PathBuf),
    /// `name` stands in messages, in the place of a path.
    Text {
        name: PathBuf,
        text: String,
    },
}

impl ListOrigin {
    /// A built-in list stands in for one of dcgm-exporter's files that is missing.
    pub(super) fn of_flag(path: Option<&str>) -> Self {
        let path = path.map_or(Path::new(SHIPPED_IN).join("default-counters.csv"), PathBuf::from);
        let is_missing = path.try_exists().is_ok_and(|exists| !exists);
        if !is_missing {
            return Self::File(path);
        }
        match path.to_str().and_then(|path| path.strip_prefix(SHIPPED_IN)) {
            Some("default-counters.csv" | "dcp-metrics-included.csv") => {
                Self::BuiltIn(Dialect::Legacy)
            }
            Some("1.x-compatibility-metrics.csv") => Self::Text { name: path, text: oldest_list() },
            _ => Self::File(path),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub(super) enum CounterKind {
    Gauge,
    Counter,
    /// The field has no series. Its value is a label on all the others.
    Label,
    Histogram,
    Summary,
}

/// One line of a list.
#[derive(Clone, Debug)]
pub(super) struct Counter {
    pub(super) name: String,
    pub(super) kind: CounterKind,
    pub(super) help: String,
    pub(super) field: ExportedField,
}

impl Counter {
    pub(super) fn is_label(&self) -> bool {
        self.kind == CounterKind::Label
    }
}

#[derive(Default)]
pub(super) struct CounterList {
    pub(super) counters: Vec<Counter>,
    /// The names that we do not know, each as `path:line: name`.
    pub(super) unknown: Vec<String>,
    file: Option<ListFile>,
}

/// A list's file as it was last read.
#[derive(Clone)]
struct ListFile {
    path: PathBuf,
    /// `None` if it could not be read.
    content: Option<Vec<u8>>,
}

/// Decodes the list, with plain line ends and without the invisible characters that pasting leaves.
fn normalize(bytes: &[u8]) -> String {
    decode::lossy(bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace(['\u{feff}', '\u{200b}'], "")
        .replace('\u{a0}', " ")
}

/// A spreadsheet may have put quotes around a comment, and separators on an empty line.
fn is_blank_or_comment(line: &str) -> bool {
    let text = line.trim_start_matches(['"', ',', ';', ' ', '\t']);
    text.is_empty() || text.starts_with('#')
}

/// A spreadsheet quotes a text that has a comma, and pads short rows with separators.
fn unquote(help: &str) -> String {
    let help =
        help.trim_end_matches(|last: char| last.is_whitespace() || last == ',' || last == ';');
    match help.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => quoted.trim().replace("\"\"", "\""),
        None => help.into(),
    }
}

fn parse(path: &Path, bytes: &[u8]) -> Result<CounterList, ConfigError> {
    let pattern = Regex::new(LINE_PATTERN).expect("a valid pattern");
    let invalid = |line, message| ConfigError::Invalid { path: path.into(), line, message };
    let mut list = CounterList::default();
    for (number, line) in (1..).zip(normalize(bytes).lines().map(str::trim_start)) {
        // A first line such as `sep=;` tells Excel which separator the file has.
        let is_separator_hint = number == 1 && line.starts_with("sep=");
        if is_separator_hint || is_blank_or_comment(line) {
            continue;
        }
        let Some(captures) = pattern.captures(line) else {
            let start: String = line.chars().take(60).collect();
            let message = format!(
                "expected a name, a type and a help text, with commas between, in {start:?}"
            );
            return Err(invalid(number, message));
        };
        let (_, [name, kind, help]) = captures.extract();
        let Ok(kind) = kind.parse() else {
            let kinds = CounterKind::VARIANTS.join(", ");
            return Err(invalid(number, format!("the type {kind} is none of {kinds}")));
        };

        if let Some(field) = ExportedField::named(name) {
            list.add(Counter { name: name.into(), kind, help: unquote(help), field });
        } else if name.starts_with("DCGM_FI_") || name.starts_with("DCGM_EXP_") {
            // It may be a field of a CPU or an NVSwitch, or of a later DCGM.
            list.unknown.push(format!("{}:{number}: {name}", path.display()));
        } else {
            return Err(invalid(number, format!("{name} is not the name of a DCGM field")));
        }
    }

    if list.counters.iter().all(Counter::is_label) {
        let mut message = String::from("it lists no counter that can be served");
        for unknown in &list.unknown {
            message += &format!("; {unknown} is unknown");
        }
        return Err(invalid(1, message));
    }
    Ok(list)
}

impl CounterList {
    pub(super) fn load(origin: ListOrigin) -> Result<Self, ConfigError> {
        match origin {
            ListOrigin::BuiltIn(dialect) => {
                parse("the built-in list".as_ref(), default_list(dialect).as_bytes())
            }
            ListOrigin::Text { name, text } => parse(&name, text.as_bytes()),
            ListOrigin::File(path) => {
                let bytes = input::read(&path)
                    .map_err(|cause| ConfigError::Unreadable { path: path.clone(), cause })?;
                let mut list = parse(&path, &bytes)?;
                list.file = Some(ListFile { path, content: Some(bytes) });
                Ok(list)
            }
        }
    }

    /// A name may be listed once as a series and once as a label. Of further lines, the first counts.
    fn add(&mut self, counter: Counter) {
        let is_same = |listed: &Counter| {
            listed.name == counter.name && listed.is_label() == counter.is_label()
        };
        if !self.counters.iter().any(is_same) {
            self.counters.push(counter);
        }
    }

    /// Reads the list's file again, on another thread. Returns `None` if it has not changed. A bad
    /// file leaves the counters as they are, and is reported once.
    pub(super) async fn reload(list: &RefCell<Self>) -> Option<Result<(), ConfigError>> {
        let before = list.borrow().file.clone()?;
        let load_if_changed = move || {
            let content = input::read(&before.path).ok();
            if content == before.content {
                return None;
            }
            let loaded = Self::load(ListOrigin::File(before.path.clone()));
            Some((ListFile { path: before.path, content }, loaded))
        };
        let (file, loaded) = tokio::task::spawn_blocking(load_if_changed).await.ok()??;

        match loaded {
            Ok(new_list) => {
                list.replace(new_list);
                Some(Ok(()))
            }
            Err(error) => {
                list.borrow_mut().file = Some(file);
                Some(Err(error))
            }
        }
    }

    pub(super) fn needs_profiling(&self) -> bool {
        self.counters.iter().any(|counter| counter.field.is_profiled())
    }

    /// The dialect of most of its names.
    pub(super) fn dialect(&self) -> Dialect {
        let count = |dialect| {
            self.counters.iter().filter(|counter| counter.field.dialect == Some(dialect)).count()
        };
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

    fn read(bytes: &[u8]) -> Result<Vec<String>, ConfigError> {
        let list = parse("list".as_ref(), bytes)?;
        let describe =
            |counter: &Counter| format!("{} {} {}", counter.name, counter.kind, counter.help);
        Ok(list.counters.iter().map(describe).collect())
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
            format!("sep=,\r\n{clean}").as_bytes(),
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
            let error = read(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn each_built_in_list_is_of_its_dialect_and_needs_no_dcgm() {
        assert_eq!(read(oldest_list().as_bytes()).unwrap().len(), 20);
        for (dialect, count) in [(Dialect::Legacy, 26), (Dialect::Current, 27)] {
            let list = CounterList::load(ListOrigin::BuiltIn(dialect)).unwrap();
            assert_eq!((list.dialect(), list.counters.len()), (dialect, count));
            assert!(list.counters.iter().all(|counter| !counter.field.needs_dcgm()
                && counter.field.dialect.is_none_or(|named| named == dialect)));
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
                Ok(list) => assert!(list.counters.iter().all(|counter| counter.name.is_ascii() && !counter.help.contains(['\n', '\r']))),
                Err(error) => assert!(matches!(error, ConfigError::Invalid { line, .. } if line <= 1 + normalize(&bytes).lines().count())),
            }
        }
    }
}
