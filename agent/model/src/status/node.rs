//! The status of the node as a whole.

use serde::{Deserialize, Serialize};

use super::gpu::{DeviceStatus, GpuStatus, NodeAnomaly};
use super::job::JobStatus;
use crate::incident::Incident;

/// The JSON of `/api/v1/status`.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub version: String,
    pub source: String,
    pub uptime_seconds: f64,
    pub paused: bool,
    pub cordon: CordonStatus,
    pub driver: DriverStatus,
    /// The other library, the kernel log, the scheduler and the store, where they are in use.
    pub other_sources: Vec<SourceStatus>,
    pub stuck_calls: Vec<StuckCallStatus>,
    pub gpus: Vec<GpuStatus>,
    pub unlisted_gpus: Vec<DeviceStatus>,
    pub nvswitches: Vec<DeviceStatus>,
    /// The recordings of earlier releases have none.
    #[serde(default)]
    pub node_anomalies: Vec<NodeAnomaly>,
    pub jobs: Vec<JobStatus>,
    /// `null` if the caller is shown everything.
    #[serde(default)]
    pub withheld: Option<Withheld>,
}

/// The fields of jobs and processes that are `null` because the caller has shown no credentials.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Withheld {
    pub fields: Vec<String>,
    /// Why, and how to get them.
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct CordonStatus {
    pub mode: String,
    pub cordoned: bool,
    pub blocked: bool,
    /// Why the node could not be cordoned or uncordoned.
    pub obstacle: Option<String>,
    pub incident: Option<Incident>,
}

#[derive(Serialize, Deserialize)]
pub struct DriverStatus {
    pub up: bool,
    pub version: Option<String>,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SourceStatus {
    pub source: String,
    pub up: bool,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct StuckCallStatus {
    pub call: String,
    pub gpu: Option<u32>,
    pub seconds: f64,
}

impl Status {
    /// The first line of `gpuwarden status` and `gpuwarden top`.
    pub fn headline(&self) -> String {
        let driver = if self.paused {
            "paused".into()
        } else if let Some(error) = &self.driver.error {
            format!("no driver: {error}")
        } else {
            format!("driver {}", self.driver.version.as_deref().unwrap_or("up"))
        };
        format!("{}: gpuwarden {}, source {}, {driver}", self.node, self.version, self.source)
    }

    /// Why the table of jobs lacks users and names, if it does.
    pub fn withheld_line(&self) -> Option<&str> {
        let withheld = self.withheld.as_ref()?;
        let lacks_users = withheld.fields.iter().any(|field| field == "user");
        (lacks_users && !self.jobs.is_empty()).then_some(&withheld.reason)
    }

    /// Describes the open incident, if there is one, and what has been done about it.
    pub fn incident_line(&self) -> Option<String> {
        let cordon = &self.cordon;
        let incident = cordon.incident.as_ref()?;
        let outcome = if cordon.cordoned {
            "The node is cordoned".into()
        } else if let Some(obstacle) = &cordon.obstacle {
            format!("The node is not cordoned by gpuwarden: {obstacle}")
        } else {
            format!("The node is not cordoned by gpuwarden (cordon.mode is {})", cordon.mode)
        };
        Some(format!("Incident {} is open: {}. {outcome}.", incident.id, incident.summary))
    }
}
