//! Finds Slurm's pending GPU jobs that can never start, and chains of jobs that only waste their turns.

mod blocked;
mod chains;
mod job;
mod slurm;
#[cfg(test)]
mod tests;

pub(crate) use self::blocked::{BlockedJob, doubtful, never_starting};
pub(crate) use self::chains::{JobChain, chains};
pub(crate) use self::job::QueuedJob;
pub(crate) use self::slurm::{cancel, hold, read_past_jobs, read_queue};
