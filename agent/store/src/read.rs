//! Reads the database, whether or not an agent is writing it, and never changes it.

use std::path::Path;
use std::time::Duration;

use gpuwarden_model::incident::{ActionRecord, Incident, RECENT_INCIDENTS};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension};

use super::cell::Cells;
use super::{FILE, StoreError, StoredState, schema};
use crate::checkpoint::{Checkpoint, ValueReader};

pub struct Reader {
    pub(super) connection: Connection,
    /// It is lower than ours until an agent of this release has run.
    pub(super) version: u32,
}

impl Reader {
    /// `None` if nothing has been stored there.
    pub fn open(dir: &Path) -> Result<Option<Self>, StoreError> {
        let path = dir.join(FILE);
        // Closing the file here would cancel the lock of this process's writer.
        match access(&path, AccessFlags::R_OK) {
            Err(Errno::ENOENT) => return Ok(None),
            allowed => allowed.map_err(std::io::Error::from)?,
        }
        let open = |query: &str| {
            let encoded: String = path
                .as_os_str()
                .as_encoded_bytes()
                .iter()
                .map(|byte| format!("%{byte:02x}"))
                .collect();
            let flags = OpenFlags::SQLITE_OPEN_READ_ONLY
                | OpenFlags::SQLITE_OPEN_URI
                | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let connection = Connection::open_with_flags(format!("file:{encoded}{query}"), flags)?;
            connection.busy_timeout(Duration::from_secs(2))?;
            Ok::<_, rusqlite::Error>((schema::version(&connection)?, connection))
        };
        // Even a reader makes files for the write-ahead log, which a full disk has no room for.
        let has_log = path.with_extension("db-wal").metadata().is_ok_and(|log| log.len() > 0);
        let (version, connection) = open("").or_else(|error| match error.sqlite_error_code() {
            Some(
                ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::DatabaseBusy,
            ) => Err(error),
            _ if has_log => Err(error),
            _ => open("?immutable=1"),
        })?;
        match version {
            0 => Ok(None),
            1..=schema::VERSION => Ok(Some(Self { connection, version })),
            _ => Err(StoreError::Newer { version }),
        }
    }

    pub(super) fn check(&self) -> Result<(), StoreError> {
        let verdict: String =
            self.connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict == "ok" { Ok(()) } else { Err(StoreError::Corrupt(verdict.replace('\n', " "))) }
    }

    pub(super) fn saved<C: Checkpoint>(&self) -> Result<StoredState<C>, StoreError> {
        let mut incidents = self.incidents(RECENT_INCIDENTS)?;
        incidents.reverse();
        let checkpoint = C::read(&ValueReader { connection: &self.connection })?;
        Ok(StoredState { checkpoint, incidents })
    }

    /// The newest first.
    pub fn incidents(&self, most: usize) -> Result<Vec<Incident>, StoreError> {
        let mut query = self.connection.prepare("SELECT id, opened_at, closed_at, resolution, summary, causes_json FROM incidents ORDER BY id DESC")?;
        let rows = query.query_map([], |row| {
            let cells = Cells { table: "incidents", row };
            Ok(Incident {
                id: cells.get::<i64>(0) as u64,
                opened_at: cells.get(1),
                closed_at: cells.get(2),
                resolution: cells.get(3),
                summary: cells.get(4),
                causes: cells.json(5),
            })
        })?;
        Ok(rows.take(most).collect::<Result<_, _>>()?)
    }

    pub fn recording(&self, incident: u64) -> Result<Option<Vec<u8>>, StoreError> {
        let query = "SELECT gzipped_json FROM recordings WHERE incident = ?";
        Ok(self.connection.query_row(query, [incident as i64], |row| row.get(0)).optional()?)
    }

    /// The oldest first.
    pub fn actions(&self) -> Result<Vec<ActionRecord>, StoreError> {
        let job = if self.version < 2 { "NULL" } else { "job_json" };
        let mut query = self.connection.prepare(&format!(
            "SELECT id, at, action, mode, outcome, incident, detail, {job} FROM actions ORDER BY id"
        ))?;
        let rows = query.query_map([], |row| {
            let cells = Cells { table: "actions", row };
            Ok(ActionRecord {
                at: cells.get(1),
                action: cells.get(2),
                mode: cells.get(3),
                outcome: cells.get(4),
                incident: cells.get::<Option<i64>>(5).map(|id| id as u64),
                detail: cells.get(6),
                job: cells.json(7),
            })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}
