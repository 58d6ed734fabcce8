//! Splits the rows of Slurm's tools, whatever their fields hold.

use std::io;

use gpuwarden_io::input::too_large;
use gpuwarden_model::allocation::Problem;

use super::tool::{each_line, unreadable};

/// Slurm allows a job's name and its comment 1 KiB each.
const MAX_ROW_BYTES: usize = 1 << 20;

/// A format for `squeue` that ends each field with a mark that no user can guess.
pub struct Format(pub String);

impl Format {
    pub fn new() -> Self {
        use std::hash::BuildHasher;
        Self(format!("|{:016x}|", std::hash::RandomState::new().hash_one(0)))
    }

    pub fn argument_for(&self, fields: &[&str]) -> String {
        format!(
            "--Format={}",
            Vec::from_iter(fields.iter().map(|field| format!("{field}:0{}", self.0))).join(",")
        )
    }

    /// Runs a tool that prints this format, and shows `each` the rows as they come.
    pub async fn each_row<const N: usize>(
        &self,
        program: &str,
        arguments: &[&str],
        mut each: impl FnMut([&str; N]) -> io::Result<()>,
    ) -> Result<(), Problem> {
        let mut rows = self.splitter();
        each_line(program, arguments, |line| rows.add_line(line, &mut each)).await?;
        rows.finish().map_err(|error| unreadable(program, &error))
    }

    pub(super) fn splitter(&self) -> RowSplitter<'_> {
        RowSplitter { mark: &self.0, row: String::new(), marks: 0 }
    }

    pub(super) fn mismatch() -> io::Error {
        io::Error::other("it is not in the format that was asked for")
    }
}

/// Puts rows together from lines, since a field may hold line ends.
pub(super) struct RowSplitter<'a> {
    mark: &'a str,
    row: String,
    marks: usize,
}

impl RowSplitter<'_> {
    /// Calls `each` if the line ends a row.
    pub(super) fn add_line<const N: usize>(
        &mut self,
        line: &str,
        each: impl FnOnce([&str; N]) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.row.len() + line.len() > MAX_ROW_BYTES {
            return Err(too_large("one job", MAX_ROW_BYTES));
        }
        self.row += line;
        self.marks += line.matches(self.mark).count();
        if self.marks < N {
            return Ok(());
        }
        let mut parts = self.row.split(self.mark);
        let fields = std::array::from_fn(|_| parts.next().unwrap_or_default());
        if self.marks > N || parts.any(|rest| !rest.trim().is_empty()) {
            return Err(Format::mismatch());
        }
        each(fields)?;
        self.row.clear();
        self.marks = 0;
        Ok(())
    }

    pub(super) fn finish(self) -> io::Result<()> {
        if self.row.trim().is_empty() { Ok(()) } else { Err(Format::mismatch()) }
    }
}
