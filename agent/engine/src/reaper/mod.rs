//! Decides which idle jobs are warned and ended. The agent carries that out in the scheduler.

mod limits;
mod outbox;
mod step;
mod watched_job;

pub(crate) use self::step::Reaper;
