//! The records of what happened and of what was done. They are stored and served under these
//! field names. Their words are kept as text, so that those of a newer release can be shown.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use crate::reaper::JobEvidence;
use crate::time::UnixTime;

pub const MAX_CAUSES: usize = 64;

/// How an incident was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[strum(serialize_all = "snake_case")]
pub enum IncidentResolution {
    Acknowledged,
    /// A person has returned the node to service although the fault is still present.
    Accepted,
    Recovered,
}

/// What was done to the node or to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Cordon,
    Uncordon,
    Acknowledge,
    Recover,
    Warn,
    Withdraw,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ActionOutcome {
    Done,
    /// A dry run would have done it.
    Recorded,
    Skipped,
    Blocked,
    Failed,
}

/// A time in which the node had a critical fault.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub id: u64,
    pub opened_at: UnixTime,
    pub closed_at: Option<UnixTime>,
    /// An `IncidentResolution`.
    pub resolution: Option<String>,
    /// The first is the one that opened it. There is none if it is known only from its cordon.
    pub causes: Vec<Cause>,
    /// As in the cordon's reason.
    pub summary: String,
}

impl Incident {
    /// Adds the causes that the incident does not have yet. Returns whether there were any.
    pub fn add_causes(&mut self, mut causes: Vec<Cause>) -> bool {
        causes.retain(|new| !self.causes.iter().any(|known| known.is_same_fault(new)));
        if causes.is_empty() || self.causes.len() >= MAX_CAUSES {
            return false;
        }
        self.causes.extend(causes);
        true
    }
}

impl Cause {
    fn is_same_fault(&self, other: &Self) -> bool {
        let is_same_gpu = self.uuid.is_some() && self.uuid == other.uuid;
        self.rule == other.rule && (self.device == other.device || is_same_gpu)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub at: UnixTime,
    /// As in `GPU 3`.
    pub device: String,
    pub gpu: Option<u32>,
    pub uuid: Option<String>,
    pub serial: Option<String>,
    pub pci_bus_id: Option<String>,
    /// The name of a `Rule`.
    pub rule: String,
    pub kind: String,
    pub xid: Option<u32>,
    pub evidence: String,
    pub advice: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActionRecord {
    pub at: UnixTime,
    /// An `Action`.
    pub action: String,
    pub mode: String,
    /// An `ActionOutcome`.
    pub outcome: String,
    pub incident: Option<u64>,
    pub detail: String,
    #[serde(flatten)]
    pub job: Option<Box<JobEvidence>>,
}

/// The number of incidents that are kept in memory for `/api/v1/incidents`.
pub const RECENT_INCIDENTS: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AuditRecord {
    /// The incident has opened, gained a cause or closed.
    Incident(Incident),
    Action(ActionRecord),
}

/// New ids for the incidents that opened before the database could be read. They follow the stored ones.
#[derive(Debug, Default)]
pub struct Renumbering {
    pub offset: u64,
    /// A node has one open incident, so this run's joins the stored one. These are the two ids.
    pub joined: Option<(u64, u64)>,
}

impl Renumbering {
    pub fn of(&self, id: u64) -> u64 {
        match self.joined {
            Some((of_this_run, stored)) if id == of_this_run => stored,
            _ => id + self.offset,
        }
    }

    pub fn apply_to(&self, records: &mut [AuditRecord]) {
        for record in records {
            match record {
                AuditRecord::Incident(incident) => incident.id = self.of(incident.id),
                AuditRecord::Action(action) => {
                    action.incident = action.incident.map(|id| self.of(id))
                }
            }
        }
    }
}
