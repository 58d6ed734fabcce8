//! Takes the rules' verdicts to the node's anomalies, and those to its incident.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_model::cordon::{CordonOutcome, DesiredState};
use gpuwarden_model::incident::{AuditRecord, Cause, RECENT_INCIDENTS};
use gpuwarden_model::rule::AnomalyKind;
use gpuwarden_sampler::{GpuInfo, Signal};

use super::cordon::{Acknowledgement, Facts};
use super::health::{self, Anomaly, Component, Severity, Surroundings, Verdict};
use super::{
    CordonSnapshot, DriverState, Engine, FlagChange, FlagSubject, GpuSnapshot, NodeAnomalies,
};

impl Engine {
    pub(super) fn judge(
        &mut self,
        now: Duration,
        part: &Component,
        kind: AnomalyKind,
        verdict: Verdict,
    ) {
        self.anomalies.judge(now, part, kind.into(), verdict, &self.config.health);
    }

    /// The rules that need the whole node, and then each board's own.
    pub(super) fn judge_health(&mut self, now: Duration, boards: &[GpuSnapshot]) {
        self.judge_presence(now);
        self.judge_driver(now, boards);
        for board in boards {
            for kind in [
                AnomalyKind::LeakedProcess,
                AnomalyKind::UnallocatedUse,
                AnomalyKind::CrossTeamSharing,
            ] {
                let verdict = match board.misuse.get(&kind) {
                    Some(evidence) => Verdict::Holds(Severity::Warning, evidence.clone()),
                    None => Verdict::Absent,
                };
                self.judge(now, &board.part(), kind, verdict);
            }
            self.judge_readings(now, board, boards);
        }
        self.judge_earlier_xids(now);
        self.anomalies.expire(now, &self.config.health);
    }

    fn judge_readings(&mut self, now: Duration, board: &GpuSnapshot, boards: &[GpuSnapshot]) {
        let Some(gpu) = self.gpus.all.get_mut(&board.key) else { return };
        let part = board.part();
        let retired_pages = AnomalyKind::RetiredPages.into();
        let is_accepted = self.anomalies.is_accepted(&part, retired_pages);
        let has_grown = gpu.rules.outgrows_accepted_pages(&board.readings, is_accepted);
        if has_grown {
            self.anomalies.revoke(&part, retired_pages);
        }

        let surroundings = Surroundings {
            slot_width: self.presence.slot_width(gpu.address()),
            usual_links_up: health::usual_links_up(board, boards),
        };
        let mut say = |kind: AnomalyKind, verdict: Option<Verdict>| {
            if let Some(verdict) = verdict {
                self.anomalies.judge(now, &part, kind.into(), verdict, &self.config.health);
            }
        };
        gpu.rules.judge(now, board, &surroundings, &mut self.timers, &self.config, &mut say);
    }

    /// The node's own, and those of a GPU that was known only by an index that has gone.
    pub(super) fn node_anomalies(&self, boards: &[GpuSnapshot]) -> Vec<NodeAnomalies> {
        let mut parts: Vec<NodeAnomalies> = Vec::new();
        for raised in &self.anomalies.raised {
            let device = match &raised.part {
                Component::Node(device) => device.clone(),
                Component::Index(_) if boards.iter().all(|board| board.part() != raised.part) => {
                    String::new()
                }
                Component::Index(_)
                | Component::Gpu(_)
                | Component::Unlisted(_)
                | Component::Switch(_) => continue,
            };
            match parts.iter_mut().find(|part| part.device == device) {
                Some(part) => part.anomalies.push(raised.anomaly.clone()),
                None => {
                    parts.push(NodeAnomalies { device, anomalies: vec![raised.anomaly.clone()] })
                }
            }
        }
        parts
    }

    pub(super) fn judge_cordon(&mut self, now: Duration, boards: &[GpuSnapshot]) -> CordonSnapshot {
        let is_sound = |board: &&GpuSnapshot| {
            let is_set = |signal| board.readings.value(signal) > Some(0.0);
            board.up
                && ![Signal::RemapPending, Signal::RetirementPending, Signal::RecoveryAction]
                    .into_iter()
                    .any(is_set)
        };
        if self.anomalies.causes().next().is_none() && self.is_out_only_for_a_driver_that_is_back()
        {
            self.cordon.acknowledge(Acknowledgement::DriverBack, self.config.cordon.mode);
        }
        loop {
            let facts = Facts {
                now,
                causes: self
                    .anomalies
                    .causes()
                    .map(|own| self.cause(&own.part, &own.anomaly))
                    .collect(),
                has_failed: self.anomalies.failed_at.take().is_some(),
                gpus: boards.len(),
                sound_gpus: boards.iter().filter(is_sound).count(),
                boot_id: &self.boot_id,
            };
            if !self.cordon.step(facts, &self.config.cordon) {
                break;
            }
            self.acknowledge(now, Acknowledgement::Recovery);
        }
        self.cordon.look_after(self.anomalies.happened_at, now);
        for record in std::mem::take(&mut self.cordon.records) {
            if let AuditRecord::Incident(incident) = &record {
                let others = self.incidents.iter().filter(|own| own.id != incident.id).cloned();
                let all: Vec<_> = others.chain([incident.clone()]).collect();
                self.incidents = all[all.len().saturating_sub(RECENT_INCIDENTS)..].into();
            }
            self.records.push(record);
        }
        CordonSnapshot {
            mode: self.config.cordon.mode,
            desired: self.cordon.state.goal.clone(),
            outcome: self.cordon.standing.clone(),
            reread_asked_at: self.cordon.look_asked_at,
            incidents: self.incidents.clone(),
            actions: self.cordon.counts.clone(),
        }
    }

    fn is_out_only_for_a_driver_that_is_back(&self) -> bool {
        let Some(open) = &self.cordon.state.open else { return false };
        let causes = &open.incident.causes;
        !causes.is_empty()
            && causes.iter().all(|cause| cause.kind == AnomalyKind::DriverDown.as_str())
            && self.sources.drivers.iter().any(|driver| matches!(driver, DriverState::Up { .. }))
    }

    pub(super) fn acknowledge(&mut self, now: Duration, how: Acknowledgement) {
        let accept = how == Acknowledgement::Command { accept: true };
        if accept {
            self.accept_missing_gpus();
        }
        // A person may have lifted the cordon at any time since we last saw it.
        let then = if how == Acknowledgement::Lifted { self.cordon.seen_at } else { now };
        self.anomalies.acknowledge(now, then, accept);
        self.gpus.all.values_mut().for_each(|gpu| gpu.rules.acknowledge());
        self.cordon.acknowledge(how, self.config.cordon.mode);
    }

    pub(super) fn acted(&mut self, now: Duration, goal: &DesiredState, standing: CordonOutcome) {
        if standing == CordonOutcome::CordonedByUs {
            self.cordon.seen_at = now;
        }
        if self.cordon.acted(
            goal,
            standing,
            self.config.cordon.mode,
            &self.boot_id,
            self.gpus.boards().count(),
        ) {
            self.acknowledge(now, Acknowledgement::Lifted);
        }
    }

    /// A board has been taken out or replaced. Its incident stays open.
    pub(super) fn forget(&mut self, part: &Component, why: &str) {
        self.anomalies.clear(why, |own| own.part == *part);
        self.anomalies.accepted.retain(|own| own.0 != *part);
        self.tell_changes();
        self.timers.forget(part);
        if let Component::Gpu(uuid) = part {
            self.failures.forget(uuid);
            for (key, _) in self.gpus.all.extract_if(.., |_, gpu| gpu.info.uuid == *uuid) {
                self.jobs.forget(&key);
            }
        }
    }

    fn identify(&self, part: &Component) -> (String, Option<Arc<GpuInfo>>) {
        let info = match part {
            Component::Gpu(uuid) => self.gpus.all.get(uuid).map(|gpu| gpu.info.clone()),
            Component::Index(index) => Some(super::gpus::nameless(*index)),
            Component::Unlisted(_) | Component::Switch(_) | Component::Node(_) => None,
        };
        let name = match (&info, part) {
            (Some(info), _) => format!("GPU {}", info.index),
            (None, Component::Switch(address)) => format!("the NVSwitch at {address}"),
            (None, Component::Node(address)) if address.is_empty() => "the node".into(),
            (
                None,
                Component::Unlisted(address) | Component::Gpu(address) | Component::Node(address),
            ) => {
                format!("the GPU at {address}")
            }
            (None, Component::Index(index)) => format!("GPU {index}"),
        };
        (name, info)
    }

    fn cause(&self, part: &Component, &Anomaly { rule, ref evidence, .. }: &Anomaly) -> Cause {
        let (device, info) = self.identify(part);
        let address = match part {
            Component::Unlisted(address)
            | Component::Switch(address)
            | Component::Node(address) => {
                Some(address.clone()).filter(|address| !address.is_empty())
            }
            Component::Gpu(_) | Component::Index(_) => None,
        };
        let (gpu, info) =
            (info.as_ref().map(|own| own.index), Arc::unwrap_or_clone(info.unwrap_or_default()));
        Cause {
            at: self.cordon.time,
            device,
            gpu,
            uuid: Some(info.uuid).filter(|uuid| !uuid.is_empty()),
            serial: info.serial,
            pci_bus_id: info.pci_bus_id.or(address),
            rule: rule.to_string(),
            kind: rule.kind().as_str().into(),
            xid: rule.xid(),
            evidence: evidence.clone(),
            advice: rule.advice().into(),
        }
    }

    pub(super) fn tell_changes(&mut self) {
        for (part, Anomaly { rule, severity, evidence }, raised) in self.anomalies.take_changes() {
            let (name, info) = self.identify(&part);
            let subject =
                info.map_or(FlagSubject::Device(name), |info| FlagSubject::Gpu(info, None));
            self.events.push(FlagChange {
                at: self.now,
                subject,
                kind: rule.kind().as_str(),
                severity: Some(severity),
                raised,
                evidence,
            });
        }
    }
}
