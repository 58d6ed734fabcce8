//! The critical Xids that this boot had logged before the agent's first start.
//!
//! Such an Xid is critical if its GPU is missing, cannot be read or asks for a reset. Otherwise it
//! is a warning, since the GPU may have been reset since.

use std::time::Duration;

use gpuwarden_sampler::{ClassifiedXid, PciAddress, XidOrigin};

use super::state::Engine;
use crate::health::{Anomaly, Component, Severity, Timer, judge_xid};
use crate::history::FaultRecord;
use crate::presence::DISCOVERY_GRACE;
use crate::unjudged_xids::EarlierXid;

/// By then even the slowest readings of a GPU that answers have been taken.
const WATCH_FOR: Duration = Duration::from_secs(30);

impl Engine {
    pub(super) fn add_earlier_xids(&mut self, xids: Vec<ClassifiedXid>) {
        for xid in xids {
            let anomaly = judge_xid(&xid, &self.config.health);
            let Some(mut anomaly) = anomaly.filter(Anomaly::is_critical) else { continue };
            anomaly.evidence += ", logged in this boot before the agent's first start";
            let earlier = EarlierXid { xid, anomaly, waited: Timer::default(), has_warned: false };
            self.unjudged_xids.earlier.push(earlier);
        }
    }

    /// Call it after the other rules, whose anomalies may confirm an Xid.
    pub(super) fn judge_earlier_xids(&mut self, now: Duration) {
        if self.sources.is_paused() {
            return;
        }
        for mut earlier in std::mem::take(&mut self.unjudged_xids.earlier) {
            let waited = earlier.waited.advance(now);
            if !self.presence.is_discovered && waited < DISCOVERY_GRACE {
                self.unjudged_xids.earlier.push(earlier);
                continue;
            }

            let (component, shows_a_fault) = match earlier.xid.report.origin {
                XidOrigin::GpuLog(address) => self.examine_gpu_at(address),
                XidOrigin::SwitchLog(address) => (Component::Switch(address.to_string()), false),
                XidOrigin::Event { .. } => continue,
            };
            if shows_a_fault {
                self.last_kernel_fault_at = Some(now);
                self.record_fault(now, FaultRecord::Xid(earlier.xid));
                self.raise_xid(now, &component, earlier.anomaly);
                continue;
            }

            if !earlier.has_warned {
                earlier.has_warned = true;
                let mut warning = earlier.anomaly.clone();
                warning.severity = Severity::Warning;
                warning.evidence += ". It may have been reset since";
                self.raise_xid(now, &component, warning);
            }
            if waited < WATCH_FOR {
                self.unjudged_xids.earlier.push(earlier);
            }
        }
    }

    /// Returns the GPU at that address, and whether it shows a fault now.
    fn examine_gpu_at(&self, address: PciAddress) -> (Component, bool) {
        let Some(gpu) = self.gpus.listed_at(address) else {
            let is_missing = !self.presence.is_passed_through(Some(address));
            return (Component::Unlisted(address.to_string()), is_missing);
        };
        let component = Component::Gpu(gpu.info.uuid.clone());
        let confirms = |anomaly: &Anomaly| {
            let least = anomaly.rule.definition().confirms_earlier_xid_from;
            least.is_some_and(|least| anomaly.severity >= least)
        };
        let shows_a_fault = self.anomalies.of(&component).iter().any(confirms);
        (component, shows_a_fault)
    }
}
