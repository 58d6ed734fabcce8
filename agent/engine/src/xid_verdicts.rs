//! Takes Xids to anomalies. Most are judged at once, and some wait for what gives them their meaning.

use std::time::Duration;

use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::rule::AnomalyKind;
use gpuwarden_model::xid::{
    self, Class, NVLINK_ERROR, RECOVERY_ACTION_CHANGED, XidOrigin, XidReport,
};
use gpuwarden_sampler::Signal;

use super::health::{self, Anomaly, Component, Severity, Timer, Verdict};
use super::history::FaultRecord;
use super::presence::DISCOVERY_GRACE;
use super::{DriverState, Engine};

/// For the kernel's line about an Xid of which only the event has come.
const LINE_TIMEOUT: Duration = Duration::from_secs(2);

/// And for the recovery action, which is read again within 2 s of an Xid.
const RECOVERY_ACTION_TIMEOUT: Duration = Duration::from_secs(5);

const MAX_WAITING: usize = 1_024;

/// Of each severity, for the devices that only the kernel log tells of.
const MAX_UNCONFIRMED_ANOMALIES: usize = 16;

#[derive(Default)]
pub(super) struct WaitingXids {
    /// After a reboot the remembered addresses may be other GPUs', so the log's reports wait here
    /// until discovery is over. `None` at any other time.
    for_addresses: Option<(Timer, Vec<XidReport>)>,
    /// Events that do not say enough, each with the UUID of its GPU.
    for_details: Vec<(Timer, String, XidReport)>,
}

impl WaitingXids {
    pub(super) fn distrust_addresses(&mut self) {
        self.for_addresses = Some(Default::default());
    }
}

impl Engine {
    pub(super) fn xid(&mut self, at: Duration, report: XidReport) {
        if let XidOrigin::GpuLog(_) = report.origin
            && let Some((_, reports)) = &mut self.waiting_xids.for_addresses
            && reports.len() < MAX_WAITING
        {
            return reports.push(report);
        }
        let Some((part, is_new)) = self.gpus.count_xid(at, &report) else { return };
        // The work that a pause is for causes Xids of its own, but no fault of the memory.
        let is_paused = *self.sources.main() == DriverState::Paused
            && !matches!(report.code, 48 | 64 | 95 | 140);
        if !is_paused {
            self.judge_or_wait(at, &part, &report, is_new);
        }
        if xid::describe(report.code).class != Class::Application {
            self.last_kernel_fault_at = Some(at);
            if let Component::Gpu(uuid) = part {
                self.rechecks.push(uuid);
            }
        }
        self.now = self.now.max(at);
        self.fault_records.add(at, FaultRecord::Xid(report), self.config.sampling.history);
    }

    fn judge_or_wait(&mut self, at: Duration, part: &Component, report: &XidReport, is_new: bool) {
        let lacks_details = match report.code {
            NVLINK_ERROR => matches!(report.origin, XidOrigin::Event { .. }),
            RECOVERY_ACTION_CHANGED => report.recovery_action().is_none(),
            _ => false,
        };
        // The line that names the action is news even if its event came first.
        if (is_new || report.recovery_action().is_some())
            && !(lacks_details && report.code == NVLINK_ERROR)
            && let Some(anomaly) = health::judge_xid(report, &self.config.health)
        {
            self.raise_xid(at, part, anomaly);
        }

        let Component::Gpu(uuid) = part else { return };
        let waiting = &mut self.waiting_xids.for_details;
        let place =
            waiting.iter().position(|(_, gpu, event)| gpu == uuid && event.code == report.code);
        match place {
            None if lacks_details && is_new => {
                waiting.push((Timer::default(), uuid.clone(), report.clone()));
            }
            Some(place) if report.recovery_action().is_some() => drop(waiting.remove(place)),
            Some(_) | None => {}
        }
    }

    pub(super) fn raise_xid(&mut self, at: Duration, part: &Component, anomaly: Anomaly) {
        if !self.has_room_for(part, &anomaly) {
            return self.raise_overflow(at, part, &anomaly);
        }
        // An Xid is acknowledged once, but its GPU may still be missing afterwards.
        if let Component::Unlisted(address) = part
            && let Some(address) = PciAddress::parse(address)
            && anomaly.severity == Severity::Critical
        {
            self.presence.add_failed_start(address);
        }
        let lasts = self.config.health.xid_warning_for;
        let verdict = Verdict::Happened(anomaly.severity, anomaly.evidence, lasts);
        self.anomalies.record(at, part, anomaly.rule, verdict, &self.config.health);
    }

    /// Whether the part's address comes from the log alone, where it may be garbled.
    fn is_unconfirmed(&self, part: &Component) -> bool {
        match part {
            Component::Switch(_) => true,
            Component::Unlisted(address) => PciAddress::parse(address)
                .is_none_or(|address| !self.presence.pci_gpus.contains_key(&address)),
            Component::Gpu(_) | Component::Index(_) | Component::Node(_) => false,
        }
    }

    /// A real GPU needs no limit, since only the codes of our table and of the settings raise anything.
    fn has_room_for(&self, part: &Component, anomaly: &Anomaly) -> bool {
        if !self.is_unconfirmed(part) {
            return true;
        }
        let mut alike = 0;
        for raised in &self.anomalies.raised {
            let is_same = raised.part == *part && raised.anomaly.rule == anomaly.rule;
            if is_same && raised.anomaly.severity >= anomaly.severity {
                return true;
            }
            if raised.anomaly.severity == anomaly.severity && self.is_unconfirmed(&raised.part) {
                alike += 1;
            }
        }
        alike < MAX_UNCONFIRMED_ANOMALIES
    }

    /// One anomaly of the whole node stands for all those of a severity that have no room.
    fn raise_overflow(&mut self, at: Duration, part: &Component, anomaly: &Anomaly) {
        let (Component::Switch(address) | Component::Unlisted(address)) = part else { return };
        let evidence = format!(
            "the kernel log has more faults than can be listed, such as at {address}: {}",
            anomaly.evidence
        );
        let health = &self.config.health;
        let verdict = Verdict::Happened(anomaly.severity, evidence, health.xid_warning_for);
        self.anomalies.record(
            at,
            &Component::whole_node(),
            AnomalyKind::Xid.into(),
            verdict,
            health,
        );
    }

    pub(super) fn judge_waiting_xids(&mut self, now: Duration) {
        if let Some((timer, _)) = &mut self.waiting_xids.for_addresses {
            let is_discovering = match self.sources.main() {
                DriverState::Starting => true,
                DriverState::Up { .. } => !self.presence.is_discovered,
                DriverState::Paused | DriverState::Down { .. } => false,
            };
            let has_had_time = timer.advance(now) >= DISCOVERY_GRACE;
            if !is_discovering || has_had_time {
                let (_, reports) = self.waiting_xids.for_addresses.take().unwrap_or_default();
                for report in reports {
                    self.xid(now, report);
                }
            }
        }

        for (mut timer, uuid, report) in std::mem::take(&mut self.waiting_xids.for_details) {
            let is_nvlink = report.code == NVLINK_ERROR;
            let timeout = if is_nvlink { LINE_TIMEOUT } else { RECOVERY_ACTION_TIMEOUT };
            if timer.advance(now) < timeout {
                self.waiting_xids.for_details.push((timer, uuid, report));
            } else if is_nvlink {
                self.judge_nvlink_event(now, uuid, &report);
            } else {
                self.judge_unknown_recovery_action(now, uuid);
            }
        }
    }

    fn judge_nvlink_event(&mut self, now: Duration, uuid: String, report: &XidReport) {
        let Some(gpu) = self.gpus.all.get(&uuid) else { return };
        if !gpu.xids.were_all_harmless(report.code)
            && let Some(anomaly) = health::judge_xid(report, &self.config.health)
        {
            self.raise_xid(now, &Component::Gpu(uuid), anomaly);
        }
    }

    /// If the action can be read, that has been judged. Otherwise a reset is by far the likeliest.
    fn judge_unknown_recovery_action(&mut self, now: Duration, uuid: String) {
        let Some(gpu) = self.gpus.all.get(&uuid) else { return };
        let is_read = gpu.value(Signal::RecoveryAction, now, &self.config.sampling).is_some();
        if is_read || *self.sources.main() == DriverState::Paused {
            return;
        }
        let evidence = "Xid 154: the driver asks for a recovery action, and does not say which";
        let lasts = self.config.health.xid_warning_for;
        let verdict = Verdict::Happened(Severity::Critical, evidence.into(), lasts);
        self.judge(now, &Component::Gpu(uuid), AnomalyKind::RecoveryAction, verdict);
    }
}
