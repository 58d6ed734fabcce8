//! How one job has used its GPUs so far, and the findings that follow from that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::FindingsSettings;
use gpuwarden_model::finding::{Finding, FindingKind};
use gpuwarden_model::gpu_key::GpuKey;
use serde::{Deserialize, Serialize};

use super::gpu_profile::GpuProfile;
use super::job_view::{GpuView, JobView};
use super::rules::{self, HeldGpu};
use crate::GpuSnapshot;
use crate::ledger::GpuUsage;

/// The rules do not run at every step, because writing their evidence would be most of its cost.
const MAX_RULE_INTERVAL: Duration = Duration::from_secs(5);

/// It is stored across a restart under the serde names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct JobProfile {
    /// By GPU key.
    #[serde(rename = "tracks")]
    gpus: BTreeMap<GpuKey, GpuProfile>,
    /// For the report: the findings that hold now, and the episodes that are over.
    #[serde(rename = "so_far")]
    pub(crate) findings_so_far: Arc<[Finding]>,
    #[serde(skip)]
    current_findings: Arc<[Finding]>,
    #[serde(skip)]
    next_rule_run: Duration,
}

impl JobProfile {
    pub(crate) fn add_usage(
        &mut self,
        gpu: &GpuSnapshot,
        is_shared: bool,
        usage: &GpuUsage,
        elapsed_seconds: f64,
        settings: &FindingsSettings,
    ) {
        if elapsed_seconds > 0.0 && usage.held() > 0.0 {
            let profile = self.gpus.entry(gpu.key.clone()).or_default();
            profile.add_usage(gpu, is_shared, usage, elapsed_seconds, settings);
        }
    }

    /// How many GPUs the job holds, with MIG instances and shared GPUs counted at their share.
    pub(crate) fn gpu_share(&self) -> f64 {
        self.gpus.values().map(|gpu| gpu.share).sum()
    }

    /// Looks at the job's processes and memory on one GPU. Returns whether that has just filled up.
    pub(crate) fn observe_memory(
        &mut self,
        view: &GpuView,
        now: Duration,
        settings: &FindingsSettings,
    ) -> bool {
        let Some(gpu) = self.gpus.get_mut(&view.gpu.key) else { return false };
        let oom_evidence = view.pids.and_then(|pids| gpu.observe_processes(pids, now, settings));
        let has_just_filled = gpu.observe_memory(view, now, settings);
        if let Some(evidence) = oom_evidence {
            self.add_likely_oom(evidence, settings);
        }
        has_just_filled
    }

    /// Forgets the GPUs that the job no longer holds. Its processes there count as ended.
    pub(crate) fn release_gpus(
        &mut self,
        is_held: impl Fn(&GpuKey) -> bool,
        now: Duration,
        settings: &FindingsSettings,
    ) {
        let mut released = self.gpus.iter_mut().filter(|(key, _)| !is_held(key));
        let oom_evidence = released.find_map(|(_, gpu)| gpu.observe_processes(&[], now, settings));
        if let Some(evidence) = oom_evidence {
            self.add_likely_oom(evidence, settings);
        }
        self.gpus.retain(|key, _| is_held(key));
    }

    fn watched_seconds(&self) -> f64 {
        self.gpus.values().map(|gpu| gpu.watched_seconds).fold(0.0, f64::max)
    }

    fn is_old_enough(&self, settings: &FindingsSettings) -> bool {
        self.watched_seconds() >= settings.after.as_secs_f64()
    }

    fn add_likely_oom(&mut self, evidence: String, settings: &FindingsSettings) {
        if !self.is_old_enough(settings) {
            return;
        }
        let finding = rules::likely_oom(evidence, self.gpu_share() * self.watched_seconds());
        let others =
            self.findings_so_far.iter().filter(|other| other.kind != finding.kind).cloned();
        self.findings_so_far = others.chain([finding.clone()]).collect();
        self.next_rule_run = Duration::ZERO;
    }

    /// Returns the findings that hold now.
    pub(crate) fn update_findings(&mut self, job: &JobView) -> Arc<[Finding]> {
        if job.now >= self.next_rule_run && self.is_old_enough(job.settings) {
            self.next_rule_run = job.now + MAX_RULE_INTERVAL.min(job.settings.after / 20);
            self.run_rules(job);
        }
        self.current_findings.clone()
    }

    fn run_rules(&mut self, job: &JobView) {
        let with_profile = |view| Some(HeldGpu { view, profile: self.gpus.get(&view.gpu.key)? });
        let held: Vec<_> = job.gpus.iter().filter_map(with_profile).collect();
        let earlier = &self.findings_so_far;

        let mut current = rules::find(job, &held);
        current.extend(earlier.iter().filter(|old| old.is(FindingKind::LikelyOom)).cloned());

        let is_past_episode = |old: &&Finding| {
            old.kind.parse().is_ok_and(FindingKind::is_episode)
                && current.iter().all(|new| new.kind != old.kind)
        };
        let past_episodes = earlier.iter().filter(is_past_episode);
        self.findings_so_far = current.iter().chain(past_episodes).cloned().collect();
        self.current_findings = current.into();
    }
}
