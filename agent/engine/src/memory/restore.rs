//! Begins a run, and takes in what earlier runs have stored.

use std::time::Duration;

use gpuwarden_model::incident::{Incident, RECENT_INCIDENTS, Renumbering};
use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::rule::{AnomalyKind, Rule};
use gpuwarden_sampler::GpuInfo;

use super::{AgentRun, Carryover, EngineCheckpoint, SavedClocks, SeenGpu, Stretches};
use crate::Engine;
use crate::cordon::State;
use crate::health::{Anomaly, Component, Raised};
use crate::idle::MAX_UNKNOWN;
use crate::jobs::Handover;

/// By this much, a restart may seem to end before it began.
const CLOCK_SLACK: f64 = 2.0;

impl Engine {
    pub fn begin(&mut self, run: AgentRun) {
        self.jobs.ledger.node = run.node;
        self.jobs.ledger.run = run.id;
        self.jobs.downtime.uptime_at_start = run.uptime_at_start;
        self.boot_id = run.boot_id;
        self.cordon.find_unknown_cordon(&self.config.cordon);
    }

    /// Takes in what earlier runs have stored. Call it after `begin`, once the wall clock is set.
    ///
    /// It comes later if the database could not be read at first. What this run has seen by then
    /// stays. `incidents` are the latest, the oldest first.
    pub fn restore(
        &mut self,
        EngineCheckpoint { facts, clocks }: EngineCheckpoint,
        incidents: Vec<Incident>,
        carryover: Carryover,
    ) -> Renumbering {
        let is_same_boot = facts.boot_id == self.boot_id;
        let downtime = span(self.epoch - clocks.at + CLOCK_SLACK)
            .filter(|_| is_same_boot)
            .unwrap_or(Duration::MAX);

        let mut handover = carryover.handover;
        if handover.is_missing() {
            let uptime = self.jobs.downtime.uptime_at_start - (self.epoch - clocks.at);
            let boards = facts.gpus.iter().map(|gpu| &*gpu.uuid);
            handover = Handover::reconstruct(uptime, boards, &carryover.jobs);
        }
        if is_same_boot {
            let addresses = facts.failed_starts.iter().filter_map(|text| PciAddress::parse(text));
            self.presence.failed_starts.extend(addresses);
            for (part, anomaly) in &facts.anomalies {
                self.timers.restore_expired(part.clone(), anomaly.rule.kind());
            }
            self.jobs.carried = carryover.jobs;
        } else if !facts.gpus.is_empty() {
            self.waiting_xids.distrust_addresses();
        }
        self.jobs.downtime.receive(handover, is_same_boot);
        self.reaper.desk.ended_at.splice(..0, carryover.ended_at);
        self.restore_gpus(facts.gpus, &clocks, is_same_boot, downtime);
        self.restore_anomalies(facts.anomalies, facts.accepted, clocks.warnings, is_same_boot);

        if let Some(until) = MAX_UNKNOWN.checked_sub(downtime) {
            let by_name = clocks
                .inactive_seconds
                .into_iter()
                .filter_map(|(name, seconds)| Some((name, span(seconds)?)));
            self.stretches = Stretches { by_name: by_name.collect(), until };
        }
        self.restore_incidents(facts.cordon, incidents)
    }

    /// A Unix time on the engine's clock, but no later than `latest`.
    fn on_our_clock(&self, unix_time: f64, latest: Duration) -> Duration {
        span(unix_time - self.epoch).unwrap_or_default().min(latest)
    }

    fn restore_gpus(
        &mut self,
        seen_gpus: Vec<SeenGpu>,
        clocks: &SavedClocks,
        is_same_boot: bool,
        downtime: Duration,
    ) {
        let found: Vec<String> = self.gpus.boards().map(|gpu| gpu.info.uuid.clone()).collect();
        // Discovery tells a GPU that was replaced from one that is missing by which are new.
        for gpu in self.gpus.all.values_mut() {
            gpu.is_new = seen_gpus.iter().all(|seen| seen.uuid != gpu.info.uuid);
        }
        for seen in seen_gpus {
            let on_notice_until = self.on_our_clock(
                seen.on_notice_until.unwrap_or(0) as f64,
                self.config.health.contained_once_in,
            );
            let corrected = clocks.corrected_errors.get(&seen.uuid);
            let corrected = corrected.filter(|_| downtime <= self.config.health.ecc_window);
            let is_found = found.contains(&seen.uuid);
            if !is_found {
                self.gpus.remember(seen.info());
            }
            let Some(gpu) = self.gpus.all.get_mut(&seen.uuid) else { continue };
            let rules = &mut gpu.rules;
            rules.uncorrected.on_notice_until =
                rules.uncorrected.on_notice_until.max(on_notice_until);
            rules.pcie.widest = rules.pcie.widest.max(seen.widest_pcie_link);
            rules.accepted_retired_pages =
                rules.accepted_retired_pages.or(seen.accepted_retired_pages);
            if is_same_boot {
                rules.nvlinks.most_up = rules.nvlinks.most_up.max(seen.most_links_up);
            }
            // A GPU that has been read already has newer baselines.
            if is_found {
                continue;
            }
            rules.ecc_rate.baseline = corrected.map(|&count| (Duration::ZERO, count));
            if is_same_boot {
                rules.uncorrected.baseline =
                    seen.uncorrected_errors.map(|count| (Duration::ZERO, count));
                if let Some(&correction) = clocks.energy_corrections.get(&seen.uuid) {
                    gpu.energy.restore(correction);
                }
                if seen.counters_in_doubt {
                    gpu.doubt.raise(Duration::ZERO);
                }
            }
        }
    }

    fn restore_anomalies(
        &mut self,
        critical: Vec<(Component, Anomaly)>,
        accepted: Vec<(Component, Rule)>,
        warnings: Vec<(Component, Anomaly, f64)>,
        is_same_boot: bool,
    ) {
        let rules = &self.config.health;
        let mut stored: Vec<Raised> = Vec::new();
        for (part, anomaly) in critical {
            stored.push(Raised::restored(part, anomaly, self.now + rules.clear_after));
        }
        for (part, anomaly, until) in warnings {
            let until = self.on_our_clock(until, rules.xid_warning_for);
            stored.push(Raised::restored(part, anomaly, until));
        }
        for (part, rule) in accepted {
            // Nothing would ever show that such a fault had been repaired, so a reboot ends it.
            let is_passing = matches!(
                rule.kind(),
                AnomalyKind::Xid
                    | AnomalyKind::EccRate
                    | AnomalyKind::EccUncorrected
                    | AnomalyKind::GpuLost
            );
            if is_passing && !is_same_boot {
                stored.retain(|raised| raised.part != part || raised.anomaly.rule != rule);
            } else if !self.anomalies.is_accepted(&part, rule) {
                self.anomalies.accepted.push((part, rule));
            }
        }
        for raised in stored {
            let is_same = |ours: &&mut Raised| {
                ours.part == raised.part && ours.anomaly.rule == raised.anomaly.rule
            };
            match self.anomalies.raised.iter_mut().find(is_same) {
                Some(ours) if ours.anomaly.severity < raised.anomaly.severity => *ours = raised,
                Some(_) => {}
                None => self.anomalies.raised.push(raised),
            }
        }
    }

    fn restore_incidents(&mut self, state: State, mut incidents: Vec<Incident>) -> Renumbering {
        let renumbering = self.cordon.restore(state, incidents.last(), &self.boot_id);
        self.cordon.find_unknown_cordon(&self.config.cordon);
        for ours in self.incidents.iter() {
            let id = renumbering.of(ours.id);
            incidents.retain(|stored| stored.id != id);
            incidents.push(Incident { id, ..ours.clone() });
        }
        incidents.sort_by_key(|incident| incident.id);
        self.incidents = incidents[incidents.len().saturating_sub(RECENT_INCIDENTS)..].into();
        renumbering
    }
}

fn span(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok()
}

impl SeenGpu {
    fn info(&self) -> GpuInfo {
        let mut info = GpuInfo::default();
        info.uuid = self.uuid.clone();
        info.index = self.index;
        info.model = self.model.clone();
        info.pci_bus_id = self.pci_bus_id.clone();
        info.serial = self.serial.clone();
        info
    }
}
