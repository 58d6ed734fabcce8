//! The totals of jobs and teams, which outlive the jobs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_model::job::{JobId, Owner, is_unnamed};

use super::spend::GpuUsage;

/// Users can make up both without end.
const MAX_ENDED_JOBS: usize = 1_000;
const MAX_TEAMS: usize = 500;
const OVERFLOW: &str = "overflow";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobTotals {
    pub job: JobId,
    pub user: Option<String>,
    pub uid: Option<u32>,
    pub team: Arc<str>,
    /// The team whose counters it adds to, which is another once there are too many.
    pub(super) counted_for: Arc<str>,
    pub usage: GpuUsage,
    pub inactive_by_phase: BTreeMap<String, f64>,
    /// By code.
    pub xids: BTreeMap<u32, u64>,
    pub near_oom_events: u32,
    pub is_likely_oom: bool,
}

impl JobTotals {
    /// A bare number never replaces the same user's name.
    pub(super) fn set_user(&mut self, user: &str, uid: Option<u32>) {
        let is_known = self.uid == uid
            && (self.user.as_deref() == Some(user) || uid.is_some_and(|uid| is_unnamed(user, uid)));
        if !is_known {
            self.user = Some(user.into());
            self.uid = uid;
        }
    }

    /// The job's first process says whose it is, and any of that user's may bring the name.
    pub(super) fn learn_user_from(&mut self, owner: &Owner) {
        let Some(user) = &owner.user else { return };
        let lacks_name = |known: &String| {
            self.uid == owner.uid && self.uid.is_some_and(|uid| is_unnamed(known, uid))
        };
        if self.user.as_ref().is_none_or(lacks_name) {
            self.set_user(user, owner.uid);
        }
    }
}

#[derive(Default)]
pub(super) struct Bills {
    /// The oldest first, each with its end.
    ended: Vec<(Duration, Arc<JobTotals>)>,
    pub(super) teams: BTreeMap<Arc<str>, GpuUsage>,
}

impl Bills {
    /// The name under which a team is kept.
    pub(super) fn team(&mut self, name: &str) -> Arc<str> {
        let has_room = self.teams.len() < MAX_TEAMS || self.teams.contains_key(name);
        let name: Arc<str> = if has_room { name } else { OVERFLOW }.into();
        self.teams.entry(name.clone()).or_default();
        name
    }

    pub(super) fn charge(&mut self, team: &str, spend: GpuUsage) {
        let team = self.team(team);
        *self.teams.entry(team).or_default() += spend;
    }

    /// A job that comes back while its series are there carries on with them.
    pub(super) fn open(&mut self, job: &JobId) -> JobTotals {
        match self.ended.iter().position(|(_, bill)| bill.job == *job) {
            Some(place) => Arc::unwrap_or_clone(self.ended.remove(place).1),
            None => JobTotals { job: job.clone(), ..JobTotals::default() },
        }
    }

    pub(super) fn close(&mut self, now: Duration, bill: JobTotals) {
        self.ended.push((now, bill.into()));
    }

    /// The bills of the jobs that ended within `keep`.
    pub(super) fn ended(&mut self, now: Duration, keep: Duration) -> Vec<Arc<JobTotals>> {
        let old = self.ended.partition_point(|&(at, _)| at + keep <= now);
        self.ended.drain(..old.max(self.ended.len().saturating_sub(MAX_ENDED_JOBS)));
        self.ended.shrink_to(2 * self.ended.len());
        self.ended.iter().map(|(_, bill)| bill.clone()).collect()
    }
}
