//! Finds the ledger's rows in a line of a log, whatever a collector has put around them.
//!
//! Collectors add a prefix, put the row into a string of their own JSON, or merge its fields with
//! theirs. So any JSON in the line is searched, at any depth. Text that is no whole row but has the
//! keys of one is a damaged row.

use std::borrow::Cow;

use gpuwarden_model::ledger::LedgerRow;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::row::{self, JsonFields, RowDamage, VERSION_KEY};

/// An answer of Loki's API has thousands of rows on one line.
pub(super) const MAX_LINE_BYTES: usize = 16 << 20;

/// These two bound the work that one line can cause.
const MAX_DEPTH: usize = 12;
const MAX_FALSE_STARTS: usize = 32;

/// Keys that a row has from its start to its end, and that other programs' lines do not.
const ROW_KEYS: [&str; 14] = [
    VERSION_KEY,
    "gpu_hour_price",
    "idle_limit_seconds",
    "active_seconds",
    "inactive_seconds",
    "unknown_seconds",
    "busy_seconds",
    "unallocated_seconds",
    "unhealthy_seconds",
    "memory_byte_seconds",
    "memory_seconds",
    "near_oom_events",
    "recovered_seconds",
    "inactive_seconds_by_phase",
];

/// The agent's log quotes what users write, but no name of theirs has room for this many keys.
const MAX_KEYS_IN_A_MESSAGE: usize = 9;

const LEVELS: [&str; 4] = ["ERROR", "WARN", "INFO", "DEBUG"];

/// How the agent begins each row.
const ROW_START: &str = "{\"gpuwarden_ledger\":";

pub(super) enum FoundRow {
    Whole(Box<LedgerRow>),
    Damaged { id: Option<String>, cause: RowDamage },
}

/// Container runtimes split a long line, so it may take several to make one.
#[derive(Default)]
pub(super) struct LogLineReader {
    /// The start of a line of stdout.
    unfinished: String,
}

impl LogLineReader {
    pub(super) fn read(&mut self, line: &[u8]) -> Vec<FoundRow> {
        let line = String::from_utf8_lossy(line);
        let mut search =
            RowSearch { found: Vec::new(), has_bad_bytes: matches!(line, Cow::Owned(_)) };
        let line = line.trim_end_matches(['\r', '\n']);
        match self.stdout_part(line) {
            Some(StdoutPart { text, is_last }) => {
                self.unfinished += &text;
                if is_last || self.unfinished.len() > MAX_LINE_BYTES {
                    search.line(&std::mem::take(&mut self.unfinished), 0);
                }
            }
            None => search.line(line, 0),
        }
        // A crash leaves zeros where the file's last blocks were never written.
        if line.contains('\0') {
            search.found.push(FoundRow::Damaged { id: None, cause: RowDamage::ZeroBytes });
        }
        search.found
    }

    /// Call it at the end of the file, where a split line may lack its last part.
    pub(super) fn finish(&mut self) -> Vec<FoundRow> {
        let mut search = RowSearch { found: Vec::new(), has_bad_bytes: false };
        search.line(&std::mem::take(&mut self.unfinished), 0);
        search.found
    }

    /// Recognizes a part of a line that CRI or Docker has split.
    fn stdout_part<'a>(&self, line: &'a str) -> Option<StdoutPart<'a>> {
        #[derive(Deserialize)]
        struct DockerLine {
            log: String,
            stream: String,
        }
        const DOCKER_PART_BYTES: usize = 16 << 10;

        let is_continued = !self.unfinished.is_empty();
        if line.starts_with("{\"log\":") && (is_continued || line.len() > DOCKER_PART_BYTES) {
            let DockerLine { log, stream } = serde_json::from_str(line).ok()?;
            let is_last = log.ends_with('\n') || log.len() < DOCKER_PART_BYTES;
            return (stream == "stdout").then_some(StdoutPart { text: log.into(), is_last });
        }
        let (_time, rest) = line.split_once(' ')?;
        if let Some(part) = rest.strip_prefix("stdout P ") {
            return Some(StdoutPart { text: part.into(), is_last: false });
        }
        let part = rest.strip_prefix("stdout F").filter(|_| is_continued)?;
        Some(StdoutPart { text: part.strip_prefix(' ').unwrap_or(part).into(), is_last: true })
    }
}

struct StdoutPart<'a> {
    text: Cow<'a, str>,
    is_last: bool,
}

/// The search of one line. It has a method for each form that a row may be wrapped in.
struct RowSearch {
    found: Vec<FoundRow>,
    /// Whether the line has bytes that are not UTF-8, and so were replaced.
    has_bad_bytes: bool,
}

impl RowSearch {
    /// A whole line, or the string in which a collector has one.
    fn line(&mut self, line: &str, depth: usize) {
        let line = line.trim();
        if is_row_fragment(line) && !is_agents_message(line) {
            return self.damaged(line, RowDamage::CutShort);
        }
        if line.contains("\"MESSAGE\":null") && line.contains("\"__CURSOR\":") {
            return self.damaged("", RowDamage::OmittedByJournalctl);
        }
        let is_plain_row = line.starts_with(ROW_START);
        if !is_plain_row && (!may_hold_a_row(line) || is_agents_message(line)) {
            return;
        }
        self.json_values_in(line, depth);
    }

    /// Searches each JSON value in the line, and the text between them.
    fn json_values_in(&mut self, line: &str, depth: usize) {
        let mut unread = line;
        let mut false_starts = 0;
        // The text since the last JSON value begins here.
        let mut text = line;
        // Indented JSON has each string on a line of its own.
        let openers: &[char] = if line.starts_with('"') { &['{', '[', '"'] } else { &['{', '['] };
        while false_starts < MAX_FALSE_STARTS
            && let Some(start) = unread.find(openers)
        {
            let candidate = &unread[start..];
            let mut values = serde_json::Deserializer::from_str(candidate).into_iter::<&RawValue>();
            match values.next() {
                Some(Ok(value)) if is_worth_searching(value) => {
                    self.text(&text[..text.len() - candidate.len()]);
                    self.value(value, depth);
                    text = &candidate[values.byte_offset()..];
                    unread = text;
                }
                Some(Ok(_)) => unread = &candidate[values.byte_offset()..],
                Some(Err(_)) | None => {
                    false_starts += 1;
                    unread = &candidate[1..];
                }
            }
        }
        self.text(text);
    }

    /// Text that could not be read as JSON is a damaged row if it has a row's key.
    fn text(&mut self, text: &str) {
        if has_row_key(text) {
            self.damaged(text, RowDamage::NotJson);
        }
    }

    fn value(&mut self, value: &RawValue, depth: usize) {
        let json = value.get();
        if depth > MAX_DEPTH {
            return self.text(json);
        }
        let searched = match json.as_bytes() {
            [b'{', ..] => serde_json::from_str(json).map(|fields| self.object(json, fields, depth)),
            [b'"', ..] => serde_json::from_str(json).map(|text: String| {
                for line in text.lines() {
                    self.line(line, depth + 1);
                }
            }),
            // journalctl writes a message that is not plain text as a list of bytes.
            [b'[', b'0'..=b'9', ..] if let Ok(bytes) = serde_json::from_str::<Vec<u8>>(json) => {
                let line = String::from_utf8_lossy(&bytes);
                self.has_bad_bytes |= matches!(line, Cow::Owned(_));
                return self.line(&line, depth + 1);
            }
            [b'[', ..] => serde_json::from_str(json).map(|items: Vec<&RawValue>| {
                for item in items {
                    self.value(item, depth + 1);
                }
            }),
            _ => Ok(()),
        };
        if searched.is_err() {
            self.text(json);
        }
    }

    fn object(&mut self, json: &str, fields: JsonFields, depth: usize) {
        let row_keys = ROW_KEYS.iter().filter(|key| fields.contains_key(**key)).count();
        if fields.contains_key(VERSION_KEY) {
            self.row(json, &fields);
        } else if row_keys > MAX_KEYS_IN_A_MESSAGE {
            self.damaged(json, RowDamage::MissingField(VERSION_KEY));
        } else if !is_agents_record(json, &fields) {
            for value in fields.values() {
                self.value(value, depth + 1);
            }
        }
    }

    fn row(&mut self, json: &str, fields: &JsonFields) {
        if self.has_bad_bytes && json.contains(char::REPLACEMENT_CHARACTER) {
            return self.damaged(json, RowDamage::NotUtf8);
        }
        match row::parse(json, fields) {
            Ok(row) => self.found.push(FoundRow::Whole(row.into())),
            Err(cause) => self.damaged(json, cause),
        }
    }

    fn damaged(&mut self, text: &str, cause: RowDamage) {
        self.found.push(FoundRow::Damaged { id: only_id(text), cause });
    }
}

/// Whether it is a row's start or end, so short that it has no whole key.
fn is_row_fragment(line: &str) -> bool {
    let is_start = (2..ROW_START.len()).any(|length| line.ends_with(&ROW_START[..length]));
    is_start || (line.ends_with("}}") && !line.trim_end_matches("{}}").contains('{'))
}

fn is_worth_searching(value: &RawValue) -> bool {
    // A key by itself belongs to the text around it.
    let is_key = ROW_KEYS.contains(&value.get().trim_matches('"'));
    may_hold_a_row(value.get()) && !is_key
}

/// No key shows in journalctl's list of bytes, or in a string with only a row's first letters.
fn may_hold_a_row(text: &str) -> bool {
    has_row_key(text) || text.contains(r#""MESSAGE":["#) || text.contains(r#""{\"g"#)
}

fn has_row_key(text: &str) -> bool {
    text.starts_with(ROW_START) || row_keys_in(text).next().is_some()
}

/// Those of `ROW_KEYS` that the text has as keys, however often their quotes have been escaped.
fn row_keys_in(text: &str) -> impl Iterator<Item = &str> {
    text.split('"').zip(text.split('"').skip(1)).filter_map(|(quoted, after)| {
        let key = quoted.trim_end_matches('\\');
        // CSV doubles each quote.
        let is_key = after.is_empty() || after.trim_start().starts_with([':', '=']);
        (is_key && ROW_KEYS.contains(&key)).then_some(key)
    })
}

/// Whether it is a line of the agent's own log, as text or as JSON.
fn is_agents_message(line: &str) -> bool {
    let as_text = |level: &str| line.split_once(&format!("Z {level:>5} "));
    let as_json =
        |level: &str| line.split_once(&format!("Z\",\"level\":\"{level}\",\"message\":\""));
    let Some((before, message)) = LEVELS.iter().find_map(|level| as_text(level).or(as_json(level)))
    else {
        return false;
    };
    // A collector's line can have the same form, with a row for its message.
    !has_row_key(before)
        && !message.starts_with('{')
        && row_keys_in(message).count() <= MAX_KEYS_IN_A_MESSAGE
}

/// The same, for a line of JSON whose fields a collector has reordered or mixed with its own.
fn is_agents_record(json: &str, fields: &JsonFields) -> bool {
    let text = |key: &str| Some(fields.get(key)?.get().trim_matches('"'));
    text("level").is_some_and(|level| LEVELS.contains(&level))
        && text("message").is_some_and(|message| !message.starts_with('{'))
        && row_keys_in(json).count() <= MAX_KEYS_IN_A_MESSAGE
}

/// The id of a damaged row, if it can be read and the text is of no more than one row.
fn only_id(text: &str) -> Option<String> {
    const MAX_ID_BYTES: usize = 256;
    let keys: Vec<_> = row_keys_in(text).take(ROW_KEYS.len() + 1).collect();
    let has_several_rows = (1..keys.len()).any(|index| keys[..index].contains(&keys[index]));
    let unescaped = text.replace('\\', "");
    let (_, rest) = unescaped.split_once("\"id\":\"")?;
    let (id, _) = rest.split_once('"')?;
    (!has_several_rows && id.len() <= MAX_ID_BYTES).then(|| id.into())
}
