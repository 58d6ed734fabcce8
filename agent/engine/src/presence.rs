//! Which GPUs the node should have, and the `gpu_missing` anomaly for those that it lacks.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuwarden_model::pci::{PciAddress, PciGpus};
use gpuwarden_model::rule::AnomalyKind;

use super::Engine;
use super::gpu::Gpu;
use super::health::{Component, Severity, Timer, Verdict};

/// For the driver's GPUs to be opened, and then for a missing one to turn up or to go to a VM.
pub(super) const DISCOVERY_GRACE: Duration = Duration::from_secs(10);

/// For addresses at which sysfs shows no GPU, and which a garbled log may have made up.
const MAX_FAILED_STARTS: usize = 16;

#[derive(Default)]
pub(super) struct Presence {
    pub(super) pci_gpus: PciGpus,
    /// The GPUs that the kernel could not start in this boot, or that had a critical Xid and were
    /// never listed. Each stays until a GPU is listed there.
    pub(super) failed_starts: BTreeSet<PciAddress>,
    /// Whether each GPU that the driver lists has opened, has failed, or has had its time.
    /// Until then, a GPU that has not been found may only be next in line.
    pub(super) is_discovered: bool,
    discovery: Timer,
}

impl Presence {
    pub(super) fn restart_discovery(&mut self) {
        self.is_discovered = false;
        self.discovery.reset();
    }

    pub(super) fn add_failed_start(&mut self, address: PciAddress) {
        if self.failed_starts.len() < MAX_FAILED_STARTS || self.pci_gpus.contains_key(&address) {
            self.failed_starts.insert(address);
        }
    }

    pub(super) fn is_passed_through(&self, address: Option<PciAddress>) -> bool {
        address
            .and_then(|address| self.pci_gpus.get(&address))
            .is_some_and(|gpu| gpu.is_passed_through)
    }

    pub(super) fn slot_width(&self, address: Option<PciAddress>) -> Option<u32> {
        self.pci_gpus.get(&address?)?.slot_width
    }

    pub(super) fn passed_through(&self) -> usize {
        self.pci_gpus.values().filter(|gpu| gpu.is_passed_through).count()
    }
}

impl Engine {
    /// Whether a GPU that the node should have is not listed.
    pub fn lacks_gpus(&self) -> bool {
        let listed = self.sources.listed().unwrap_or(0);
        self.gpus.boards().any(|gpu| !gpu.is_listed)
            || !self.presence.failed_starts.is_empty()
            || self.config.health.expected_gpus.is_some_and(|expected| listed < expected)
    }

    /// Whether the node has GPUs for the driver to serve, as far as we know without the driver.
    pub(super) fn should_have_gpus(&self) -> bool {
        let is_ours = |address| !self.presence.is_passed_through(address);
        let expected = self.config.health.expected_gpus.unwrap_or(0) as usize;
        self.gpus.boards().any(|gpu| is_ours(gpu.address()))
            || self.presence.failed_starts.iter().any(|&address| is_ours(Some(address)))
            || expected > self.presence.passed_through()
    }

    /// The indexes at which the driver lists a GPU that has not told us its UUID.
    fn unopened_indexes(&self) -> Vec<u32> {
        let is_open =
            |index| self.gpus.boards().any(|gpu| gpu.is_listed && gpu.info.index == index);
        (0..self.sources.listed().unwrap_or(0)).filter(|&index| !is_open(index)).collect()
    }

    /// The GPUs seen before that the driver does not list, not even as one that will not open.
    fn absent_gpus<'a>(&'a self, unopened: &'a [u32]) -> impl Iterator<Item = &'a Gpu> {
        self.gpus.boards().filter(|gpu| {
            let may_be_unopened = unopened.contains(&gpu.info.index)
                && self.gpus.has_index(&gpu.info.uuid, gpu.info.index);
            !gpu.is_listed && !may_be_unopened
        })
    }

    /// Finds out whether discovery is over, and then forgets the GPUs that are gone for a good reason.
    pub(super) fn follow_discovery(&mut self, now: Duration) {
        if self.sources.listed().is_none() {
            return;
        }
        let unopened = self.unopened_indexes();
        let all_answered = unopened.iter().all(|&index| self.failures.at_index(index).is_some());
        let has_had_time = self.presence.discovery.advance(now) >= DISCOVERY_GRACE;
        self.presence.is_discovered = all_answered || has_had_time;
        if !self.presence.is_discovered {
            return;
        }

        for (part, why) in self.departed_gpus(&unopened) {
            self.forget(&part, why);
        }
        for gpu in self.gpus.all.values_mut() {
            gpu.is_new = false;
            if let Some(address) = gpu.address().filter(|_| gpu.is_listed) {
                self.presence.failed_starts.remove(&address);
            }
        }
    }

    fn departed_gpus(&self, unopened: &[u32]) -> Vec<(Component, &'static str)> {
        let listed = || self.gpus.boards().filter(|gpu| gpu.is_listed);
        let newcomers = || listed().filter(|gpu| gpu.is_new);
        let new_count = newcomers().count();
        let is_new_machine = new_count > 0 && new_count == listed().count();
        let all_replaced = new_count >= self.absent_gpus(unopened).count();

        let mut departed = Vec::new();
        for gpu in self.absent_gpus(unopened) {
            let part = Component::Gpu(gpu.info.uuid.clone());
            let address = gpu.address();
            let has_successor =
                address.is_some() && newcomers().any(|new| new.address() == address);
            let has_faults = self
                .anomalies
                .of(&part)
                .iter()
                .any(|anomaly| anomaly.rule.kind() != AnomalyKind::GpuMissing);
            if is_new_machine || all_replaced || has_successor {
                departed.push((part, "the GPU has been replaced"));
            } else if self.presence.is_passed_through(address) && !has_faults {
                departed.push((part, "the GPU has been given to a virtual machine"));
            }
        }
        departed
    }

    /// What is missing, each with its evidence.
    fn missing(&self, listed: u32) -> Vec<(Component, String)> {
        let unopened = self.unopened_indexes();
        let is_ours = |address| !self.presence.is_passed_through(address);
        let mut missing = Vec::new();

        // Indexes shift, so any GPU that will not open could be any of those that we look for.
        let unlisted = self.gpus.boards().filter(|gpu| !gpu.is_listed && is_ours(gpu.address()));
        if unlisted.count() > unopened.len() {
            for gpu in self.absent_gpus(&unopened).filter(|gpu| is_ours(gpu.address())) {
                let evidence = "the driver no longer lists it".into();
                missing.push((Component::Gpu(gpu.info.uuid.clone()), evidence));
            }
        }

        let failed_starts = || self.presence.failed_starts.iter().filter(|&&at| is_ours(Some(at)));
        if failed_starts().count() > unopened.len() {
            for &address in failed_starts() {
                if self.gpus.boards().all(|gpu| gpu.address() != Some(address)) {
                    let evidence = "the driver does not list it, and the kernel has logged its failure (RmInitAdapter failed, or a critical Xid)";
                    missing.push((Component::Node(address.to_string()), evidence.into()));
                }
            }
        }

        let accounted_for = listed as usize + self.presence.passed_through() + missing.len();
        let expected = self.config.health.expected_gpus.unwrap_or(0);
        if accounted_for < expected as usize {
            let evidence =
                format!("the driver lists {listed} GPUs, and health.expected_gpus is {expected}");
            missing.push((Component::whole_node(), evidence));
        }
        missing
    }

    pub(super) fn judge_presence(&mut self, now: Duration) {
        let Some(listed) = self.sources.listed().filter(|_| self.presence.is_discovered) else {
            return;
        };
        let missing = self.missing(listed);
        let mut present = self.anomalies.parts_with(AnomalyKind::GpuMissing);
        present.retain(|part| missing.iter().all(|(missing_part, _)| missing_part != part));
        for part in present {
            self.timers.reset(&part, AnomalyKind::GpuMissing);
            if self.is_seen_again(&part, listed) {
                self.judge(now, &part, AnomalyKind::GpuMissing, Verdict::Absent);
            }
        }

        for (part, evidence) in missing {
            let lasted = self.timers.advance(now, &part, AnomalyKind::GpuMissing);
            // A node that is out must not return during the grace.
            let is_critical = lasted >= DISCOVERY_GRACE || self.cordon.state.open.is_some();
            let verdict = Verdict::Holds(Severity::critical_if(is_critical), evidence);
            self.judge(now, &part, AnomalyKind::GpuMissing, verdict);
        }
    }

    /// An accepted absence stays accepted until the GPU is back, also while nothing reports it.
    fn is_seen_again(&self, part: &Component, listed: u32) -> bool {
        let Component::Node(device) = part else { return true };
        if !self.anomalies.is_accepted(part, AnomalyKind::GpuMissing.into()) {
            return true;
        }
        match PciAddress::parse(device) {
            Some(address) => self.gpus.listed_at(address).is_some(),
            None => self.config.health.expected_gpus.is_none_or(|expected| listed >= expected),
        }
    }

    /// The node carries on without the GPUs that are missing, whichever way that would be noticed.
    pub(super) fn accept_missing_gpus(&mut self) {
        for part in self.anomalies.parts_with(AnomalyKind::GpuMissing) {
            match &part {
                Component::Gpu(uuid) => {
                    let Some(gpu) = self.gpus.all.get(uuid).filter(|gpu| !gpu.is_listed) else {
                        continue;
                    };
                    if let Some(address) = gpu.address() {
                        self.anomalies.accept(
                            Component::Node(address.to_string()),
                            AnomalyKind::GpuMissing.into(),
                        );
                    }
                    self.forget(&part, "the GPU's absence was accepted");
                }
                Component::Node(_)
                | Component::Index(_)
                | Component::Unlisted(_)
                | Component::Switch(_) => {
                    self.anomalies.accept(part, AnomalyKind::GpuMissing.into());
                }
            }
            self.anomalies.accept(Component::whole_node(), AnomalyKind::GpuMissing.into());
        }
    }
}
