//! What each job says that it is doing, by which its inactive time is split.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use gpuwarden_model::job::JobId;
use serde::{Deserialize, Serialize};

use super::job::Job;

/// Until its first GPU process.
const STARTUP: &str = "startup";

/// Further names of one job count as `OTHER`.
const MAX_NAMES: usize = 16;
const OTHER: &str = "other";

/// A job's first line can come before its allocation, or with no scheduler long before its process.
const WAIT_FOR_JOB: Duration = Duration::from_mins(10);
const MAX_WAITING: usize = 1_024;

pub struct PhaseMark {
    /// As the caller's cgroup names it.
    pub job: JobId,
    /// `None` for root, and where a scheduler has named the job.
    pub user: Option<String>,
    pub name: String,
}

/// It is stored across a restart as it is here.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Phases {
    marked: Option<String>,
    names: BTreeSet<String>,
    pub(super) has_started: bool,
}

impl Phases {
    pub(super) fn current(&self) -> Option<&str> {
        self.marked.as_deref().or((!self.has_started).then_some(STARTUP))
    }

    fn mark(&mut self, name: &str) {
        if self.names.len() < MAX_NAMES {
            self.names.insert(name.into());
        }
        self.marked = Some(if self.names.contains(name) { name } else { OTHER }.into());
    }
}

/// The marks whose jobs have yet to be seen, the oldest first.
#[derive(Default)]
pub(super) struct Waiting(VecDeque<(Duration, PhaseMark)>);

impl Waiting {
    pub(super) fn add(&mut self, now: Duration, mark: PhaseMark) {
        self.0.retain(|(_, own)| (&own.job, &own.user) != (&mark.job, &mark.user));
        if self.0.len() >= MAX_WAITING {
            self.0.pop_front();
        }
        self.0.push_back((now, mark));
    }

    pub(super) fn deliver(&mut self, now: Duration, running: &mut BTreeMap<JobId, Job>) {
        self.0.retain(|(at, mark)| {
            let is_meant = |job: &&mut Job| {
                let is_called = job.bill.job == mark.job
                    || job.allocation.as_ref().is_some_and(|own| own.is_called(&mark.job));
                // Two users can each give a unit of their own the same name.
                let is_named_by_users = mark.job.scheduler.is_named_by_users();
                is_called
                    && (!is_named_by_users || mark.user.is_none() || mark.user == job.bill.user)
            };
            let job = running.values_mut().find(is_meant);
            job.map(|job| job.phases.mark(&mark.name)).is_none() && now < *at + WAIT_FOR_JOB
        });
    }
}
