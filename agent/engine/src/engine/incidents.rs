//! Takes the critical anomalies to the cordon, and its acknowledgements back to the anomalies.

use std::time::Duration;

use gpuwarden_model::cordon::{CordonOutcome, DesiredState};
use gpuwarden_model::incident::{AuditRecord, Cause, Incident, RECENT_INCIDENTS};
use gpuwarden_sampler::Signal;

use super::state::Engine;
use crate::cordon::{Acknowledgement, NodeHealth};
use crate::health::{AnomalyKind, BoardEvent, Component, RaisedAnomaly};
use crate::snapshot::{CordonSnapshot, GpuSnapshot};
use crate::sources::DriverState;

/// While any of these is above zero, the GPU waits for a repair.
const REPAIR_SIGNALS: [Signal; 3] =
    [Signal::RemapPending, Signal::RetirementPending, Signal::RecoveryAction];

impl Engine {
    pub(super) fn judge_cordon(&mut self, now: Duration, boards: &[GpuSnapshot]) -> CordonSnapshot {
        if self.is_out_only_for_a_driver_that_is_back() {
            self.cordon.acknowledge(Acknowledgement::DriverBack, self.config.cordon.mode);
        }
        // A fault that is still there after a recovery opens a new incident in the same step.
        loop {
            let has_recovered = self.step_cordon(now, boards);
            if !has_recovered {
                break;
            }
            self.acknowledge(now, Acknowledgement::Recovery);
        }
        self.cordon.reread_after_fault(self.anomalies.happened_at, now);

        for record in std::mem::take(&mut self.cordon.records) {
            if let AuditRecord::Incident(incident) = &record {
                self.update_recent_incidents(incident);
            }
            self.records.push(record);
        }

        CordonSnapshot {
            mode: self.config.cordon.mode,
            desired: self.cordon.state.desired.clone(),
            outcome: self.cordon.outcome.clone(),
            reread_asked_at: self.cordon.reread_asked_at,
            incidents: self.incidents.clone(),
            actions: self.cordon.action_counts.clone(),
        }
    }

    /// Returns whether the node has recovered.
    fn step_cordon(&mut self, now: Duration, boards: &[GpuSnapshot]) -> bool {
        let facts = NodeHealth {
            now,
            causes: self.anomalies.causes().map(|raised| self.cause(raised)).collect(),
            has_failed: self.anomalies.failed_at.is_some(),
            gpus: boards.len(),
            healthy_gpus: boards.iter().filter(|board| is_sound(board)).count(),
            boot_id: &self.boot_id,
        };
        self.anomalies.failed_at = None;
        self.cordon.step(facts, &self.config.cordon)
    }

    fn update_recent_incidents(&mut self, incident: &Incident) {
        let mut incidents = self.incidents.to_vec();
        incidents.retain(|known| known.id != incident.id);
        incidents.push(incident.clone());
        self.keep_recent_incidents(&incidents);
    }

    /// Keeps the last of `incidents`, which has the oldest first.
    pub(super) fn keep_recent_incidents(&mut self, incidents: &[Incident]) {
        let first_kept = incidents.len().saturating_sub(RECENT_INCIDENTS);
        self.incidents = incidents[first_kept..].into();
    }

    fn is_out_only_for_a_driver_that_is_back(&self) -> bool {
        let Some(open) = &self.cordon.state.open else { return false };
        let causes = &open.incident.causes;
        !causes.is_empty()
            && causes.iter().all(|cause| cause.kind == AnomalyKind::DriverDown.as_str())
            && self.sources.drivers.iter().any(DriverState::is_up)
            && self.anomalies.causes().next().is_none()
    }

    pub(super) fn acknowledge(&mut self, now: Duration, how: Acknowledgement) {
        if how == (Acknowledgement::Command { accept: true }) {
            self.accept_missing_gpus();
            self.anomalies.accept_causes();
        }
        // A person may have lifted the cordon at any time since we last saw it.
        let up_to = if how == Acknowledgement::Lifted { self.cordon.seen_at } else { now };
        self.anomalies.acknowledge(now, up_to);

        for gpu in self.gpus.all.values_mut() {
            gpu.rules.notify(BoardEvent::Acknowledged);
        }
        self.cordon.acknowledge(how, self.config.cordon.mode);
    }

    pub(super) fn add_cordon_outcome(&mut self, desired: &DesiredState, outcome: CordonOutcome) {
        if outcome == CordonOutcome::CordonedByUs {
            self.cordon.seen_at = self.now;
        }
        let mode = self.config.cordon.mode;
        let boards = self.gpus.boards().count();
        let was_lifted = self.cordon.handle_outcome(desired, outcome, mode, &self.boot_id, boards);
        if was_lifted {
            self.acknowledge(self.now, Acknowledgement::Lifted);
        }
    }

    fn cause(&self, raised: &RaisedAnomaly) -> Cause {
        let RaisedAnomaly { component, anomaly, .. } = raised;
        let address = match component {
            Component::Unlisted(address)
            | Component::Switch(address)
            | Component::Node(address) => {
                Some(address.clone()).filter(|address| !address.is_empty())
            }
            Component::Gpu(_) | Component::Index(_) => None,
        };
        let info = self.gpu_info(component);
        let info = info.as_deref();
        Cause {
            at: self.cordon.unix_time,
            device: self.device_name(component),
            gpu: info.map(|info| info.index),
            uuid: info.map(|info| info.uuid.clone()).filter(|uuid| !uuid.is_empty()),
            serial: info.and_then(|info| info.serial.clone()),
            pci_bus_id: info.and_then(|info| info.pci_bus_id.clone()).or(address),
            rule: anomaly.rule.to_string(),
            kind: anomaly.rule.kind().as_str().into(),
            xid: anomaly.rule.xid(),
            evidence: anomaly.evidence.clone(),
            advice: anomaly.advice().into(),
        }
    }
}

fn is_sound(board: &GpuSnapshot) -> bool {
    let is_set = |signal| board.readings.value(signal).is_some_and(|value| value > 0.0);
    board.up && !REPAIR_SIGNALS.into_iter().any(is_set)
}
