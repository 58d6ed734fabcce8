//! The JSON of `/api/v1/status`. Its fields are a promise, so they are kept apart from the
//! engine's own types. What is unknown is `null`.

mod gpu;
mod job;

use gpuwarden_engine::{DriverState, Idleness};
use gpuwarden_model::format::span;
use gpuwarden_model::incident::Incident;
use serde::{Deserialize, Serialize};

pub(crate) use self::gpu::{
    AnomalyStatus, DeviceStatus, GpuStatus, MigStatus, NodeAnomaly, XidStatus,
};
pub(crate) use self::job::{JobStatus, ProcessStatus};
use super::PublishedSnapshot;

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) node: String,
    pub(crate) version: String,
    pub(crate) source: String,
    pub(crate) uptime_seconds: f64,
    pub(crate) paused: bool,
    pub(crate) cordon: CordonStatus,
    pub(crate) driver: DriverStatus,
    /// The other library, the kernel log, the scheduler and the store, where they are in use.
    pub(crate) other_sources: Vec<SourceStatus>,
    pub(crate) stuck_calls: Vec<StuckCallStatus>,
    pub(crate) gpus: Vec<GpuStatus>,
    pub(crate) unlisted_gpus: Vec<DeviceStatus>,
    pub(crate) nvswitches: Vec<DeviceStatus>,
    /// The recordings of earlier releases have none.
    #[serde(default)]
    pub(crate) node_anomalies: Vec<NodeAnomaly>,
    pub(crate) jobs: Vec<JobStatus>,
    /// `null` if the caller is shown everything.
    #[serde(default)]
    pub(crate) withheld: Option<Withheld>,
}

/// The fields of jobs and processes that are `null` because the caller has shown no credentials.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Withheld {
    pub(crate) fields: Vec<String>,
    /// Why, and how to get them.
    pub(crate) reason: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CordonStatus {
    pub(crate) mode: String,
    pub(crate) cordoned: bool,
    pub(crate) blocked: bool,
    /// Why the node is not as we want it.
    pub(crate) obstacle: Option<String>,
    pub(crate) incident: Option<Incident>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DriverStatus {
    pub(crate) up: bool,
    pub(crate) version: Option<String>,
    pub(crate) error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SourceStatus {
    pub(crate) source: String,
    pub(crate) up: bool,
    pub(crate) error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StuckCallStatus {
    pub(crate) call: String,
    pub(crate) gpu: Option<u32>,
    pub(crate) seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct IdleStatus {
    pub(crate) idle: Option<bool>,
    pub(crate) inactive_seconds: Option<f64>,
}

impl Status {
    pub(crate) fn of(page: &PublishedSnapshot) -> Self {
        let (snapshot, sources) = (&page.snapshot, &page.snapshot.sources);
        let [driver, other] = sources.drivers.each_ref().map(DriverStatus::of);
        let supplement = page.about.supplement.map(|name| (name.as_str(), other.error));
        let kernel_log = sources.kernel_log.clone().map(|state| ("kernel_log", state.err()));
        let scheduler = sources
            .scheduler
            .as_ref()
            .map(|(source, problem)| (source.as_str(), problem.as_ref().map(ToString::to_string)));
        let other_sources = (supplement.into_iter().chain(kernel_log).chain(scheduler).chain(
            sources.workers.states.iter().map(|(&name, state)| (name, state.clone().err())),
        ))
        .map(|(name, error)| SourceStatus {
            source: name.into(),
            up: error.is_none(),
            error,
        });
        let stuck_calls = sources.stuck_calls.iter().map(|own| StuckCallStatus {
            call: own.call.into(),
            gpu: own.gpu,
            seconds: own.duration.as_secs_f64(),
        });
        Self {
            node: page.about.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            source: page.about.source.as_str().into(),
            uptime_seconds: snapshot.at.as_secs_f64(),
            paused: *sources.main() == DriverState::Paused,
            cordon: CordonStatus {
                mode: snapshot.cordon.mode.as_str().into(),
                cordoned: snapshot.cordon.is_cordoned(),
                blocked: snapshot.cordon.is_blocked(),
                obstacle: snapshot.cordon.obstacle().map(Into::into),
                incident: snapshot.cordon.open_incident().cloned(),
            },
            driver,
            other_sources: other_sources.collect(),
            stuck_calls: stuck_calls.collect(),
            gpus: snapshot.gpus.iter().map(GpuStatus::of).collect(),
            unlisted_gpus: snapshot
                .unlisted_gpus
                .iter()
                .map(|own| DeviceStatus::of(own, true))
                .collect(),
            nvswitches: snapshot.switches.iter().map(|own| DeviceStatus::of(own, false)).collect(),
            node_anomalies: snapshot.node_anomalies.iter().flat_map(NodeAnomaly::all_of).collect(),
            jobs: snapshot.jobs.iter().map(JobStatus::of).collect(),
            withheld: page.withheld.clone(),
        }
    }
}

impl DriverStatus {
    fn of(driver: &DriverState) -> Self {
        let error = match driver {
            DriverState::Up { version, .. } => {
                return Self { up: true, version: version.clone(), error: None };
            }
            DriverState::Starting => "the driver has not answered yet",
            DriverState::Paused => "paused",
            DriverState::Down { reason } => reason,
        };
        Self { up: false, version: None, error: Some(error.into()) }
    }
}

impl IdleStatus {
    pub(crate) fn words(&self) -> String {
        match self.idle.zip(self.inactive_seconds) {
            None => "unknown".into(),
            Some((true, seconds)) => format!("idle {}", span(seconds)),
            Some((false, seconds)) if seconds > 0.0 => format!("inactive {}", span(seconds)),
            Some((false, _)) => "active".into(),
        }
    }

    fn of(idleness: Option<Idleness>) -> Self {
        Self {
            idle: idleness.map(|idleness| idleness.idle),
            inactive_seconds: idleness.map(|idleness| idleness.inactive_for.as_secs_f64()),
        }
    }
}

/// For `status` and `top`.
impl Status {
    pub(crate) fn headline(&self) -> String {
        let driver = match (&self.driver.error, &self.driver.version) {
            _ if self.paused => "paused".into(),
            (Some(error), _) => format!("no driver: {error}"),
            (None, version) => format!("driver {}", version.as_deref().unwrap_or("up")),
        };
        format!("{}: gpuwarden {}, source {}, {driver}", self.node, self.version, self.source)
    }

    /// Why the table of jobs lacks users and names, if it does.
    pub(crate) fn withheld_line(&self) -> Option<&str> {
        let withheld = self.withheld.as_ref()?;
        let lacks_users = withheld.fields.iter().any(|field| field == "user");
        (lacks_users && !self.jobs.is_empty()).then_some(&withheld.reason)
    }

    pub(crate) fn incident_line(&self) -> Option<String> {
        let CordonStatus { incident, obstacle, cordoned, mode, .. } = &self.cordon;
        let done = match (obstacle, cordoned) {
            (_, true) => "The node is cordoned".into(),
            (Some(why), _) => format!("We have not cordoned the node: {why}"),
            (None, _) => format!("We have not cordoned the node (cordon.mode is {mode})"),
        };
        incident
            .as_ref()
            .map(|own| format!("Incident {} is open: {}. {done}.", own.id, own.summary))
    }
}
