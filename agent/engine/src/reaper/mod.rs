//! Decides which idle jobs are warned and ended. The agent carries that out in the scheduler.

mod limits;
mod outbox;
mod step;
mod watched_job;

use std::time::Duration;

pub(crate) use self::step::Reaper;
use crate::{Engine, JobSnapshot, ReaperSnapshot};

impl Engine {
    pub(crate) fn reap(&mut self, now: Duration, jobs: &mut [JobSnapshot]) -> ReaperSnapshot {
        self.reaper.step(now, self.epoch, &self.config, &mut self.jobs, jobs, &mut self.records)
    }
}
