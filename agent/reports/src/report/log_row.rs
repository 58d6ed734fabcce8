//! Reads one row of a ledger's log, and refuses one that no agent can have written.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use gpuwarden_model::ledger::{LOG_VERSION, LedgerRow, LogLine};
use serde_json::value::RawValue;

pub(super) const VERSION_KEY: &str = "gpuwarden_ledger";

/// The agent writes these even when they are `null`, so a damaged key must not pass for that.
const NULLABLE_KEYS: [&str; 12] = [
    "model",
    "mig_instance",
    "gpu_hour_price",
    "scheduler",
    "job_id",
    "job_name",
    "user",
    "team",
    "pod_namespace",
    "busy_seconds",
    "energy_joules",
    "peak_memory_bytes",
];

pub(super) type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub(super) fn parse(json: &str, fields: &Fields) -> anyhow::Result<LedgerRow> {
    match fields.get(VERSION_KEY).map(|version| version.get().parse::<u32>()) {
        Some(Ok(1..=LOG_VERSION)) => {}
        Some(Ok(version @ 1..)) => {
            bail!("it has version {version} of the format, so upgrade gpuwarden")
        }
        _ => bail!("`{VERSION_KEY}` is no version of the format"),
    }
    // Some collectors drop every field that is null.
    if fields.values().any(|value| value.get() == "null")
        && let Some(key) = NULLABLE_KEYS.iter().find(|key| !fields.contains_key(**key))
    {
        bail!("it lacks the field `{key}`");
    }
    let LogLine { mut entry, .. } = serde_json::from_str(json).map_err(|error| {
        // The place is one within the row, and would be taken for one in the file.
        let place = format!(" at line {} column {}", error.line(), error.column());
        let cause = error.to_string().replace(&place, "");
        anyhow::anyhow!("{}", &cause[..cause.floor_char_boundary(200)])
    })?;
    check(&mut entry)?;
    Ok(entry)
}

fn check(entry: &mut LedgerRow) -> anyhow::Result<()> {
    ensure!(!entry.id.is_empty(), "it has no id");
    ensure!(entry.started_at <= entry.ended_at, "it ends before it starts");
    ensure!(
        entry.scheduler.is_some() == entry.job_id.is_some(),
        "it has only one of `scheduler` and `job_id`"
    );
    for (name, time) in [("started_at", entry.started_at), ("ended_at", entry.ended_at)] {
        ensure!((0.0..1e11).contains(&time), "`{name}` is out of range");
    }
    if let Some(name) = entry.clear_impossible_figures().first() {
        bail!("`{name}` is out of range");
    }
    ensure!(
        entry.amounts.seconds() < entry.most_seconds(),
        "it has more seconds than lie between its start and end"
    );
    Ok(())
}
