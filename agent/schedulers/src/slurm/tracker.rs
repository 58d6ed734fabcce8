//! Which jobs are on the node, and when the controller must be asked. It reads no clock or file.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Coverage, Problem};
use gpuwarden_model::job::{JobId, SchedulerKind};

use super::grant::Grant;
use super::job::JobRecord;
use super::settings::SlurmSettings;
use super::tree::{CgroupState, JobCgroups};
use crate::backoff::{Backoff, random_part_of};

/// A wide job starts on all its nodes at once, so their queries are spread over this time.
const QUERY_SPREAD: Duration = Duration::from_secs(2);

/// Between listings of the node's jobs.
const LIST_EVERY: Duration = Duration::from_mins(5);

/// The longest wait before a query is repeated.
const RETRY_WITHIN: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum ControllerQuery {
    /// Does every job have a cgroup?
    Settings,
    JobsOnNode,
    /// By job id or SLUID: whose is it, and which GPUs does it have?
    Job(String),
    StillRunning(String),
}

pub(super) enum ControllerReply {
    Settings(SlurmSettings),
    JobsOnNode(Vec<JobRecord>),
    Job {
        name: String,
        /// `None` if the controller knows no such job.
        record: Option<Box<JobRecord>>,
        /// `None` if it was not asked for.
        grant: Option<Result<Grant, Problem>>,
    },
}

#[derive(Default)]
struct TrackedJob {
    /// `None` until the controller has described it.
    record: Option<JobRecord>,
    grant: Option<Grant>,
    /// An ended job is kept until its cgroup goes, so that it is not asked about again.
    has_ended: bool,
    cgroup: CgroupState,
    /// With some plugins no slurmstepd is ever seen.
    had_stepd: bool,
    /// Why it has no grant, although we have asked.
    problem: Option<Problem>,
    ask_at: Option<Duration>,
    /// Each step of an `salloc` leaves the job without a cgroup, and there may be thousands.
    backoff: Backoff,
}

impl TrackedJob {
    fn to_ask_at(time: Duration) -> Self {
        Self { ask_at: Some(time), ..Self::default() }
    }

    /// `name` is its key in the tracker, which may be a SLUID.
    fn id<'a>(&'a self, name: &'a str) -> &'a str {
        self.record.as_ref().map_or(name, |record| &record.id)
    }

    fn has_cgroup(&self) -> bool {
        self.cgroup != CgroupState::Missing
    }

    fn has_stepd(&self) -> bool {
        self.cgroup == CgroupState::WithStepd
    }

    fn runs_its_script_on(&self, node: &str) -> bool {
        self.record.as_ref().is_some_and(|record| record.batch_host.as_deref() == Some(node))
    }

    fn ask_again_later(&mut self, now: Duration) {
        self.ask_at = Some(now + self.backoff.next(RETRY_WITHIN));
    }

    /// Takes in what a scan has seen of its cgroup.
    fn set_cgroup(&mut self, now: Duration, cgroup: CgroupState) {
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

#[derive(Default)]
pub(super) struct Tracker {
    node: String,
    settings: Option<SlurmSettings>,
    /// Whether Slurm's cgroups are where we look for them.
    sees_tree: bool,
    /// By its cgroup's name, or else its id.
    jobs: BTreeMap<String, TrackedJob>,
    list_at: Duration,
    /// Whether we know of the jobs that have no cgroup.
    is_listed: bool,
    /// One for the whole node, so that more jobs bring no more queries to a controller that is down.
    backoff: Backoff,
    quiet_until: Duration,
    /// Why the last query failed.
    problem: Option<Problem>,
}

impl Tracker {
    pub(super) fn new(node: String) -> Self {
        Self {
            node,
            quiet_until: random_part_of(QUERY_SPREAD / 2),
            list_at: random_part_of(QUERY_SPREAD * 10),
            ..Self::default()
        }
    }

    pub(super) fn allocations(&self) -> Allocations {
        let jobs = self.running().map(|(name, job)| self.allocation(name, job)).collect();
        let job_problem = || self.running().find_map(|(_, job)| job.problem.clone());
        let problem = self.problem.clone().or_else(job_problem);

        let mut allocations = Allocations::of(AllocationSource::Slurm, jobs, problem);
        allocations.lags = !self.sees_tree;
        if !self.knows_every_job() {
            allocations.coverage = Coverage::Partial;
        }
        allocations
    }

    fn allocation(&self, name: &str, job: &TrackedJob) -> Arc<Allocation> {
        let details = job.record.as_ref().map(|record| record.details_on(&self.node));
        Arc::new(Allocation {
            job: JobId::new(SchedulerKind::Slurm, job.id(name)),
            aliases: vec![name.into()],
            devices: job.grant.as_ref().map(|grant| grant.devices.clone()),
            details: details.unwrap_or_default().into(),
        })
    }

    fn running(&self) -> impl Iterator<Item = (&String, &TrackedJob)> {
        self.jobs.iter().filter(|(_, job)| !job.has_ended)
    }

    fn knows_every_job(&self) -> bool {
        !self.must_list() || self.is_listed
    }

    fn contains_jobs(&self) -> bool {
        self.settings.is_some_and(|settings| settings.contains_jobs)
    }

    fn must_list(&self) -> bool {
        !self.contains_jobs() || !self.sees_tree
    }

    /// `cgroups` is `None` if Slurm's tree was not found.
    pub(super) fn scanned(&mut self, now: Duration, cgroups: Option<&JobCgroups>) {
        self.sees_tree = cgroups.is_some();
        let no_cgroups = JobCgroups::new();
        let cgroups = cgroups.unwrap_or(&no_cgroups);

        for name in cgroups.keys() {
            let new_job = || TrackedJob::to_ask_at(now + random_part_of(QUERY_SPREAD));
            self.jobs.entry(name.clone()).or_insert_with(new_job);
        }

        let contains_jobs = self.contains_jobs();
        let mut gone = Vec::new();
        for (name, job) in &mut self.jobs {
            let cgroup = cgroups.get(name).copied().unwrap_or_default();
            let may_have_ended = cgroup < job.cgroup;
            job.set_cgroup(now, cgroup);
            if !may_have_ended {
                continue;
            }

            let ends_with_its_cgroup = contains_jobs || job.runs_its_script_on(&self.node);
            let is_controller_down = self.problem.is_some();
            if !job.has_cgroup() && (ends_with_its_cgroup || job.has_ended || is_controller_down) {
                gone.push(name.clone());
            } else if !job.has_ended && job.ask_at.is_none() {
                job.ask_again_later(now);
            }
        }
        for name in gone {
            self.jobs.remove(&name);
        }
    }

    pub(super) fn next_query(&self, now: Duration) -> Option<ControllerQuery> {
        if now < self.quiet_until {
            return None;
        }
        if self.settings.is_none() {
            return Some(ControllerQuery::Settings);
        }

        let due = self.running().filter(|(_, job)| job.ask_at.is_some_and(|time| time <= now));
        if let Some((name, job)) = due.min_by_key(|(_, job)| job.ask_at) {
            return Some(match job.grant {
                Some(_) => ControllerQuery::StillRunning(name.clone()),
                None => ControllerQuery::Job(name.clone()),
            });
        }

        if self.must_list() && now >= self.list_at {
            return Some(ControllerQuery::JobsOnNode);
        }
        // With nothing else to ask, this finds out when the controller is back.
        self.problem.is_some().then_some(ControllerQuery::Settings)
    }

    pub(super) fn answered(&mut self, now: Duration, reply: Result<ControllerReply, Problem>) {
        let reply = match reply {
            Ok(reply) => reply,
            Err(problem) => return self.failed(now, problem),
        };
        self.problem = None;
        self.backoff = Backoff::default();

        match reply {
            ControllerReply::Settings(settings) => self.settings = Some(settings),
            ControllerReply::JobsOnNode(records) => self.listed(now, &records),
            ControllerReply::Job { name, record, grant } => {
                self.described(now, &name, record.map(|record| *record), grant);
            }
        }
    }

    /// Without the controller, only a cgroup shows that a job still runs.
    fn failed(&mut self, now: Duration, problem: Problem) {
        self.problem = Some(problem);
        self.quiet_until = now + self.backoff.next(RETRY_WITHIN);
        self.is_listed = false;
        self.list_at = now;
        self.jobs.retain(|_, job| job.has_cgroup());
    }

    fn listed(&mut self, now: Duration, records: &[JobRecord]) {
        // The first wait is random, because nodes that started together would stay together.
        let wait = if self.is_listed { LIST_EVERY } else { random_part_of(LIST_EVERY) };
        self.list_at = now + wait;
        self.is_listed = true;

        let holding = records.iter().filter(|record| record.is_holding);
        let ids: Vec<&str> = holding.map(|record| record.id.as_str()).collect();
        self.jobs.retain(|name, job| job.has_cgroup() || ids.contains(&job.id(name)));
        for id in ids {
            if self.jobs.iter().all(|(name, job)| job.id(name) != id) {
                self.jobs.insert(id.into(), TrackedJob::to_ask_at(now));
            }
        }
    }

    fn described(
        &mut self,
        now: Duration,
        name: &str,
        record: Option<JobRecord>,
        grant: Option<Result<Grant, Problem>>,
    ) {
        let problem = grant.clone().and_then(Result::err);
        let grant = grant.and_then(Result::ok);
        self.end_replaced_jobs(name, record.as_ref(), grant.as_ref());

        let Some(job) = self.jobs.get_mut(name) else { return };
        job.has_ended = match &record {
            Some(record) => !record.is_holding,
            // With `PrivateData`, the controller denies that other users' jobs exist.
            None => !job.has_stepd(),
        };
        job.problem = problem;
        if record.is_some() {
            job.record = record;
        }
        if grant.is_some() {
            job.grant = grant;
        }

        // Its name may have changed between our two requests, and a cgroup that has lost its
        // slurmstepd will not show the job's end.
        let has_lost_stepd = job.cgroup == CgroupState::WithoutStepd && job.had_stepd;
        job.ask_at = None;
        if !job.has_ended && (job.grant.is_none() || has_lost_stepd) {
            job.ask_again_later(now);
        }
        if job.has_ended && !job.has_cgroup() {
            self.jobs.remove(name);
        }
    }

    /// A job without a slurmstepd has ended if the job `name` has its GPU, or is the same job under
    /// its SLUID.
    fn end_replaced_jobs(&mut self, name: &str, record: Option<&JobRecord>, grant: Option<&Grant>) {
        self.jobs.retain(|other_name, other| {
            let has_lost_gpu =
                grant.zip(other.grant.as_ref()).is_some_and(|(new, old)| new.conflicts_with(old));
            let is_same_job = record.is_some_and(|record| record.id == *other_name);
            if other_name == name || other.has_stepd() || !(has_lost_gpu || is_same_job) {
                return true;
            }
            other.has_ended = true;
            other.has_cgroup()
        });
    }
}

#[cfg(test)]
mod tests;
