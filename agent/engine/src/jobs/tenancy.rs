//! The jobs on one GPU or MIG instance, and how long each has done nothing there.
//!
//! A job that is alone has the GPU's own activity. Sharers are told apart by their processes'
//! utilization, which comes a second or two later. Activity that it does not explain may be
//! anyone's, and restarts every clock.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::job::{JobId, OwnedProcess};

use super::claims::{Claim, Claims};
use super::misuse::Stray;
use super::spend::IdleCredit;
use crate::activity::Activity;
use crate::idle::{IdleClock, Mark};

/// How far apart a GPU's activity and the list of processes that explains it may be.
const SLACK: Duration = Duration::from_millis(2500);

pub(super) struct Hold {
    pub(super) allocated: bool,
    pub(super) pids: Vec<u32>,
    pub(super) memory_bytes: Option<u64>,
    pub(super) utilization: Option<f64>,
    pub(super) stretch: Duration,
    /// Its utilization, and what it was doing, when anyone was last seen to work.
    pub(super) load: f64,
    role: Activity,
    pub(super) credit: IdleCredit,
    pub(super) stray: Option<(Stray, Duration)>,
}

#[derive(Default)]
pub(super) struct Tenancy {
    pub(super) holds: BTreeMap<JobId, Hold>,
    /// Whether it is known to be neither held nor in use.
    pub(super) is_free: bool,
    pub(super) shared_by_teams_since: Option<Duration>,
    pub(super) examined_at: Duration,
    /// `None` while the list of processes is stale.
    pub(super) listed_at: Option<Duration>,
    seen: Option<Mark>,
    /// Whether the last list had each process's utilization.
    readable: bool,
    worked_at: Option<Duration>,
    unexplained_since: Option<Duration>,
}

fn utilization(processes: &[&OwnedProcess]) -> Option<f64> {
    processes.iter().try_fold(0.0, |sum, own| Some(sum + own.utilization?))
}

impl Hold {
    fn new() -> Self {
        let (allocated, pids, memory_bytes, utilization, stretch, load, credit, stray) =
            Default::default();
        Self {
            allocated,
            pids,
            memory_bytes,
            utilization,
            stretch,
            load,
            role: Activity::Unknown,
            credit,
            stray,
        }
    }

    fn doubt(&mut self, clock: &IdleClock) {
        (self.role, self.load, self.stretch) =
            (Activity::Unknown, 0.0, self.stretch.min(clock.stretch));
    }
}

impl Tenancy {
    pub(super) fn is_shared(&self) -> bool {
        self.holds.len() > 1
    }

    /// Moves the clocks on by what the GPU has done since the last call.
    pub(super) fn advance(&mut self, now: Duration, clock: &IdleClock) {
        let mark = clock.mark;
        let before = self.seen.replace(mark).unwrap_or(mark);
        let busy = mark.active_at != before.active_at;
        let explained = self.worked_at.is_some_and(|at| now <= at + SLACK);
        let told_apart = self.is_shared() && self.readable;
        if busy && told_apart && !explained {
            self.unexplained_since.get_or_insert(now);
        }
        let overdue = self.unexplained_since.take_if(|since| now > *since + SLACK).is_some();
        for hold in self.holds.values_mut() {
            hold.stretch +=
                (mark.inactive + mark.active).saturating_sub(before.inactive + before.active);
            let may_be_its_own = !told_apart || (explained && hold.role == Activity::Active);
            if overdue || mark.blackouts != before.blackouts {
                hold.doubt(clock);
            } else if busy && may_be_its_own {
                hold.stretch = hold.stretch.min(clock.stretch);
            }
        }
    }

    /// `listed_at` is the time of the list of processes behind `claims`, if there is a fresh one.
    pub(super) fn admit(
        &mut self,
        claims: &Claims,
        listed_at: Option<Duration>,
        clock: &IdleClock,
        threshold: f64,
    ) {
        let was_shared = self.is_shared();
        let may_have_process =
            |hold: &Hold| listed_at.is_none() && !hold.pids.is_empty() && !hold.allocated;
        self.holds.retain(|job, hold| claims.jobs.contains_key(job) || may_have_process(hold));
        self.holds
            .values_mut()
            .for_each(|hold| (hold.memory_bytes, hold.utilization) = (None, None));
        for (job, Claim { allocated, processes }) in &claims.jobs {
            let hold = self.holds.entry(job.clone()).or_insert_with(Hold::new);
            hold.allocated = *allocated;
            if listed_at.is_some() {
                hold.pids.clear();
                hold.pids.extend(processes.iter().map(|own| own.pid));
                hold.memory_bytes =
                    processes.iter().try_fold(0_u64, |sum, own| sum.checked_add(own.memory_bytes?));
                hold.utilization = utilization(processes);
            }
        }
        let is_new = std::mem::replace(&mut self.listed_at, listed_at) != listed_at;
        let others = utilization(&claims.others);
        self.readable = listed_at.is_some()
            && others.is_some()
            && self.holds.values().all(|own| own.utilization.is_some());
        let others_work = others >= Some(threshold);
        if (was_shared || self.is_shared()) && (!self.readable || others_work) {
            self.holds.values_mut().for_each(|hold| hold.doubt(clock));
        } else if is_new && self.holds.values().any(|hold| hold.utilization >= Some(threshold)) {
            (self.worked_at, self.unexplained_since) = (listed_at, None);
            self.assign_roles(clock, threshold);
        }
    }

    fn assign_roles(&mut self, clock: &IdleClock, threshold: f64) {
        let works = |hold: &Hold| hold.utilization >= Some(threshold);
        // A job's work can leave its cgroup, as a container started through dockerd does.
        let stranger_works = self.holds.values().any(|hold| !hold.allocated && works(hold));
        for hold in self.holds.values_mut() {
            if works(hold) || (stranger_works && hold.allocated) {
                hold.doubt(clock);
            } else {
                hold.role = Activity::Inactive;
            }
            if works(hold) {
                hold.role = Activity::Active;
            }
            hold.load = hold.utilization.unwrap_or_default();
        }
    }

    /// What the job counts as doing while the GPU is active.
    pub(super) fn role(&self, hold: &Hold) -> Activity {
        if self.is_shared() { hold.role } else { Activity::Active }
    }

    pub(super) fn activity(&self, hold: &Hold, gpu: Activity) -> Activity {
        match gpu {
            _ if !hold.allocated && self.listed_at.is_none() => Activity::Unknown,
            Activity::Active if self.is_shared() && self.unexplained_since.is_some() => {
                Activity::Unknown
            }
            Activity::Active => self.role(hold),
            other => other,
        }
    }

    /// `whole` is the GPU's own. Sharers' add up to no more than one.
    pub(super) fn utilization(&self, hold: &Hold, whole: Option<f64>) -> Option<f64> {
        let sum: f64 = self.holds.values().filter_map(|own| own.utilization).sum();
        match hold.utilization {
            _ if !self.is_shared() => whole,
            Some(own) if self.readable => Some(own / sum.max(1.0)),
            _ => whole.filter(|&whole| whole == 0.0),
        }
    }
}
