//! What the engine must not forget at a restart. It is stored as it is here, so a new field needs a
//! default, and any other change a migration. A value that is missing or cannot be read gets its default.
//!
//! Times are in Unix seconds, since the monotonic clock starts anew.

mod restore;

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::ledger::LedgerRow;
use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::rule::{AnomalyKind, Rule};
use serde::{Deserialize, Serialize};

use super::Engine;
use super::cordon::State;
use super::energy::EnergyCorrection;
use super::gpu::Gpu;
use super::health::{Anomaly, Component, Severity};
use super::jobs::{Carried, Handover};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineCheckpoint {
    /// Saved whenever they change.
    pub facts: SavedFacts,
    /// Saved now and then.
    pub clocks: SavedClocks,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedFacts {
    pub boot_id: String,
    gpus: Vec<SeenGpu>,
    /// The critical ones.
    anomalies: Vec<(Component, Anomaly)>,
    accepted: Vec<(Component, Rule)>,
    pub cordon: State,
    /// The addresses of the GPUs that the kernel could not start.
    failed_starts: Vec<String>,
}

impl SavedFacts {
    /// The UUID and the PCI address of each GPU that the node is known to have.
    pub fn known_gpus(&self) -> impl Iterator<Item = (&str, Option<PciAddress>)> {
        self.gpus
            .iter()
            .map(|gpu| (&*gpu.uuid, gpu.pci_bus_id.as_deref().and_then(PciAddress::parse)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SeenGpu {
    uuid: String,
    index: u32,
    model: Option<String>,
    pci_bus_id: Option<String>,
    serial: Option<String>,
    uncorrected_errors: Option<f64>,
    on_notice_until: Option<i64>,
    most_links_up: f64,
    counters_in_doubt: bool,
    #[serde(default)]
    widest_pcie_link: f64,
    #[serde(default)]
    accepted_retired_pages: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedClocks {
    at: f64,
    /// Stretches of inactivity, by a GPU's or an instance's UUID, by job, and by a job's hold.
    inactive_seconds: BTreeMap<String, f64>,
    /// By UUID.
    corrected_errors: BTreeMap<String, f64>,
    /// Those that nothing would raise again, each with its end.
    warnings: Vec<(Component, Anomaly, f64)>,
    /// By UUID.
    energy_corrections: BTreeMap<String, EnergyCorrection>,
}

impl SavedClocks {
    /// Whether these would credit a GPU or a job with inactivity that has been broken since.
    pub fn overstate(&self, newer: &Self) -> bool {
        self.inactive_seconds
            .iter()
            .any(|(name, saved)| newer.inactive_seconds.get(name).is_none_or(|now| now < saved))
    }

    pub fn age(&self, newer: &Self) -> f64 {
        (newer.at - self.at).abs()
    }

    pub fn warnings(&self) -> usize {
        self.warnings.len()
    }
}

/// What the findings, the ledger and the reaper go on from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Carryover {
    jobs: Carried,
    ended_at: Vec<f64>,
    handover: Handover,
}

/// It is stored in one transaction with the clocks, so that no second is lost or counted twice.
#[derive(Default)]
pub struct LedgerUpdate {
    pub closed: Vec<LedgerRow>,
    pub open: Vec<LedgerRow>,
    pub carryover: Carryover,
}

/// One run of the agent.
pub struct AgentRun {
    /// No other run of any agent has it.
    pub id: String,
    pub node: String,
    pub boot_id: String,
    /// The machine's, in seconds, when the engine's clock was at zero.
    pub uptime_at_start: f64,
}

/// The stretches from before a restart, until their GPUs and jobs are seen again.
#[derive(Default)]
pub(super) struct Stretches {
    by_name: BTreeMap<String, Duration>,
    /// The restart is unknown time, so they hold only for what is left of `MAX_UNKNOWN`.
    until: Duration,
}

impl Stretches {
    pub(super) fn take(
        &mut self,
        name: impl FnOnce() -> String,
        now: Duration,
    ) -> Option<Duration> {
        if now > self.until {
            self.by_name.clear();
        }
        (!self.by_name.is_empty()).then(|| self.by_name.remove(&name()))?
    }
}

/// Stretches shorter than this are not worth a write to the disk each time that they end.
const SHORTEST_KEPT: Duration = Duration::from_secs(2);

impl Engine {
    pub fn checkpoint(&self, now: Duration) -> EngineCheckpoint {
        let unix = |at: Duration| self.epoch + at.as_secs_f64();
        let seen = |gpu: &Gpu| {
            let (info, uncorrected) = ((*gpu.info).clone(), &gpu.rules.uncorrected);
            SeenGpu {
                uuid: info.uuid,
                index: info.index,
                model: info.model,
                pci_bus_id: info.pci_bus_id,
                serial: info.serial,
                uncorrected_errors: uncorrected.judged_count(),
                on_notice_until: (uncorrected.on_notice_until > now)
                    .then(|| unix(uncorrected.on_notice_until) as i64),
                most_links_up: gpu.rules.nvlinks.most_up,
                counters_in_doubt: gpu.doubt.is_raised(),
                widest_pcie_link: gpu.rules.pcie.widest,
                accepted_retired_pages: gpu.rules.accepted_retired_pages,
            }
        };
        let raised = |severity| {
            self.anomalies.raised.iter().filter(move |own| own.anomaly.severity == severity)
        };
        let warnings = raised(Severity::Warning).filter(|own| {
            matches!(own.anomaly.rule.kind(), AnomalyKind::Xid | AnomalyKind::EccUncorrected)
        });
        let of_gpus = self.gpus.all.values().map(|gpu| (gpu.name(), gpu.idle_clock.stretch));
        let stretches = of_gpus.chain(self.jobs.stretches()).filter(|own| own.1 >= SHORTEST_KEPT);
        let corrected = |gpu: &Gpu| Some((gpu.info.uuid.clone(), gpu.rules.ecc_rate.baseline?.1));
        let correction = |gpu: &Gpu| Some((gpu.info.uuid.clone(), gpu.energy.correction()?));
        EngineCheckpoint {
            facts: SavedFacts {
                boot_id: self.boot_id.clone(),
                gpus: self.gpus.boards().map(seen).collect(),
                anomalies: raised(Severity::Critical)
                    .map(|own| (own.part.clone(), own.anomaly.clone()))
                    .collect(),
                accepted: self.anomalies.accepted.clone(),
                cordon: self.cordon.state.clone(),
                failed_starts: self
                    .presence
                    .failed_starts
                    .iter()
                    .map(PciAddress::to_string)
                    .collect(),
            },
            clocks: SavedClocks {
                at: unix(now),
                inactive_seconds: stretches
                    .map(|(name, stretch)| (name, stretch.as_secs_f64()))
                    .collect(),
                corrected_errors: self.gpus.boards().filter_map(corrected).collect(),
                energy_corrections: self.gpus.boards().filter_map(correction).collect(),
                warnings: warnings
                    .map(|own| (own.part.clone(), own.anomaly.clone(), unix(own.until)))
                    .collect(),
            },
        }
    }

    /// Whether a row of the ledger has opened or closed since `take_accounts`.
    pub fn has_new_rows(&self) -> bool {
        self.jobs.ledger.has_news
    }

    pub fn take_ledger_update(&mut self) -> LedgerUpdate {
        self.jobs.ledger.has_news = false;
        LedgerUpdate {
            closed: std::mem::take(&mut self.jobs.ledger.closed),
            open: self.jobs.open_entries(),
            carryover: Carryover {
                jobs: self.jobs.carried(),
                ended_at: self.reaper.desk.ended_at.clone(),
                handover: self.jobs.handover(),
            },
        }
    }
}
