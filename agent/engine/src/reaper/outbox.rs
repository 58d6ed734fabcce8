//! The requests and records that the reaper produces, and its limit on endings in an hour.

use std::time::Duration;

use gpuwarden_config::{Config, Mode};
use gpuwarden_model::incident::{Action, ActionOutcome, ActionRecord};
use gpuwarden_model::reaper::{JobEvidence, ReaperRequest};
use gpuwarden_model::time::UnixTime;

use crate::action_counts::ActionCounts;

/// What all jobs share.
#[derive(Default)]
pub(crate) struct ReaperOutbox {
    pub(crate) requests: Vec<ReaperRequest>,
    /// The times of the endings of the last hour, and of those under way.
    pub(crate) ended_at: Vec<UnixTime>,
    /// The same for a dry run, which ends nothing and so must not use up the real limit.
    dry_run_ended_at: Vec<UnixTime>,
    pub(super) actions: Vec<ActionRecord>,
    /// By the metric's labels: action, mode and outcome.
    pub(super) action_counts: ActionCounts,
}

/// One step of the reaper.
pub(super) struct ReaperStep<'a> {
    pub(super) now: Duration,
    pub(super) unix_time: UnixTime,
    pub(super) config: &'a Config,
    pub(super) outbox: &'a mut ReaperOutbox,
}

impl ReaperStep<'_> {
    pub(super) fn record(
        &mut self,
        action: Action,
        outcome: ActionOutcome,
        mode: Mode,
        detail: String,
        job: JobEvidence,
    ) {
        self.outbox.action_counts.count(action, mode, outcome);
        self.outbox.actions.push(ActionRecord {
            at: self.unix_time,
            action: action.to_string(),
            mode: mode.as_str().into(),
            outcome: outcome.to_string(),
            incident: None,
            detail,
            job: Some(job.into()),
        });
    }

    /// The endings that count against `reaper.max_per_hour` in this mode.
    pub(super) fn endings(&mut self, mode: Mode) -> &mut Vec<UnixTime> {
        let outbox = &mut *self.outbox;
        if mode == Mode::DryRun { &mut outbox.dry_run_ended_at } else { &mut outbox.ended_at }
    }
}
