//! The database's tables. A released step is never changed: add another.

use rusqlite::Connection;

/// The schema's version is the number of these that have been applied.
const STEPS: [&str; 3] = [
    "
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
",
    "
    ALTER TABLE actions ADD COLUMN job_json TEXT;
    CREATE TABLE ledger (
        id TEXT NOT NULL UNIQUE,
        state INTEGER NOT NULL,
        node TEXT NOT NULL,
        started_at REAL NOT NULL,
        ended_at REAL NOT NULL,
        uuid TEXT NOT NULL,
        gpu INTEGER NOT NULL,
        model TEXT,
        mig_instance INTEGER,
        currency TEXT NOT NULL,
        gpu_hour_price REAL,
        scheduler TEXT,
        job_id TEXT,
        job_name TEXT,
        user TEXT,
        team TEXT,
        pod_namespace TEXT,
        idle_limit_seconds REAL,
        findings_json TEXT,
        phases_json TEXT,
        active_seconds REAL NOT NULL,
        inactive_seconds REAL NOT NULL,
        unknown_seconds REAL NOT NULL,
        idle_seconds REAL NOT NULL,
        busy_seconds REAL,
        energy_joules REAL,
        unallocated_seconds REAL NOT NULL,
        unhealthy_seconds REAL NOT NULL,
        peak_memory_bytes REAL,
        memory_byte_seconds REAL NOT NULL,
        memory_seconds REAL NOT NULL,
        near_oom_events INTEGER NOT NULL,
        recovered_seconds REAL NOT NULL
    ) STRICT;
    CREATE INDEX ledger_by_job ON ledger (job_id);
    CREATE INDEX ledger_unfinished ON ledger (state) WHERE state < 2;
",
    "
    ALTER TABLE ledger ADD COLUMN uid INTEGER;
    ALTER TABLE ledger ADD COLUMN is_downtime INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE ledger ADD COLUMN stored_at REAL;
    ALTER TABLE incidents ADD COLUMN stored_at REAL;
    ALTER TABLE actions ADD COLUMN stored_at REAL;
",
];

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
        if from > 0 {
            tracing::info!("migrated the database from schema {from} to schema {VERSION}");
        }
    }
    Ok(())
}
