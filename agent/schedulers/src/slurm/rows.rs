//! Splits the rows of Slurm's tools, whatever their fields hold.

use std::hash::{BuildHasher, RandomState};
use std::io;

use gpuwarden_io::input::too_large;
use gpuwarden_model::allocation::Problem;

use super::tool::{ToolError, stream_lines};

/// Slurm allows a job's name and its comment 1 KiB each.
const MAX_ROW_BYTES: usize = 1 << 20;

/// A format for `squeue` and `sacct`. Each field ends with this delimiter, which no user can guess.
pub struct RowFormat(pub String);

impl RowFormat {
    #[expect(clippy::new_without_default, reason = "each one is different")]
    pub fn new() -> Self {
        Self(format!("|{:016x}|", RandomState::new().hash_one(0)))
    }

    /// The option with which `squeue` prints these fields.
    pub fn argument_for(&self, fields: &[&str]) -> String {
        let columns: Vec<_> = fields.iter().map(|field| format!("{field}:0{}", self.0)).collect();
        format!("--Format={}", columns.join(","))
    }

    /// Gives `on_row` each row as it comes, or returns a problem to show to the operator.
    pub async fn each_row<const N: usize>(
        &self,
        program: &'static str,
        arguments: &[&str],
        on_row: impl FnMut([&str; N]) -> io::Result<()>,
    ) -> Result<(), Problem> {
        Ok(self.stream_rows(program, arguments, on_row).await?)
    }

    /// Runs a tool that prints this format.
    pub(super) async fn stream_rows<const N: usize>(
        &self,
        program: &'static str,
        arguments: &[&str],
        mut on_row: impl FnMut([&str; N]) -> io::Result<()>,
    ) -> Result<(), ToolError> {
        let mut splitter = self.splitter();
        stream_lines(program, arguments, |line| splitter.add_line(line, &mut on_row)).await?;
        splitter.finish().map_err(|cause| ToolError::Unreadable { program, cause })
    }

    pub(super) fn splitter(&self) -> RowSplitter<'_> {
        RowSplitter { delimiter: &self.0, row: String::new(), fields_in_row: 0 }
    }
}

pub(super) fn wrong_format() -> io::Error {
    io::Error::other("it is not in the format that was asked for")
}

/// Puts rows together from lines, since a field may hold line ends.
pub(super) struct RowSplitter<'a> {
    delimiter: &'a str,
    row: String,
    fields_in_row: usize,
}

impl RowSplitter<'_> {
    /// Calls `on_row` if the line ends a row.
    pub(super) fn add_line<const N: usize>(
        &mut self,
        line: &str,
        on_row: impl FnOnce([&str; N]) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.row.len() + line.len() > MAX_ROW_BYTES {
            return Err(too_large("one job", MAX_ROW_BYTES));
        }
        self.row += line;
        self.fields_in_row += line.matches(self.delimiter).count();
        if self.fields_in_row < N {
            return Ok(());
        }

        let mut parts = self.row.split(self.delimiter);
        let fields = std::array::from_fn(|_| parts.next().unwrap_or_default());
        let has_trailing_text = parts.any(|rest| !rest.trim().is_empty());
        if self.fields_in_row > N || has_trailing_text {
            return Err(wrong_format());
        }
        on_row(fields)?;

        self.row.clear();
        self.fields_in_row = 0;
        Ok(())
    }

    pub(super) fn finish(self) -> io::Result<()> {
        if self.row.trim().is_empty() { Ok(()) } else { Err(wrong_format()) }
    }
}
