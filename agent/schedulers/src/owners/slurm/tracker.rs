//! Which jobs are on the node, and when the controller must be asked. It reads no clock or file.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::allocation::Problem;

use super::record::{Grant, Record};
use super::settings::Settings;
use super::tree::Cgroups;
use crate::owners::backoff::Backoff;

/// A wide job starts on all its nodes at once.
const SPREAD: Duration = Duration::from_secs(2);

/// Between listings of the node's jobs, and at most between tries at a controller that is down.
const RARELY: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Question {
    /// Does every job have a cgroup?
    Config,
    /// Which jobs are on this node?
    Node,
    /// By job id or SLUID: whose is it, and which GPUs has it?
    Job(String),
    StillRunning(String),
}

pub(super) enum Answer {
    Config(Settings),
    Node(Vec<Record>),
    /// With no record if the controller knows no such job, and no grant if none was asked for.
    Job(String, Option<Box<Record>>, Option<Result<Grant, Problem>>),
}

#[derive(Default)]
pub(super) struct Job {
    /// `None` until the controller has told of it.
    pub(super) record: Option<Record>,
    pub(super) grant: Option<Grant>,
    /// It is kept until its cgroup goes, so that it is not asked about again.
    ended: bool,
    /// Whether it has a cgroup, and whether that is attended.
    cgroup: Option<bool>,
    /// With some plugins no slurmstepd is ever seen.
    was_attended: bool,
    /// Why it has no grant, although we have asked.
    problem: Option<Problem>,
    ask_at: Option<Duration>,
    /// Each step of an `salloc` leaves the job without a cgroup, and there may be thousands.
    doubts: Backoff,
}

#[derive(Default)]
pub(super) struct Tracker {
    node: String,
    settings: Option<Settings>,
    /// Whether Slurm's cgroups are where we look for them.
    pub(super) sees_tree: bool,
    /// By its cgroup's name, or else its id.
    jobs: BTreeMap<String, Job>,
    list_at: Duration,
    /// Whether we know of the jobs that have no cgroup.
    listed: bool,
    /// One for the whole node, so that a controller that is down gets no more for more jobs.
    backoff: Backoff,
    quiet_until: Duration,
    problem: Option<Problem>,
}

impl Tracker {
    pub(super) fn new(node: String) -> Self {
        let [quiet_until, list_at] =
            [SPREAD / 2, SPREAD * 10].map(|span| span.mul_f64(fastrand::f64()));
        Self { node, quiet_until, list_at, ..Self::default() }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = (&String, &Job)> {
        self.jobs.iter().filter(|(_, job)| !job.ended)
    }

    pub(super) fn knows_every_job(&self) -> bool {
        !self.must_list() || self.listed
    }

    fn contains_jobs(&self) -> bool {
        self.settings.is_some_and(|settings| settings.contains_jobs)
    }

    fn must_list(&self) -> bool {
        !self.contains_jobs() || !self.sees_tree
    }

    pub(super) fn problem(&self) -> Option<&Problem> {
        self.problem.as_ref().or_else(|| self.running().find_map(|(_, job)| job.problem.as_ref()))
    }

    pub(super) fn scanned(&mut self, now: Duration, cgroups: Option<&Cgroups>) {
        self.sees_tree = cgroups.is_some();
        let none = Cgroups::new();
        let cgroups = cgroups.unwrap_or(&none);
        for name in cgroups.keys() {
            let ask_at = Some(now + SPREAD.mul_f64(fastrand::f64()));
            self.jobs.entry(name.clone()).or_insert_with(|| Job { ask_at, ..Job::default() });
        }
        let contains_jobs = self.contains_jobs();
        self.jobs.retain(|name, job| {
            let cgroup = cgroups.get(name).copied();
            let before = std::mem::replace(&mut job.cgroup, cgroup);
            job.was_attended |= cgroup == Some(true);
            // A requeued job may find the folder of its last run.
            if job.ended && before < cgroup && cgroup == Some(true) {
                *job = Job {
                    cgroup,
                    ask_at: Some(now + job.doubts.next(RARELY)),
                    doubts: job.doubts,
                    ..Job::default()
                };
            }
            if cgroup >= before {
                return true;
            }
            let batch_host = job.record.as_ref().and_then(|own| own.batch_host.as_ref());
            let lives_by_cgroup = contains_jobs || batch_host == Some(&self.node);
            if cgroup.is_none() && (lives_by_cgroup || job.ended || self.problem.is_some()) {
                return false;
            }
            if !job.ended {
                job.ask_at.get_or_insert_with(|| now + job.doubts.next(RARELY));
            }
            true
        });
    }

    pub(super) fn question(&self, now: Duration) -> Option<Question> {
        let due = self
            .jobs
            .iter()
            .filter_map(|(name, job)| Some((job.ask_at.filter(|_| !job.ended)?, name, job)));
        match due.filter(|&(at, ..)| at <= now).min_by_key(|&(at, ..)| at) {
            _ if now < self.quiet_until => None,

            _ if self.settings.is_none() => Some(Question::Config),
            Some((_, name, job)) if job.grant.is_some() => {
                Some(Question::StillRunning(name.clone()))
            }
            Some((_, name, _)) => Some(Question::Job(name.clone())),
            None if self.must_list() && now >= self.list_at => Some(Question::Node),
            // With nothing else to ask, this finds out when the controller is back.
            None => self.problem.as_ref().map(|_| Question::Config),
        }
    }

    pub(super) fn answered(&mut self, now: Duration, answer: Result<Answer, Problem>) {
        self.problem = answer.as_ref().err().cloned();
        match answer {
            Ok(Answer::Config(settings)) => self.settings = Some(settings),
            Ok(Answer::Node(records)) => self.list(now, &records),
            Ok(Answer::Job(name, record, grant)) => {
                self.describe(now, &name, record.map(|own| *own), grant)
            }
            Err(_) => {
                self.quiet_until = now + self.backoff.next(RARELY);
                (self.listed, self.list_at) = (false, now);
                return self.jobs.retain(|_, job| job.cgroup.is_some());
            }
        }
        self.backoff = Backoff::default();
    }

    fn list(&mut self, now: Duration, records: &[Record]) {
        // Nodes that started together would otherwise stay together.
        let share = if std::mem::replace(&mut self.listed, true) { 1.0 } else { fastrand::f64() };
        self.list_at = now + RARELY.mul_f64(share);
        let holding = || records.iter().filter(|record| record.is_holding).map(|record| &record.id);
        let id = |name: &String, job: &Job| job.record.as_ref().map_or(name, |own| &own.id).clone();
        self.jobs
            .retain(|name, job| job.cgroup.is_some() || holding().any(|own| *own == id(name, job)));
        for new in holding() {
            if self.jobs.iter().all(|(name, job)| id(name, job) != *new) {
                self.jobs.insert(new.clone(), Job { ask_at: Some(now), ..Job::default() });
            }
        }
    }

    fn describe(
        &mut self,
        now: Duration,
        name: &str,
        record: Option<Record>,
        grant: Option<Result<Grant, Problem>>,
    ) {
        let problem = grant.clone().and_then(Result::err);
        let grant = grant.and_then(Result::ok);
        // A job that nobody attends to has ended if another has its GPU, or is the same under its SLUID.
        self.jobs.retain(|other, job| {
            let taken = |(new, old): (&Grant, &Grant)| {
                let meet = |a: &[usize], b: &[usize]| a.iter().any(|index| b.contains(index));
                meet(&new.whole, &old.whole)
                    || meet(&new.whole, &old.shared)
                    || meet(&new.shared, &old.whole)
            };
            let replaced = grant.as_ref().zip(job.grant.as_ref()).is_some_and(taken)
                || record.as_ref().is_some_and(|record| record.id == *other);
            let gone = other != name && job.cgroup != Some(true) && replaced;
            job.ended |= gone;
            !gone || job.cgroup.is_some()
        });
        let Some(job) = self.jobs.get_mut(name) else { return };
        // With `PrivateData`, the controller denies that other users' jobs exist.
        job.ended = record.as_ref().map_or(job.cgroup != Some(true), |own| !own.is_holding);
        job.problem = problem;
        job.record = record.or(job.record.take());
        job.grant = grant.or(job.grant.take());
        // Its name may have changed between our two requests, and a cgroup that has lost its
        // slurmstepd will not tell of the job's end.
        let in_doubt = job.grant.is_none() || (job.cgroup == Some(false) && job.was_attended);
        job.ask_at = (!job.ended && in_doubt).then(|| now + job.doubts.next(RARELY));
        if job.ended && job.cgroup.is_none() {
            self.jobs.remove(name);
        }
    }
}

#[cfg(test)]
mod tests;
