//! Single values in the database. A damaged value costs only itself, with a warning.

use gpuwarden_model::time::UnixTime;
use rusqlite::types::FromSql;
use rusqlite::{Connection, OptionalExtension, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lenient::{self, Decoded};

/// The text of a column that holds JSON.
pub(crate) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every key is a string")
}

/// The text that `query` finds. Damaged text counts as none.
pub(crate) fn stored_text(
    connection: &Connection,
    query: &str,
    key: impl rusqlite::ToSql,
) -> rusqlite::Result<Option<String>> {
    let found = connection.query_row(query, [key], |row| Ok(row.get(0).ok()));
    Ok(found.optional()?.flatten())
}

/// A row whose first column identifies it.
pub(crate) struct Cells<'a> {
    pub(crate) table: &'static str,
    pub(crate) row: &'a Row<'a>,
}

impl Cells<'_> {
    pub(crate) fn get<T: FromSql + Default>(&self, column: usize) -> T {
        self.row.get(column).unwrap_or_else(|error| {
            self.warn(self.name(column), &error.to_string());
            T::default()
        })
    }

    pub(crate) fn time(&self, column: usize) -> UnixTime {
        UnixTime::from_seconds(self.get(column))
    }

    /// NULL gives the default.
    pub(crate) fn json<T: DeserializeOwned + Default>(&self, column: usize) -> T {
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

    pub(crate) fn warn(&self, column: &str, cause: &str) {
        let number = self.row.get::<_, i64>(0).map(|number| number.to_string());
        let key = number.or_else(|_| self.row.get(0)).unwrap_or_default();
        lenient::warn_of_skipped(&format!("{}.{column} of row {key}", self.table), cause);
    }
}
