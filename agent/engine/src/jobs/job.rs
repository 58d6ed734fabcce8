//! One job: who it is, and its idle clock, which is the least of those of its holds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::{Config, SamplingSettings};
use gpuwarden_model::allocation::Allocation;
use gpuwarden_model::finding::{Finding, LIKELY_OOM};

use super::bills::JobTotals;
use super::phases::Phases;
use crate::Idleness;
use crate::activity::Activity;
use crate::findings::{Glance, Place, Study};
use crate::gpu::Gpu;
use crate::gpus::Gpus;
use crate::idle::{IdleFlag, MAX_UNKNOWN};
use crate::ledger::{Ledger, Line};

pub(super) struct Job {
    pub(super) bill: JobTotals,
    /// The last that the scheduler told of it, which a process may outlive.
    pub(super) allocation: Option<Arc<Allocation>>,
    /// When it last had an allocation or a listed process.
    pub(super) seen_at: Duration,
    pub(super) idle_flag: IdleFlag,
    pub(super) stretch: Duration,
    pub(super) study: Study,
    pub(super) phases: Phases,
    /// Its rows of the ledger, by key.
    pub(super) lines: BTreeMap<String, Line>,
    pub(super) chosen_limit: Option<Duration>,
    pub(super) first_seen: Duration,
    judged_at: Duration,
    known_at: Duration,
}

impl Job {
    pub(super) fn new(bill: JobTotals, study: Study, now: Duration) -> Self {
        let (allocation, idle_flag, stretch, lines, chosen_limit) = Default::default();
        Self {
            bill,
            allocation,
            seen_at: now,
            idle_flag,
            stretch,
            study,
            phases: Phases::default(),
            lines,
            chosen_limit,
            first_seen: now,
            judged_at: now,
            known_at: now,
        }
    }

    /// Returns its findings now.
    pub(super) fn examine(&mut self, glance: &Glance) -> Arc<[Finding]> {
        for place in glance.places {
            let line = self.lines.get_mut(&place.gpu.key);
            if let Some(line) = line
                && self.study.has_filled(place, glance)
            {
                line.entry.amounts.near_oom_events += 1;
                self.bill.near_oom_events += 1;
            }
        }
        let findings = self.study.examine(glance);
        self.sign();
        findings
    }

    /// Brings the names and the findings in its open rows up to date.
    fn sign(&mut self) {
        self.bill.is_likely_oom |= self.study.so_far.iter().any(|own| own.kind == LIKELY_OOM);
        let (bill, details) = (&self.bill, self.allocation.as_ref().map(|own| &own.details));
        for Line { entry, .. } in self.lines.values_mut() {
            for (field, text) in [
                (&mut entry.scheduler, Some(bill.job.scheduler.as_str())),
                (&mut entry.job_id, Some(&*bill.job.id)),
                (
                    &mut entry.job_name,
                    details.and_then(|own| own.name.as_deref().or(own.pod_name.as_deref())),
                ),
                (&mut entry.user, bill.user.as_deref()),
                (&mut entry.team, Some(&*bill.team)),
                (&mut entry.pod_namespace, details.and_then(|own| own.namespace.as_deref())),
            ] {
                if field.as_deref() != text {
                    *field = text.map(String::from);
                }
            }
            entry.uid = bill.uid;
            entry.idle_limit_seconds = self.chosen_limit.map(|limit| limit.as_secs_f64());
            entry.findings = self.study.so_far.clone();
        }
    }

    /// Closes its rows of the GPUs that it no longer holds.
    pub(super) fn let_go(
        &mut self,
        is_held: impl Fn(&str) -> bool,
        now: Duration,
        config: &Config,
        ledger: &mut Ledger,
    ) {
        if self.lines.keys().any(|key| !is_held(key)) {
            self.study.let_go(&is_held, now, &config.findings);
            self.sign();
            self.lines
                .extract_if(.., |key, _| !is_held(key))
                .for_each(|(_, mut line)| line.close(ledger));
        }
    }

    /// `unseen` is whether it may work elsewhere.
    pub(super) fn judge(
        &mut self,
        now: Duration,
        places: &[Place],
        unseen: bool,
        after: Duration,
    ) -> Option<Idleness> {
        let any = |activity| places.iter().any(|own| own.activity == activity);
        let known = any(Activity::Active) || !(unseen || any(Activity::Unknown));
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.judged_at, now));
        if now > self.known_at + MAX_UNKNOWN {
            self.stretch = Duration::ZERO;
        }
        if known {
            (self.known_at, self.stretch) = (now, self.stretch + elapsed);
        }
        // So the clock does not jump when the job lets go of the one GPU that it worked on.
        self.stretch = places.iter().map(|own| own.stretch).fold(self.stretch, Duration::min);
        known.then_some(Idleness { idle: self.stretch >= after, inactive_for: self.stretch })
    }

    /// Whether the GPU at `index` may be busy with this job, although no list of processes says so.
    pub(super) fn could_work_unseen(
        &self,
        index: u32,
        now: Duration,
        gpus: &Gpus,
        sampling: &SamplingSettings,
    ) -> bool {
        let is_seen = |gpu: &Gpu| {
            let listed_since = gpu.processes.as_ref().is_some_and(|&(at, _)| at >= self.first_seen);
            // No job can move onto a GPU that has hung.
            let hung = listed_since && !gpu.is_up(now, sampling);
            hung || gpu.fresh_processes(now, sampling).is_some()
                || gpu.activity(now, sampling) == Activity::Inactive
        };
        !gpus.boards().filter(|board| board.info.index == index).any(|board| {
            let hung_and_divided = !board.is_up(now, sampling) && !board.instances.is_empty();
            let by_instances =
                gpus.knows_instances(board, now, sampling).unwrap_or(hung_and_divided);
            is_seen(board) || (by_instances && gpus.instances(board).all(is_seen))
        })
    }
}
