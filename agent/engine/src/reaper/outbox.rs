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

    /// The GPU-hours that the latest action has recovered, if it ended a job.
    pub(super) fn last_recovered_hours(&self) -> Option<f64> {
        self.outbox.actions.last()?.job.as_ref()?.recovered_gpu_hours
    }
}
