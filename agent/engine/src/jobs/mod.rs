//! Which jobs hold which GPUs, whether they are idle, and what each has used.

mod billing;
mod bills;
mod books;
mod claims;
mod describe;
mod downtime;
mod job;
mod misuse;
mod phases;
mod spend;
mod tenancy;

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_config::{Config, NodeLabels, SchedulerName, SourceName};
use gpuwarden_model::allocation::{AllocationSource, Allocations, Coverage, Problem};
use gpuwarden_model::job::{JobId, SchedulerKind, UNTAGGED};
use gpuwarden_model::xid::XidClass;
use gpuwarden_sampler::Signal;

pub(super) use self::billing::Carried;
use self::bills::Bills;
pub use self::bills::JobTotals;
use self::books::Books;
use self::claims::Placements;
use self::downtime::Downtime;
pub(super) use self::downtime::Handover;
use self::job::Job;
pub use self::phases::PhaseMark;
pub(super) use self::spend::IdleCredit;
pub use self::spend::{GpuTime, GpuUsage};
use self::tenancy::Tenancy;
use super::gpus::Gpus;
use super::idle::MAX_UNKNOWN;
use super::ledger::Ledger;
use super::restored_inactivity::Stretches;
use super::{FlagChange, GpuSnapshot, JobSnapshot, Severity};

#[derive(Default)]
pub(super) struct Jobs {
    placements: Placements,
    /// By key. A divided board has none of its own.
    tenancies: BTreeMap<String, Tenancy>,
    /// By UUID.
    boards: BTreeMap<String, Books>,
    running: BTreeMap<JobId, Job>,
    bills: Bills,
    marks: phases::Waiting,
    pub(super) ledger: Ledger,
    /// Until its jobs are seen again.
    pub(super) carried: Carried,
    pub(super) downtime: Downtime,
}

/// What a step of the engine has to go on.
pub(super) struct Moment<'a> {
    pub(super) now: Duration,
    /// The same in Unix seconds.
    pub(super) time: f64,
    /// The node's, once they are known.
    pub(super) labels: Option<&'a NodeLabels>,
    pub(super) gpus: &'a Gpus,
    /// The number of GPUs that the driver lists.
    pub(super) listed: u32,
    /// The index of every GPU that could be running anything, answering or not.
    pub(super) working: &'a [u32],
    pub(super) config: &'a Config,
    pub(super) is_cordoned: bool,
}

/// Of a job, or of its hold on the GPU with that key.
fn stored_name(job: &JobId, key: Option<&str>) -> String {
    let hold = key.map(|key| format!(" on {key}")).unwrap_or_default();
    format!("{}/{}{hold}", job.scheduler.as_str(), job.id)
}

impl Jobs {
    pub(super) fn allocate(&mut self, allocations: Allocations) {
        self.placements.allocations = allocations;
    }

    pub(super) fn mark(&mut self, now: Duration, mark: PhaseMark) {
        self.marks.add(now, mark);
    }

    /// With what is wrong there.
    pub(super) fn source(&self) -> Option<(AllocationSource, Option<Problem>)> {
        let Placements { allocations, mismatch, .. } = &self.placements;
        Some((allocations.source?, allocations.problem.clone().or(mismatch.clone())))
    }

    /// A Slurm job's process can be seen a few seconds before Slurm itself is detected.
    pub(super) fn hides_jobs(&self, config: &Config) -> bool {
        let allocations = &self.placements.allocations;
        let awaits_slurm = allocations.source.is_none()
            && config.owners.scheduler == SchedulerName::Auto
            && config.sampling.source != SourceName::Sim
            && self.running.keys().any(|job| job.scheduler == SchedulerKind::Slurm);
        allocations.hides_jobs || awaits_slurm
    }

    /// A board or an instance has gone, and another may come with its key.
    pub(super) fn forget(&mut self, key: &str) {
        self.tenancies.remove(key);
        self.boards.values_mut().for_each(|books| books.forget(key));
    }

    /// Settles the time since the last step with those who held the GPUs then, and finds out who
    /// does now. Adds what it finds to `boards`.
    pub(super) fn step(
        &mut self,
        moment: &Moment,
        boards: &mut [GpuSnapshot],
        stretches: &mut Stretches,
        events: &mut Vec<FlagChange>,
    ) -> Vec<JobSnapshot> {
        self.placements.place(&moment.gpus.inventory(
            moment.listed,
            moment.now,
            &moment.config.sampling,
        ));
        let mut boards: Vec<_> = boards.iter_mut().filter(|board| !board.key.is_empty()).collect();
        for board in &mut boards {
            self.settle(moment, board);
            self.admit(moment, board);
        }
        self.tenancies
            .retain(|key, _| moment.gpus.all.get(key).is_some_and(|own| own.instances.is_empty()));
        (self.boards.extract_if(.., |key, _| !moment.gpus.all.contains_key(key)))
            .for_each(|(_, mut books)| books.close(&mut self.ledger));
        if moment.now > MAX_UNKNOWN {
            self.carried = Carried::default();
        }
        self.follow_jobs(moment);
        self.marks.deliver(moment.now, &mut self.running);
        self.resume_clocks(moment, stretches);
        for board in &mut boards {
            self.find_misuse(moment, board);
            self.count_xids(board);
        }
        let jobs = self.describe(moment, &boards, events);
        self.account_for_downtime(moment, &boards);
        jobs
    }

    fn admit(&mut self, moment: &Moment, board: &mut GpuSnapshot) {
        let is_critical = board.anomalies.iter().any(|own| own.severity == Severity::Critical);
        if board.instances.is_empty() {
            return self.admit_to_part(moment, board, is_critical);
        }
        board.instances.iter_mut().for_each(|own| self.admit_to_part(moment, own, is_critical));
        let each = || board.instances.iter().map(|own| own.allocated);
        board.allocated = each().find(|&own| own == Some(true)).or_else(|| each().min()).flatten();
    }

    fn admit_to_part(
        &mut self,
        &Moment { now, gpus, config, .. }: &Moment,
        part: &mut GpuSnapshot,
        is_critical: bool,
    ) {
        let Some(gpu) = gpus.all.get(&part.key) else { return };
        let placements = &self.placements;
        let name = |cgroup: &JobId| {
            let mut remembered = self.running.values().filter_map(|job| job.allocation.as_ref());
            let allocation =
                placements.of(cgroup).or_else(|| remembered.find(|own| own.is_called(cgroup)));
            allocation.map_or(cgroup, |own| &own.job).clone()
        };
        let claims =
            placements.claims(&part.key, part.processes.as_deref().unwrap_or_default(), name);
        let listed_at = part.processes.as_ref().and(gpu.processes.as_ref()).map(|&(at, _)| at);
        let tenancy = self.tenancies.entry(part.key.clone()).or_default();
        tenancy.admit(&claims, listed_at, &gpu.idle_clock, config.idle.threshold);
        for (id, claim) in &claims.jobs {
            let job = self.running.entry(id.clone()).or_insert_with(|| {
                let study = self.carried.studies.remove(&stored_name(id, None));
                let mut job = Job::new(self.bills.open(id), study.unwrap_or_default(), now);
                job.phases = self.carried.phases.remove(&stored_name(id, None)).unwrap_or_default();
                job
            });
            job.seen_at = now;
            job.phases.has_started |= !claim.processes.is_empty();
            for process in &claim.processes {
                job.bill.learn_user_from(&process.owner);
            }
        }

        // Nothing can run on a board that is in MIG mode and has no instance.
        let is_listed = listed_at.is_some()
            || part.readings.value(Signal::MigMode) == Some(1.0) && part.idleness.is_some();
        let coverage = placements.allocations.coverage;
        let is_given = |hold: &tenancy::Hold| hold.allocated || coverage == Coverage::Processes;
        let knows_holders = match coverage {
            Coverage::Processes => is_listed,
            Coverage::Partial => false,
            Coverage::Complete => placements.unplaced.is_empty(),
        };
        part.allocated = if tenancy.holds.values().any(is_given) {
            Some(true)
        } else {
            knows_holders.then_some(false)
        };
        tenancy.is_free = knows_holders && (is_listed || part.idleness.is_some() || is_critical);
    }

    /// Ends the jobs that hold nothing, and brings the others' names up to date.
    fn follow_jobs(&mut self, &Moment { now, config, .. }: &Moment) {
        // No list will ever end a job whose GPUs have all gone dark.
        for tenancy in self.tenancies.values_mut() {
            tenancy.holds.retain(|id, _| {
                self.running.get(id).is_some_and(|job| now <= job.seen_at + MAX_UNKNOWN)
            });
        }
        for (id, job) in &mut self.running {
            let is_held =
                |key: &str| self.tenancies.get(key).is_some_and(|own| own.holds.contains_key(id));
            job.let_go(is_held, now, config, &mut self.ledger);
        }
        let has_ended = |id: &JobId, _: &mut Job| {
            self.tenancies.values().all(|own| !own.holds.contains_key(id))
        };
        self.running.extract_if(.., has_ended).for_each(|(_, job)| self.bills.close(now, job.bill));
        for (id, Job { bill, allocation, .. }) in &mut self.running {
            *allocation = self.placements.of(id).cloned().or(allocation.take());
            let details = allocation.as_ref().map(|own| own.details.clone()).unwrap_or_default();
            if let Some(user) = &details.user {
                bill.set_user(user, details.uid);
            }
            let team = config.owners.teams.of(bill.user.as_deref(), &details);
            if *bill.team != *team {
                (bill.team, bill.counted_for) = (team.into(), self.bills.team(team));
            }
        }
    }

    /// A job's clock goes on after a restart once every GPU of its own has been read again.
    fn resume_clocks(&mut self, &Moment { now, gpus, .. }: &Moment, stretches: &mut Stretches) {
        for (id, job) in &mut self.running {
            let clocks = self
                .tenancies
                .iter()
                .filter(|(_, own)| own.holds.contains_key(id))
                .filter_map(|(key, _)| Some(&gpus.all.get(key)?.idle_clock));
            let Some(least) =
                clocks.map(|clock| clock.has_begun().then_some(clock.stretch)).min().flatten()
            else {
                continue;
            };
            if let Some(saved) = stretches.take(|| stored_name(id, None), now) {
                job.stretch = saved.min(least);
                self.tenancies
                    .values_mut()
                    .filter_map(|own| own.holds.get_mut(id))
                    .for_each(|hold| hold.stretch = job.stretch);
            }
            for (key, tenancy) in &mut self.tenancies {
                let name = || stored_name(id, Some(key));
                let Some(hold) = tenancy.holds.get_mut(id) else { continue };
                let Some(saved) = stretches.take(name, now) else { continue };
                let uncredited = self.carried.uncredited.remove(&name());
                if gpus.all.get(key).is_some_and(|gpu| gpu.idle_clock.stretch >= saved) {
                    hold.stretch = saved;
                    job.lines
                        .entry(key.clone())
                        .or_default()
                        .resume(saved, uncredited.unwrap_or_default());
                }
            }
        }
    }

    pub(super) fn stretches(&self) -> impl Iterator<Item = (String, Duration)> {
        let of_holds = self.tenancies.iter().flat_map(|(key, tenancy)| {
            tenancy.holds.iter().map(|(id, hold)| (stored_name(id, Some(key)), hold.stretch))
        });
        self.running.iter().map(|(id, job)| (stored_name(id, None), job.stretch)).chain(of_holds)
    }

    /// For the ledger.
    pub(super) fn note_limit(&mut self, job: &JobId, chosen: Option<Duration>) {
        self.running.get_mut(job).into_iter().for_each(|job| job.chosen_limit = chosen);
    }

    /// An application's Xid is that of the process that the log names, or else of a GPU's only job.
    fn count_xids(&mut self, board: &GpuSnapshot) {
        let counted = &mut self.boards.entry(board.key.clone()).or_default().xids;
        for own in board.xids.iter().filter(|own| own.class == XidClass::Application) {
            let new = own.count.saturating_sub(counted.insert(own.code, own.count).unwrap_or(0));
            let holds: Vec<_> = board
                .parts()
                .iter()
                .filter_map(|part| self.tenancies.get(&part.key))
                .flat_map(|own| &own.holds)
                .collect();
            let named =
                holds.iter().find(|(_, hold)| own.pid.is_some_and(|pid| hold.pids.contains(&pid)));
            if let Some((id, _)) =
                named.or(holds.first().filter(|_| holds.len() == 1)).filter(|_| new > 0)
                && let Some(job) = self.running.get_mut(id)
            {
                *job.bill.xids.entry(own.code).or_default() += new;
            }
        }
    }

    fn find_misuse(&mut self, &Moment { now, config, .. }: &Moment, board: &mut GpuSnapshot) {
        let mut found = BTreeMap::new();
        for part in board.parts() {
            let Some(tenancy) = self.tenancies.get_mut(&part.key) else { continue };
            let team = |job: &JobId| self.running.get(job).map_or(UNTAGGED, |job| &*job.bill.team);
            misuse::examine(now, tenancy, &self.placements, team, &config.health, &mut found);
        }
        board.misuse = found;
    }
}
