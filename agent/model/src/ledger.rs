//! A row of the ledger. It is stored and logged as it is here, so a change needs a migration.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::finding::Finding;

/// One job on one GPU or MIG instance within one hour, or the time that nobody held a GPU. Rows
/// only ever add to each other. Times are in Unix seconds, and seconds are GPU-seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LedgerRow {
    /// Unique across nodes and runs.
    pub id: String,
    pub node: String,
    pub started_at: f64,
    pub ended_at: f64,
    pub uuid: String,
    pub gpu: u32,
    pub model: Option<String>,
    pub mig_instance: Option<u32>,
    pub currency: String,
    pub gpu_hour_price: Option<f64>,

    /// These are `None` for time that nobody held.
    pub scheduler: Option<String>,
    pub job_id: Option<String>,
    pub job_name: Option<String>,
    /// The uid as text, where the name could not be looked up.
    pub user: Option<String>,
    pub uid: Option<u32>,
    pub team: Option<String>,
    pub pod_namespace: Option<String>,
    /// The limit that the job chose for itself.
    pub idle_limit_seconds: Option<f64>,
    /// Those of the whole job on this node, up to the row's end.
    pub findings: Arc<[Finding]>,

    /// Whether the agent was down, and made the row when it started again.
    #[serde(default)]
    pub is_downtime: bool,

    #[serde(flatten)]
    pub amounts: Amounts,
    /// What is left of `inactive_seconds` lay in no phase.
    #[serde(default)]
    pub inactive_seconds_by_phase: BTreeMap<String, f64>,
}

impl LedgerRow {
    /// Another row of the same job, GPU and time.
    pub fn with(&self, amounts: Amounts) -> Self {
        Self { amounts, inactive_seconds_by_phase: BTreeMap::new(), ..self.clone() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amounts {
    pub active_seconds: f64,
    pub inactive_seconds: f64,
    pub unknown_seconds: f64,
    pub idle_seconds: f64,
    pub busy_seconds: Option<f64>,
    pub energy_joules: Option<f64>,
    pub unallocated_seconds: f64,
    pub unhealthy_seconds: f64,
    pub peak_memory_bytes: Option<f64>,
    /// Memory integrated over `memory_seconds`, in which it could be read.
    pub memory_byte_seconds: f64,
    pub memory_seconds: f64,
    pub near_oom_events: u32,
    /// By the reaper.
    pub recovered_seconds: f64,
}

/// What is unknown adds nothing, and a sum of unknowns is unknown.
pub fn add_known(sum: &mut Option<f64>, more: Option<f64>) {
    *sum = more.map(|more| sum.unwrap_or(0.0) + more).or(*sum);
}

impl Amounts {
    /// For a job, that is what it is billed.
    pub fn seconds(&self) -> f64 {
        self.active_seconds
            + self.inactive_seconds
            + self.unknown_seconds
            + self.unallocated_seconds
            + self.unhealthy_seconds
    }

    pub fn mean_memory_bytes(&self) -> Option<f64> {
        (self.memory_seconds > 0.0).then(|| self.memory_byte_seconds / self.memory_seconds)
    }

    /// Takes `share` of all but the peak and the events.
    pub fn add(&mut self, more: &Self, share: f64) {
        self.active_seconds += share * more.active_seconds;
        self.inactive_seconds += share * more.inactive_seconds;
        self.unknown_seconds += share * more.unknown_seconds;
        self.idle_seconds += share * more.idle_seconds;
        add_known(&mut self.busy_seconds, more.busy_seconds.map(|own| share * own));
        add_known(&mut self.energy_joules, more.energy_joules.map(|own| share * own));
        self.unallocated_seconds += share * more.unallocated_seconds;
        self.unhealthy_seconds += share * more.unhealthy_seconds;
        if more.peak_memory_bytes > self.peak_memory_bytes {
            self.peak_memory_bytes = more.peak_memory_bytes;
        }
        self.memory_byte_seconds += share * more.memory_byte_seconds;
        self.memory_seconds += share * more.memory_seconds;
        self.near_oom_events = self.near_oom_events.saturating_add(more.near_oom_events);
        self.recovered_seconds += share * more.recovered_seconds;
    }
}

pub fn add_to_phase(sums: &mut BTreeMap<String, f64>, phase: &str, seconds: f64) {
    match sums.get_mut(phase) {
        Some(sum) => *sum += seconds,
        None => drop(sums.insert(phase.into(), seconds)),
    }
}

/// Of the format of `state.ledger_log`.
pub const LOG_VERSION: u32 = 1;

/// A row as it stands in `state.ledger_log`.
#[derive(Serialize, Deserialize)]
pub struct LogLine {
    pub gpuwarden_ledger: u32,
    #[serde(flatten)]
    pub entry: LedgerRow,
}

/// Which rows are wanted. Times are in Unix seconds.
#[derive(Clone, Debug, Default)]
pub struct LedgerFilter {
    pub since: Option<f64>,
    pub until: Option<f64>,
    pub job: Option<String>,
    pub user: Option<String>,
    /// With `user`, it also finds that user's rows from when the name could not be looked up.
    pub uid: Option<u32>,
}

/// The rows that have not reached the database or the log.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub unsaved_rows: u64,
    pub dropped_rows: u64,
    /// `None` if the ledger has no log.
    pub unlogged_rows: Option<u64>,
}
