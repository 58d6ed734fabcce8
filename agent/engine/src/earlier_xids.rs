//! The critical Xids that this boot had logged before the agent's first start.
//!
//! Such an Xid is critical if its GPU is missing, cannot be read or asks for a reset. Otherwise it
//! is a warning, since the GPU may have been reset since.

use std::time::Duration;

use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::rule::AnomalyKind;
use gpuwarden_model::xid::{XidOrigin, XidReport};

use super::health::{self, Anomaly, Component, Severity, Timer};
use super::history::FaultRecord;
use super::presence::DISCOVERY_GRACE;
use super::{DriverState, Engine};

/// By then even the slowest readings of a GPU that answers have been taken.
const WATCH_FOR: Duration = Duration::from_secs(30);

/// Each of these shows that the GPU has not recovered, at that severity or above.
const SIGNS: [(AnomalyKind, Severity); 5] = [
    (AnomalyKind::GpuLost, Severity::Warning),
    (AnomalyKind::GpuMissing, Severity::Warning),
    (AnomalyKind::GpuUnreadable, Severity::Warning),
    (AnomalyKind::DriverStalled, Severity::Warning),
    (AnomalyKind::RecoveryAction, Severity::Critical),
];

pub(super) struct EarlierXid {
    report: XidReport,
    anomaly: Anomaly,
    waited: Timer,
    has_warned: bool,
}

impl Engine {
    pub(super) fn add_earlier_xids(&mut self, reports: Vec<XidReport>) {
        for report in reports {
            let Some(mut anomaly) = health::judge_xid(&report, &self.config.health) else {
                continue;
            };
            if anomaly.severity == Severity::Critical {
                anomaly.evidence += ", logged in this boot before the agent's first start";
                let xid =
                    EarlierXid { report, anomaly, waited: Timer::default(), has_warned: false };
                self.earlier_xids.push(xid);
            }
        }
    }

    /// Call it after the rules that raise the `SIGNS`.
    pub(super) fn judge_earlier_xids(&mut self, now: Duration) {
        if *self.sources.main() == DriverState::Paused {
            return;
        }
        for mut xid in std::mem::take(&mut self.earlier_xids) {
            let waited = xid.waited.advance(now);
            if !self.presence.is_discovered && waited < DISCOVERY_GRACE {
                self.earlier_xids.push(xid);
                continue;
            }
            let (part, is_broken) = match xid.report.origin {
                XidOrigin::GpuLog(address) => self.state_of_gpu_at(address),
                XidOrigin::SwitchLog(address) => (Component::Switch(address.to_string()), false),
                XidOrigin::Event { .. } => continue,
            };
            if is_broken {
                self.last_kernel_fault_at = Some(now);
                self.fault_records.add(
                    now,
                    FaultRecord::Xid(xid.report),
                    self.config.sampling.history,
                );
                self.raise_xid(now, &part, xid.anomaly);
                continue;
            }
            if !xid.has_warned {
                xid.has_warned = true;
                let evidence = format!("{}. It may have been reset since", xid.anomaly.evidence);
                let warning =
                    Anomaly { rule: xid.anomaly.rule, severity: Severity::Warning, evidence };
                self.raise_xid(now, &part, warning);
            }
            if waited < WATCH_FOR {
                self.earlier_xids.push(xid);
            }
        }
    }

    /// With whether it shows a fault now.
    fn state_of_gpu_at(&self, address: PciAddress) -> (Component, bool) {
        let Some(gpu) = self.gpus.listed_at(address) else {
            let is_missing = !self.presence.is_passed_through(Some(address));
            return (Component::Unlisted(address.to_string()), is_missing);
        };
        let part = Component::Gpu(gpu.info.uuid.clone());
        let is_sign = |anomaly: &Anomaly| {
            SIGNS
                .iter()
                .any(|&(kind, least)| anomaly.rule.kind() == kind && anomaly.severity >= least)
        };
        let is_broken = self.anomalies.of(&part).iter().any(is_sign);
        (part, is_broken)
    }
}
