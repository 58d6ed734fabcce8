//! The ledger's table. A row is written whole under its id, so writing it again changes nothing.

use gpuwarden_model::ledger::{Amounts, LedgerFilter, LedgerRow};
use rusqlite::{Connection, Row, params};

use super::cell::Cells;
use super::write::json;
use super::{Reader, StoreError};

/// A row's `state`. Once it is logged, it is 2.
#[derive(Clone, Copy)]
pub(super) enum State {
    Open = 0,
    /// It has yet to go into `state.ledger_log`.
    Closed = 1,
}

macro_rules! columns {
    ($($field:ident),* ; $($amount:ident),*) => {
        const COLUMNS: &str = concat!($(stringify!($field), ", ",)* $(stringify!($amount), ", ",)* "findings_json, phases_json, uid, is_downtime");

        pub(super) fn put(connection: &Connection, state: State, entry: &LedgerRow, stored_at: f64) -> rusqlite::Result<()> {
            let findings = (!entry.findings.is_empty()).then(|| json(&entry.findings));
            let phases = Some(&entry.inactive_seconds_by_phase).filter(|own| !own.is_empty()).map(json);
            let values = params![state as u8, stored_at, $(entry.$field,)* $(entry.amounts.$amount,)* findings, phases, entry.uid, entry.is_downtime];
            // An update keeps the row's place, by which readers page.
            let marks = ["?"].repeat(values.len()).join(", ");
            let news = format!("excluded.{}", COLUMNS.replace(", ", ", excluded."));
            let sql = format!(
                "INSERT INTO ledger (state, stored_at, {COLUMNS}) VALUES ({marks})
                 ON CONFLICT DO UPDATE SET (state, stored_at, {COLUMNS}) = (excluded.state, excluded.stored_at, {news})"
            );
            connection.prepare_cached(&sql)?.execute(values).map(drop)
        }

        /// From a row that has its `rowid` and then `COLUMNS`.
        fn entry(row: &Row) -> LedgerRow {
            let cells = Cells { table: "ledger", row };
            let mut column = 0;
            let mut next = || { column += 1; column };
            let entry = LedgerRow {
                $($field: cells.get(next()),)*
                amounts: Amounts { $($amount: cells.get(next()),)* },
                findings: cells.json(next()),
                inactive_seconds_by_phase: cells.json(next()),
                uid: cells.get(next()),
                is_downtime: cells.get(next()),
            };
            without_damage(entry, &cells)
        }
    };
}

columns!(
    id, node, started_at, ended_at, uuid, gpu, model, mig_instance, currency, gpu_hour_price,
    scheduler, job_id, job_name, user, team, pod_namespace, idle_limit_seconds;
    active_seconds, inactive_seconds, unknown_seconds, idle_seconds, busy_seconds, energy_joules,
    unallocated_seconds, unhealthy_seconds, peak_memory_bytes, memory_byte_seconds, memory_seconds,
    near_oom_events, recovered_seconds
);

fn without_damage(mut entry: LedgerRow, cells: &Cells) -> LedgerRow {
    for name in entry.clear_impossible_figures() {
        cells.warn(name, "it is out of range");
    }
    entry.user = entry.user.or(entry.uid.map(|uid| uid.to_string()));
    entry
}

// Each query below says `state < 2`, since SQLite uses the index of unfinished rows only then.

pub(super) fn close_all(connection: &Connection) -> rusqlite::Result<()> {
    let sql = "UPDATE ledger SET state = 1 WHERE state < 2 AND state = 0";
    connection.prepare_cached(sql)?.execute([]).map(drop)
}

/// The oldest of the closed rows that have yet to be logged. Each comes with the bytes of its id, by
/// which it is found even if they are damaged.
pub(super) fn unlogged(
    connection: &Connection,
    most: u32,
) -> rusqlite::Result<Vec<(Vec<u8>, LedgerRow)>> {
    let sql = format!(
        "SELECT rowid, {COLUMNS} FROM ledger WHERE state < 2 AND state = 1 ORDER BY rowid LIMIT ?"
    );
    let with_id = |row: &Row| Ok((row.get_ref("id")?.as_bytes()?.to_vec(), entry(row)));
    connection.prepare_cached(&sql)?.query_map([most], with_id)?.collect()
}

pub(super) fn count_unlogged(connection: &Connection) -> rusqlite::Result<u32> {
    let sql = "SELECT count(*) FROM ledger WHERE state < 2 AND state = 1";
    connection.prepare_cached(sql)?.query_row([], |row| row.get(0))
}

/// Marks these rows as logged.
pub(super) fn finish(connection: &Connection, ids: &[Vec<u8>]) -> rusqlite::Result<()> {
    let transaction = connection.unchecked_transaction()?;
    for id in ids {
        let sql = "UPDATE ledger SET state = 2 WHERE id = CAST(? AS TEXT)";
        transaction.prepare_cached(sql)?.execute([id])?;
    }
    transaction.commit()
}

/// For when there is no log.
pub(super) fn finish_all(connection: &Connection) -> rusqlite::Result<()> {
    let sql = "UPDATE ledger SET state = 2 WHERE state < 2 AND state = 1";
    connection.prepare_cached(sql)?.execute([]).map(drop)
}

impl Reader {
    /// Shows `visit` at most `most` rows from after that place. Returns the last one's place, if
    /// there may be more.
    pub fn ledger(
        &self,
        selection: &LedgerFilter,
        (after, most): (i64, usize),
        mut visit: impl FnMut(LedgerRow),
    ) -> Result<Option<i64>, StoreError> {
        if self.version < 2 {
            return Ok(None);
        }
        let LedgerFilter { since, until, job, user, uid } = selection;
        let columns = if self.version < 3 {
            COLUMNS.replace("uid, is_downtime", "NULL AS uid, FALSE")
        } else {
            COLUMNS.into()
        };
        let of_job = if job.is_some() { "job_id = ?4" } else { "?4 IS NULL" };
        let mut query = self.connection.prepare(&format!(
            "SELECT rowid, {columns} FROM ledger WHERE rowid > ?1 AND ended_at >= ?2 AND started_at <= ?3
             AND {of_job} AND (?5 IS NULL OR coalesce(uid = ?6, user IN (?5, CAST(?6 AS TEXT)))) ORDER BY rowid"
        ))?;
        let mut rows = query.query(params![
            after,
            since.unwrap_or(f64::MIN),
            until.unwrap_or(f64::MAX),
            job,
            user,
            uid
        ])?;
        let mut place = None;
        for _ in 0..most {
            let Some(row) = rows.next()? else { return Ok(None) };
            place = Some(row.get(0)?);
            visit(entry(row));
        }
        Ok(place)
    }
}
