//! Decides which idle jobs are warned and ended. The scheduler is someone else's job.

mod case;
mod terms;

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_config::{Config, Mode};
use gpuwarden_model::incident::{ActionRecord, AuditRecord};
use gpuwarden_model::job::JobId;
use gpuwarden_model::ledger::{Amounts, LedgerRow};
use gpuwarden_model::reaper::{JobEvidence, ReaperReply, ReaperRequest};

use self::case::Case;
use super::{Engine, JobSnapshot, ReaperSnapshot};

#[derive(Default)]
pub(super) struct Reaper {
    cases: BTreeMap<JobId, Case>,
    pub(super) answers: Vec<(JobId, ReaperReply)>,
    pub(super) desk: Desk,
    /// A row of each job that is being ended, which may have gone when the answer comes.
    ending: BTreeMap<JobId, LedgerRow>,
    recovered_seconds: f64,
}

/// What the cases share, and what comes out of them.
#[derive(Default)]
pub(super) struct Desk {
    pub(super) intents: Vec<ReaperRequest>,
    /// In Unix seconds: the endings of the last hour, and those under way.
    pub(super) ended_at: Vec<f64>,
    actions: Vec<ActionRecord>,
    counts: BTreeMap<[&'static str; 3], u64>,
}

/// One step.
struct Docket<'a> {
    now: Duration,
    time: f64,
    config: &'a Config,
    desk: &'a mut Desk,
}

impl Docket<'_> {
    fn record(
        &mut self,
        [action, outcome]: [&'static str; 2],
        mode: Mode,
        detail: String,
        job: JobEvidence,
    ) {
        *self.desk.counts.entry([action, mode.as_str(), outcome]).or_default() += 1;
        let [action, mode, outcome] = [action, mode.as_str(), outcome].map(String::from);
        let (at, job) = (self.time, Some(job.into()));
        self.desk.actions.push(ActionRecord {
            at,
            action,
            mode,
            outcome,
            incident: None,
            detail,
            job,
        });
    }
}

impl Engine {
    /// Adds each job's limit and deadline to it.
    pub(super) fn reap(&mut self, now: Duration, jobs: &mut [JobSnapshot]) -> ReaperSnapshot {
        let Reaper { cases, answers, desk, ending, recovered_seconds } = &mut self.reaper;
        let (config, time) = (&self.config, self.epoch + now.as_secs_f64());
        let mut docket = Docket { now, time, config, desk };
        // Only the simulator allocates with no source.
        let source = self.jobs.source().map(|(source, _)| source);
        let is_ours = |job: &&mut JobSnapshot| {
            job.gpus.iter().any(|gpu| gpu.allocated)
                && source.is_none_or(|own| own.lists(job.totals.job.scheduler))
        };
        let mut jobs: Vec<_> = jobs.iter_mut().filter(is_ours).collect();

        cases.values_mut().for_each(|case| case.job.idleness = None);
        for job in &jobs {
            let case = cases.entry(job.totals.job.clone());
            case.or_insert_with(|| Case::new((**job).clone(), config.reaper.mode))
                .follow(&mut docket, job);
        }
        for (id, answer) in answers.drain(..) {
            let (entry, is_done) = (ending.remove(&id), matches!(answer, ReaperReply::Done));
            let Some(case) = cases.get_mut(&id) else { continue };
            case.answered(&mut docket, answer);
            let hours = || docket.desk.actions.last()?.job.as_ref()?.recovered_gpu_hours;
            if let Some((entry, hours)) = entry.filter(|_| is_done).zip(hours()) {
                let amounts = Amounts { recovered_seconds: hours * 3_600.0, ..Amounts::default() };
                *recovered_seconds += amounts.recovered_seconds;
                self.jobs.ledger.add(LedgerRow {
                    started_at: time,
                    ended_at: time,
                    ..entry.with(amounts)
                });
            }
            if case.is_ending() {
                ending.extend(self.jobs.entry_of(&id).map(|entry| (id, entry.clone())));
            }
        }
        for job in &mut jobs {
            let Some(case) = cases.get_mut(&job.totals.job) else { continue };
            case.advance(&mut docket);
            job.chosen_limit = terms::chosen_limit(&case.job.details, config);
            job.reap_deadline = case.deadline().map(|at| self.epoch + at.as_secs_f64());
            self.jobs.note_limit(&job.totals.job, job.chosen_limit);
        }
        cases.retain(|id, case| case.is_waiting() || jobs.iter().any(|job| job.totals.job == *id));
        self.records.extend(desk.actions.drain(..).map(AuditRecord::Action));
        ReaperSnapshot {
            mode: config.reaper.mode,
            actions: desk.counts.clone(),
            recovered_seconds: *recovered_seconds,
        }
    }
}
