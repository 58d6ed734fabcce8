//! The last save of an agent that had to stop while another program had its database locked. It waits
//! in a file beside the database, from which the next start takes it.

use std::io::{self, Write};
use std::path::Path;

use gpuwarden_model::incident::AuditRecord;
use gpuwarden_model::ledger::LedgerRow;
use serde::{Deserialize, Serialize};

use super::lenient::{self, Decoded};
use super::{Checkpoint, SaveBatch, StoredState};

pub(super) const FILE: &str = "unsaved.json";

#[derive(Default, Serialize, Deserialize)]
#[serde(default, bound = "C: Checkpoint")]
struct Unsaved<C> {
    /// `None` only if the file is damaged.
    state: Option<C>,
    records: Vec<AuditRecord>,
    rows: Vec<LedgerRow>,
}

pub(super) fn write(dir: &Path, save: &SaveBatch<impl Checkpoint>) -> io::Result<()> {
    let unsaved = Unsaved {
        state: Some(save.checkpoint.clone()),
        records: save.records.clone(),
        rows: [&save.closed_rows[..], &save.open_rows[..]].concat(),
    };
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(&serde_json::to_vec(&unsaved)?)?;
    file.as_file().sync_all()?;
    file.persist(dir.join(FILE)).map(drop).map_err(|failed| failed.error)
}

/// Brings `saved` up to date with the file, if there is one, and returns its rows as a save.
pub(super) fn read<C: Checkpoint>(
    dir: &Path,
    saved: &mut StoredState<C>,
) -> io::Result<Option<SaveBatch<C>>> {
    let bytes = match std::fs::read(dir.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    let Decoded { value, skipped } =
        lenient::decode::<Unsaved<C>>(&String::from_utf8_lossy(&bytes));
    for cause in skipped {
        tracing::warn!(
            "skipping a stored value that is damaged or from a newer release, in {FILE}: {cause}"
        );
    }
    if let Some(checkpoint) = value.state {
        saved.checkpoint = checkpoint;
    }
    for record in &value.records {
        if let AuditRecord::Incident(incident) = record {
            saved.incidents.retain(|stored| stored.id != incident.id);
            saved.incidents.push(incident.clone());
        }
    }
    Ok(Some(SaveBatch { records: value.records, closed_rows: value.rows, ..SaveBatch::default() }))
}

pub(super) fn remove(dir: &Path) -> io::Result<()> {
    match std::fs::remove_file(dir.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
