//! The records of what happened and of what was done. They are stored and served as they are here.

use serde::{Deserialize, Serialize};

use crate::reaper::JobEvidence;

pub const MAX_CAUSES: usize = 64;

/// Times are in Unix seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub id: u64,
    pub opened_at: f64,
    pub closed_at: Option<f64>,
    /// `acknowledged`, `accepted` or `recovered`.
    pub resolution: Option<String>,
    /// The first is the one that opened it. There is none if it is known only from its cordon.
    pub causes: Vec<Cause>,
    /// As in the cordon's reason.
    pub summary: String,
}

impl Incident {
    /// Adds those that it does not have yet. Returns whether there were any.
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
    pub at: f64,
    /// As in `GPU 3`.
    pub device: String,
    pub gpu: Option<u32>,
    pub uuid: Option<String>,
    pub serial: Option<String>,
    pub pci_bus_id: Option<String>,
    /// Text and no `Rule`, so that the cause of a newer release can be shown.
    pub rule: String,
    pub kind: String,
    pub xid: Option<u32>,
    pub evidence: String,
    pub advice: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActionRecord {
    pub at: f64,
    /// `cordon`, `uncordon`, `acknowledge` or `recover`; or of a job, `warn`, `withdraw` or `end`.
    pub action: String,
    pub mode: String,
    /// `done`, `recorded` in a dry run, `skipped`, `blocked` or `failed`.
    pub outcome: String,
    pub incident: Option<u64>,
    pub detail: String,
    #[serde(flatten)]
    pub job: Option<Box<JobEvidence>>,
}

/// So many are kept at hand for `/api/v1/incidents`.
pub const RECENT_INCIDENTS: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AuditRecord {
    /// It has opened, gained a cause or closed.
    Incident(Incident),
    Action(ActionRecord),
}

/// Gives the incidents that opened before the stored ones were known their place after those.
#[derive(Debug, Default)]
pub struct Renumbering {
    pub offset: u64,
    /// A node has one open incident, so ours becomes part of the stored one. These are their ids.
    pub joined: Option<(u64, u64)>,
}

impl Renumbering {
    pub fn of(&self, id: u64) -> u64 {
        match self.joined {
            Some((ours, stored)) if id == ours => stored,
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
