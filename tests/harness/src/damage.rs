//! Makes inputs for fuzz tests by damaging valid ones at random.
//!
//! `PROPTEST_CASES` sets how many inputs a test gets.

use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Extreme numbers, awkward Unicode, and the characters that have a meaning in our input formats.
#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "0", "-1", "255", "65536", "4294967295", "4294967296", "9223372036854775807", "18446744073709551615",
    "99999999999999999999999", "1e308", "1e-320", "nan", "inf", "é", "İ", "\u{10ffff}", "\u{feff}", "\0", "\r", "\n", "\t",
    " ", "\"", "'", "\\", ",", ";", ":", ".", "=", "-", "/", "#", "%", "&", "*", "[", "]", "(", ")", "{", "}", "[0-99]",
];

const SPLICE_BYTES: usize = 60;

/// One change to an input. Most kinds of change act on `length` bytes from `start`.
#[derive(Clone, Debug)]
struct Edit {
    start: Index,
    length: usize,
    change: EditKind,
}

#[derive(Clone, Debug)]
enum EditKind {
    /// Replaces the bytes with these.
    Replace(Vec<u8>),
    /// Replaces the next word or number with this token.
    ReplaceNextWord(&'static str),
    /// Repeats the bytes this many times.
    Repeat(usize),
    /// Replaces the bytes with a part of a valid input.
    Splice { source: Vec<u8>, from: Index },
    /// Cuts off the rest of the input.
    Truncate,
}

impl Edit {
    fn apply(self, bytes: &mut Vec<u8>) {
        let start = self.start.index(bytes.len() + 1);
        let range = start..bytes.len().min(start + self.length);

        match self.change {
            EditKind::Replace(replacement) => {
                bytes.splice(range, replacement);
            }
            EditKind::ReplaceNextWord(token) => {
                let word = next_word(bytes, start);
                bytes.splice(word, token.bytes());
            }
            EditKind::Repeat(times) => {
                let repeated = bytes[range.clone()].repeat(times);
                bytes.splice(range, repeated);
            }
            EditKind::Splice { source, from } => {
                let from = from.index(source.len() + 1);
                bytes.splice(range, source.into_iter().skip(from).take(SPLICE_BYTES));
            }
            EditKind::Truncate => bytes.truncate(start),
        }
    }
}

/// Finds the first run of letters and digits that begins after `start`.
fn next_word(bytes: &[u8], start: usize) -> Range<usize> {
    let skip_while = |from: usize, matches: fn(&u8) -> bool| {
        from + bytes[from..].iter().take_while(|byte| matches(byte)).count()
    };

    let current_word_end = skip_while(start, u8::is_ascii_alphanumeric);
    let word_start = skip_while(current_word_end, |byte| !byte.is_ascii_alphanumeric());
    let word_end = skip_while(word_start, u8::is_ascii_alphanumeric);
    word_start..word_end
}

/// Returns a strategy that picks one of the `valid` inputs and makes one to four edits to it.
pub fn damaged(valid: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> BoxedStrategy<Vec<u8>> {
    let valid: Vec<Vec<u8>> = valid.into_iter().map(Into::into).collect();
    let input = select(valid);

    let splice = (input.clone(), any::<Index>())
        .prop_map(|(source, from)| EditKind::Splice { source, from });
    let change = prop_oneof![
        2 => prop::collection::vec(any::<u8>(), 0..3).prop_map(EditKind::Replace),
        4 => select(TOKENS).prop_map(|token| EditKind::Replace(token.into())),
        8 => select(TOKENS).prop_map(EditKind::ReplaceNextWord),
        2 => select(&[2, 3, 40, 3_000][..]).prop_map(EditKind::Repeat),
        3 => splice,
        1 => Just(EditKind::Truncate),
    ];
    let length = prop_oneof![0..2_usize, 0..24_usize];
    let edit = (any::<Index>(), length, change).prop_map(|(start, length, change)| Edit {
        start,
        length,
        change,
    });
    let edits = prop::collection::vec(edit, 1..5);

    let apply_edits = |(mut bytes, edits): (Vec<u8>, Vec<Edit>)| {
        for edit in edits {
            edit.apply(&mut bytes);
        }
        bytes
    };
    (input, edits).prop_map(apply_edits).boxed()
}

/// Like [`damaged`], but returns text. Bytes that are not UTF-8 become replacement characters.
pub fn damaged_text(valid: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> BoxedStrategy<String> {
    damaged(valid).prop_map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).boxed()
}
