//! Reads one value of a row. A damaged value costs only itself, with a warning.

use rusqlite::Row;
use rusqlite::types::FromSql;
use serde::de::DeserializeOwned;

use super::lenient::{self, Decoded};

/// A row whose first column identifies it.
pub(super) struct Cells<'a> {
    pub(super) table: &'static str,
    pub(super) row: &'a Row<'a>,
}

impl Cells<'_> {
    pub(super) fn get<T: FromSql + Default>(&self, column: usize) -> T {
        self.row.get(column).unwrap_or_else(|error| {
            self.warn(self.name(column), &error.to_string());
            T::default()
        })
    }

    /// NULL gives the default.
    pub(super) fn json<T: DeserializeOwned + Default>(&self, column: usize) -> T {
        let Some(text) = self.get::<Option<String>>(column) else { return T::default() };
        let Decoded { value, skipped } = lenient::decode(&text);
        for cause in skipped {
            self.warn(self.name(column), &cause);
        }
        value
    }

    fn name(&self, column: usize) -> &str {
        self.row.as_ref().column_name(column).unwrap_or_default()
    }

    pub(super) fn warn(&self, column: &str, cause: &str) {
        let number = self.row.get::<_, i64>(0).map(|number| number.to_string());
        let key = number.or_else(|_| self.row.get(0)).unwrap_or_default();
        tracing::warn!(
            "skipping a stored value that is damaged or from a newer release, in {}.{column} of row {key}: {cause}",
            self.table
        );
    }
}
