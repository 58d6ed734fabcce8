//! Watches how each job uses its GPUs, and says what its owner could change.

mod mig;
mod rules;
mod track;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::FindingsSettings;
use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::finding::{Finding, LIKELY_OOM};
use gpuwarden_model::job::JobId;
use serde::{Deserialize, Serialize};

use self::track::Track;
use super::activity::Activity;
use super::{GpuSnapshot, GpuUsage, Idleness};

/// Wording the evidence at every step would be most of the cost.
const JUDGE_AT_LEAST_EVERY: Duration = Duration::from_secs(5);

/// A job on one GPU or MIG instance, now.
pub(super) struct Place<'a> {
    pub(super) gpu: &'a GpuSnapshot,
    pub(super) allocated: bool,
    pub(super) is_shared: bool,

    pub(super) activity: Activity,
    pub(super) stretch: Duration,
    /// `None` while they cannot be listed.
    pub(super) pids: Option<&'a [u32]>,
    pub(super) memory_bytes: Option<u64>,
}

/// A job now.
pub(super) struct Glance<'a> {
    pub(super) now: Duration,
    pub(super) job: &'a JobId,
    pub(super) details: &'a JobDetails,
    pub(super) places: &'a [Place<'a>],
    pub(super) idleness: Option<Idleness>,
    pub(super) rules: &'a FindingsSettings,
}

/// All that is known of one job's habits. It is stored across a restart as it is here.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Study {
    /// By key.
    tracks: BTreeMap<String, Track>,
    /// For the report: those that hold now, and the episodes that are over.
    pub(super) so_far: Arc<[Finding]>,
    #[serde(skip)]
    raised: Arc<[Finding]>,
    #[serde(skip)]
    next_at: Duration,
}

impl Study {
    pub(super) fn spend(
        &mut self,
        gpu: &GpuSnapshot,
        is_shared: bool,
        spend: &GpuUsage,
        elapsed: f64,
        rules: &FindingsSettings,
    ) {
        if elapsed > 0.0 && spend.held() > 0.0 {
            self.tracks
                .entry(gpu.key.clone())
                .or_default()
                .spend(gpu, is_shared, spend, elapsed, rules);
        }
    }

    pub(super) fn share(&self) -> f64 {
        self.tracks.values().map(|track| track.share).sum()
    }

    /// Looks at its processes and their memory there. Returns whether the GPU has just filled up.
    pub(super) fn has_filled(
        &mut self,
        place: &Place,
        &Glance { now, rules, .. }: &Glance,
    ) -> bool {
        let Some(track) = self.tracks.get_mut(&place.gpu.key) else { return false };
        let lost = place.pids.and_then(|pids| track.follow(pids, now, rules));
        let has_filled = track.weigh(place, now, rules);
        self.note_loss(lost, rules);
        has_filled
    }

    pub(super) fn let_go(
        &mut self,
        is_held: impl Fn(&str) -> bool,
        now: Duration,
        rules: &FindingsSettings,
    ) {
        let gone = self.tracks.iter_mut().filter(|(key, _)| !is_held(key));
        let lost = gone.filter_map(|(_, track)| track.follow(&[], now, rules)).next();
        self.note_loss(lost, rules);
        self.tracks.retain(|key, _| is_held(key));
    }

    fn watched(&self) -> f64 {
        self.tracks.values().map(|track| track.watched).fold(0.0, f64::max)
    }

    fn note_loss(&mut self, evidence: Option<String>, rules: &FindingsSettings) {
        if let Some(evidence) = evidence.filter(|_| self.watched() >= rules.after.as_secs_f64()) {
            let finding = rules::likely_oom(evidence, self.share() * self.watched());
            let others = self.so_far.iter().filter(|own| own.kind != finding.kind).cloned();
            self.so_far = others.chain([finding.clone()]).collect();
            self.next_at = Duration::ZERO;
        }
    }

    /// Returns the findings that hold now.
    pub(super) fn examine(&mut self, glance: &Glance) -> Arc<[Finding]> {
        if glance.now >= self.next_at && self.watched() >= glance.rules.after.as_secs_f64() {
            self.next_at = glance.now + JUDGE_AT_LEAST_EVERY.min(glance.rules.after / 20);
            let seen: Vec<_> = (glance.places.iter())
                .filter_map(|place| Some((place, self.tracks.get(&place.gpu.key)?)))
                .collect();
            let mut found = rules::find(glance, &seen);
            found.extend(self.so_far.iter().filter(|own| own.kind == LIKELY_OOM).cloned());
            let is_over = |old: &&Finding| {
                rules::EPISODES.contains(&&*old.kind)
                    && found.iter().all(|new| new.kind != old.kind)
            };
            self.so_far = found.iter().chain(self.so_far.iter().filter(is_over)).cloned().collect();
            self.raised = found.into();
        }
        self.raised.clone()
    }
}
