//! Takes the rules' verdicts to the node's anomalies, and those to its incident.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_model::cordon::{Goal, Standing};
use gpuwarden_model::incident::{Cause, RECENT_INCIDENTS, Record};
use gpuwarden_model::rule::Kind;
use gpuwarden_sampler::{GpuInfo, Signal};

use super::cordon::{Acknowledgement, Facts};
use super::health::{self, Anomaly, Part, Severity, Surroundings, Verdict};
use super::{CordonSnapshot, Driver, Engine, Event, GpuSnapshot, NodeAnomalies, Subject};

impl Engine {
    pub(super) fn judge(&mut self, now: Duration, part: &Part, kind: Kind, verdict: Verdict) {
        self.anomalies.judge(now, part, kind.into(), verdict, &self.config.health);
    }

    /// The rules that need the whole node, and then each board's own.
    pub(super) fn judge_health(&mut self, now: Duration, boards: &[GpuSnapshot]) {
        self.judge_presence(now);
        self.judge_driver(now, boards);
        for board in boards {
            for kind in [Kind::LeakedProcess, Kind::UnallocatedUse, Kind::CrossTeamSharing] {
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
        let retired_pages = Kind::RetiredPages.into();
        let is_accepted = self.anomalies.is_accepted(&part, retired_pages);
        let has_grown = gpu.rules.outgrows_accepted_pages(&board.readings, is_accepted);
        if has_grown {
            self.anomalies.revoke(&part, retired_pages);
        }

        let surroundings = Surroundings {
            slot_width: self.presence.slot_width(gpu.address()),
            usual_links_up: health::usual_links_up(board, boards),
        };
        let mut say = |kind: Kind, verdict: Option<Verdict>| {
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
                Part::Node(device) => device.clone(),
                Part::Index(_) if boards.iter().all(|board| board.part() != raised.part) => {
                    String::new()
                }
                Part::Index(_) | Part::Gpu(_) | Part::Unlisted(_) | Part::Switch(_) => continue,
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
            if let Record::Incident(incident) = &record {
                let others = self.incidents.iter().filter(|own| own.id != incident.id).cloned();
                let all: Vec<_> = others.chain([incident.clone()]).collect();
                self.incidents = all[all.len().saturating_sub(RECENT_INCIDENTS)..].into();
            }
            self.records.push(record);
        }
        CordonSnapshot {
            mode: self.config.cordon.mode,
            goal: self.cordon.state.goal.clone(),
            standing: self.cordon.standing.clone(),
            look_asked_at: self.cordon.look_asked_at,
            incidents: self.incidents.clone(),
            actions: self.cordon.counts.clone(),
        }
    }

    fn is_out_only_for_a_driver_that_is_back(&self) -> bool {
        let Some(open) = &self.cordon.state.open else { return false };
        let causes = &open.incident.causes;
        !causes.is_empty()
            && causes.iter().all(|cause| cause.kind == Kind::DriverDown.as_str())
            && self.sources.drivers.iter().any(|driver| matches!(driver, Driver::Up { .. }))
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

    pub(super) fn acted(&mut self, now: Duration, goal: &Goal, standing: Standing) {
        if standing == Standing::Ours {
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
    pub(super) fn forget(&mut self, part: &Part, why: &str) {
        self.anomalies.clear(why, |own| own.part == *part);
        self.anomalies.accepted.retain(|own| own.0 != *part);
        self.tell_changes();
        self.timers.forget(part);
        if let Part::Gpu(uuid) = part {
            self.failures.forget(uuid);
            for (key, _) in self.gpus.all.extract_if(.., |_, gpu| gpu.info.uuid == *uuid) {
                self.jobs.forget(&key);
            }
        }
    }

    fn identify(&self, part: &Part) -> (String, Option<Arc<GpuInfo>>) {
        let info = match part {
            Part::Gpu(uuid) => self.gpus.all.get(uuid).map(|gpu| gpu.info.clone()),
            Part::Index(index) => Some(super::gpus::nameless(*index)),
            Part::Unlisted(_) | Part::Switch(_) | Part::Node(_) => None,
        };
        let name = match (&info, part) {
            (Some(info), _) => format!("GPU {}", info.index),
            (None, Part::Switch(address)) => format!("the NVSwitch at {address}"),
            (None, Part::Node(address)) if address.is_empty() => "the node".into(),
            (None, Part::Unlisted(address) | Part::Gpu(address) | Part::Node(address)) => {
                format!("the GPU at {address}")
            }
            (None, Part::Index(index)) => format!("GPU {index}"),
        };
        (name, info)
    }

    fn cause(&self, part: &Part, &Anomaly { rule, ref evidence, .. }: &Anomaly) -> Cause {
        let (device, info) = self.identify(part);
        let address = match part {
            Part::Unlisted(address) | Part::Switch(address) | Part::Node(address) => {
                Some(address.clone()).filter(|address| !address.is_empty())
            }
            Part::Gpu(_) | Part::Index(_) => None,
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
            let subject = info.map_or(Subject::Device(name), |info| Subject::Gpu(info, None));
            self.events.push(Event {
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
