//! The database's tables. A released step is never changed: add another.

use rusqlite::Connection;

/// The schema's version is the number of these that have been applied.
const STEPS: [&str; 1] = ["
    CREATE TABLE memory (
        name TEXT PRIMARY KEY,
        json TEXT NOT NULL
    ) STRICT;
    CREATE TABLE incidents (
        id INTEGER PRIMARY KEY,
        opened_at REAL NOT NULL,
        closed_at REAL,
        resolution TEXT,
        summary TEXT NOT NULL,
        causes_json TEXT NOT NULL
    ) STRICT;
    CREATE TABLE recordings (
        incident INTEGER PRIMARY KEY,
        gzipped_json BLOB NOT NULL
    ) STRICT;
    CREATE TABLE actions (
        id INTEGER PRIMARY KEY,
        at REAL NOT NULL,
        action TEXT NOT NULL,
        mode TEXT NOT NULL,
        outcome TEXT NOT NULL,
        incident INTEGER,
        detail TEXT NOT NULL
    ) STRICT;
"];

pub(super) const VERSION: u32 = STEPS.len() as u32;

pub(super) fn version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// All the steps that are missing, or none of them.
pub(super) fn migrate(connection: &mut Connection) -> rusqlite::Result<()> {
    let from = version(connection)?;
    if from < VERSION {
        let transaction = connection.transaction()?;
        STEPS[from as usize..].iter().try_for_each(|step| transaction.execute_batch(step))?;
        transaction.pragma_update(None, "user_version", VERSION)?;
        transaction.commit()?;
    }
    Ok(())
}
