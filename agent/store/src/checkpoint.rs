//! The values that the agent needs to carry on after a restart. The store keeps each as JSON under
//! a name, in the table `memory`, and knows nothing else about them.

use std::collections::BTreeSet;

use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cell::{Cells, json, stored_text};
use crate::error::StoreError;
use crate::lenient;

/// A set of named values that is saved in one transaction with the ledger's rows.
pub trait Checkpoint: Clone + Default + Serialize + DeserializeOwned + Send + 'static {
    fn read(values: &ValueReader) -> Result<Self, StoreError>;
    fn write(&self, values: &mut ValueWriter) -> Result<(), StoreError>;
}

/// For a writer that has only rows to store.
impl Checkpoint for () {
    fn read(_: &ValueReader) -> Result<Self, StoreError> {
        Ok(())
    }

    fn write(&self, _: &mut ValueWriter) -> Result<(), StoreError> {
        Ok(())
    }
}

pub struct ValueReader<'a> {
    pub(crate) connection: &'a Connection,
}

impl ValueReader<'_> {
    /// A value that is missing, or a part of one that cannot be read, gets its default.
    pub fn get<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, StoreError> {
        let query = "SELECT name, json FROM memory WHERE name = ?";
        let read = |row: &rusqlite::Row| Ok(Cells { table: "memory", row }.json(1));
        let found = self.connection.query_row(query, [name], read);
        Ok(found.optional()?.unwrap_or_default())
    }
}

pub struct ValueWriter<'a> {
    pub(crate) connection: &'a Connection,
    /// The values that are known to hold nothing from a newer release.
    pub(crate) plain_values: BTreeSet<&'static str>,
}

impl ValueWriter<'_> {
    /// Keeps whatever a newer release has added to the stored value.
    pub fn put<T>(&mut self, name: &'static str, value: &T) -> Result<(), StoreError>
    where
        T: Serialize + DeserializeOwned + Default,
    {
        let mut merged = None;
        if !self.plain_values.contains(name) {
            let query = "SELECT json FROM memory WHERE name = ?";
            let stored = stored_text(self.connection, query, name)?;
            merged = stored.and_then(|stored| lenient::with_unknown_parts(value, &stored));
        }
        if merged.is_none() {
            self.plain_values.insert(name);
        }

        let text = merged.unwrap_or_else(|| json(value));
        let sql = "INSERT INTO memory (name, json) VALUES (?1, ?2)
                   ON CONFLICT DO UPDATE SET json = ?2 WHERE json != ?2";
        self.connection.prepare_cached(sql)?.execute((name, text))?;
        Ok(())
    }
}
