//! What the tracker knows of one job, and when it will next ask about it.

use std::time::Duration;

use gpuwarden_model::allocation::Problem;

use crate::backoff::{Backoff, random_part_of};
use crate::slurm::grant::Grant;
use crate::slurm::job::JobRecord;
use crate::slurm::tree::CgroupState;

/// A wide job starts on all its nodes at once, so their queries are spread over this time.
pub(super) const QUERY_SPREAD: Duration = Duration::from_secs(2);

/// The longest wait before a query is repeated.
pub(super) const RETRY_WITHIN: Duration = Duration::from_mins(5);

#[derive(Default)]
pub(super) struct TrackedJob {
    /// `None` until the controller has described it.
    pub(super) record: Option<JobRecord>,
    pub(super) grant: Option<Grant>,
    /// An ended job is kept until its cgroup goes, so that it is not asked about again.
    pub(super) has_ended: bool,
    pub(super) cgroup: CgroupState,
    is_frozen: bool,
    /// Whether it has frozen while a query was planned or under way, whose answer may be from before.
    has_just_frozen: bool,
    pub(super) is_suspended: bool,
    /// Whether it has waited for its turn to fetch the node table.
    pub(super) has_waited: bool,
    /// With some plugins no slurmstepd is ever seen.
    pub(super) had_stepd: bool,
    /// Why it has no grant, although we have asked.
    pub(super) problem: Option<Problem>,
    pub(super) ask_at: Option<Duration>,
    /// Each step of an `salloc` leaves the job without a cgroup, and there may be thousands.
    pub(super) backoff: Backoff,
}

impl TrackedJob {
    pub(super) fn to_ask_at(time: Duration) -> Self {
        Self { ask_at: Some(time), ..Self::default() }
    }

    /// `name` is its key in the tracker, which may be a SLUID.
    pub(super) fn id<'a>(&'a self, name: &'a str) -> &'a str {
        self.record.as_ref().map_or(name, |record| &record.id)
    }

    pub(super) fn has_cgroup(&self) -> bool {
        self.cgroup != CgroupState::Missing
    }

    pub(super) fn has_stepd(&self) -> bool {
        self.cgroup == CgroupState::WithStepd
    }

    pub(super) fn runs_its_script_on(&self, node: &str) -> bool {
        self.record.as_ref().is_some_and(|record| record.batch_host.as_deref() == Some(node))
    }

    pub(super) fn ask_again_later(&mut self, now: Duration) {
        self.ask_at = Some(now + self.backoff.next(RETRY_WITHIN));
    }

    /// Only the controller knows whether a frozen job is suspended, but one that thaws is not.
    pub(super) fn set_frozen(&mut self, now: Duration, is_frozen: bool) {
        if self.is_frozen == is_frozen {
            return;
        }
        self.is_frozen = is_frozen;
        if is_frozen {
            self.has_just_frozen = self.ask_at.is_some();
            self.ask_at.get_or_insert(now + random_part_of(QUERY_SPREAD));
        } else {
            self.is_suspended = false;
        }
    }

    /// Plans the next query after an answer, unless its cgroup will show its next change.
    pub(super) fn plan_next_query(&mut self, now: Duration) {
        let has_lost_stepd = self.cgroup == CgroupState::WithoutStepd && self.had_stepd;
        let may_resume_unseen = self.is_suspended && !self.is_frozen;
        let may_be_suspended = self.has_just_frozen && !self.is_suspended;
        self.has_just_frozen = false;

        // It may have no grant because its name changed between our two requests.
        if self.grant.is_none() || has_lost_stepd || may_resume_unseen || may_be_suspended {
            self.ask_again_later(now);
        }
    }

    /// Takes in what a scan has seen of its cgroup.
    pub(super) fn set_cgroup(&mut self, now: Duration, cgroup: CgroupState) {
        let has_new_stepd = !self.has_stepd() && cgroup == CgroupState::WithStepd;
        self.cgroup = cgroup;
        self.had_stepd |= self.has_stepd();

        // A requeued job may find the folder of its last run.
        if self.has_ended && has_new_stepd {
            *self = Self { cgroup, backoff: self.backoff, ..Self::default() };
            self.ask_again_later(now);
        }
    }
}
