//! Runs a tracker against a made-up controller and cgroup tree, second by second.

use super::*;
use crate::slurm::tree::{CgroupState, JobCgroups};

#[derive(Clone, Copy, PartialEq)]
enum JobKind {
    Batch,
    Interactive,
}

struct ControllerJob {
    id: String,
    gpu: usize,
    kind: JobKind,
}

#[derive(Default)]
struct Cluster {
    tracker: Tracker,
    now: Duration,
    cgroups: JobCgroups,
    /// By id or SLUID.
    running: BTreeMap<String, ControllerJob>,
    settings: SlurmSettings,
    is_controller_down: bool,
    is_tree_hidden: bool,
    frozen: BTreeSet<String>,
    /// Of every job.
    state: &'static str,
    listings: u32,
}

impl Cluster {
    /// With `PrologFlags=Contain`, and past its first queries.
    fn with_contain() -> Self {
        let mut cluster = Self { tracker: Tracker::new("n".into()), ..Self::default() };
        cluster.settings.contains_jobs = true;
        assert_eq!(cluster.run(321), 1);
        cluster
    }

    fn without_contain() -> Self {
        let mut cluster = Self { tracker: Tracker::new("n".into()), ..Self::default() };
        assert!(cluster.run(321) >= 3);
        cluster
    }

    fn allocate(&mut self, id: &str, gpu: usize, kind: JobKind) {
        self.running.insert(id.into(), ControllerJob { id: id.into(), gpu, kind });
    }

    fn start(&mut self, id: &str, gpu: usize, kind: JobKind) {
        self.allocate(id, gpu, kind);
        self.cgroups.insert(id.into(), CgroupState::WithStepd);
    }

    fn end(&mut self, id: &str) {
        self.running.remove(id);
        self.cgroups.remove(id);
    }

    fn record(&self, name: &str) -> Option<JobRecord> {
        let job = self.running.get(name)?;
        let mut record = JobRecord::default();
        record.id = job.id.clone();
        record.is_holding = true;
        record.state = self.state.into();
        record.batch_host = (job.kind == JobKind::Batch).then(|| "n".into());
        Some(record)
    }

    fn reply(&self, query: ControllerQuery) -> Result<ControllerReply, Problem> {
        if self.is_controller_down {
            return Err(Problem::new("down", ""));
        }
        Ok(match query {
            ControllerQuery::Settings => ControllerReply::Settings(self.settings),
            ControllerQuery::GpusInUse => {
                let whole = self.running.values().map(|job| job.gpu).collect();
                ControllerReply::GpusInUse(Some(Grant { whole, ..Grant::default() }))
            }
            ControllerQuery::JobsOnNode => {
                let records = self.running.keys().filter_map(|name| self.record(name));
                ControllerReply::JobsOnNode(records.collect())
            }
            ControllerQuery::Job(JobLookup { name, .. }) => {
                let grant = self.running.get(&name).map_or(GrantReply::NotAsked, |job| {
                    GrantReply::Known(Grant { whole: vec![job.gpu], ..Grant::default() })
                });
                ControllerReply::Job { record: self.record(&name).map(Box::new), name, grant }
            }
            ControllerQuery::StillRunning(name) => {
                let record = self.record(&name).map(Box::new);
                ControllerReply::Job { record, name, grant: GrantReply::NotAsked }
            }
        })
    }

    /// Returns the number of queries.
    fn run(&mut self, seconds: u32) -> u32 {
        let mut queries = 0;
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            let scan = TreeScan { jobs: self.cgroups.clone(), frozen: self.frozen.clone() };
            self.tracker.scanned(self.now, (!self.is_tree_hidden).then_some(scan));
            while let Some(query) = self.tracker.next_query(self.now) {
                queries += 1;
                self.listings += u32::from(query == ControllerQuery::JobsOnNode);
                self.tracker.answered(self.now, self.reply(query));
            }
        }
        queries
    }

    /// Each job's name, with a `?` unless its GPUs are known.
    fn jobs(&self) -> Vec<String> {
        let describe = |(name, job): (&String, &TrackedJob)| match job.grant {
            Some(_) => name.clone(),
            None => format!("{name}?"),
        };
        self.tracker.running().map(describe).collect()
    }
}

#[test]
fn a_job_costs_one_query_and_a_node_at_rest_none() {
    let mut cluster = Cluster::with_contain();
    assert_eq!(cluster.run(3_600), 0);
    cluster.start("1", 0, JobKind::Interactive);
    assert_eq!(cluster.run(3), 1);
    assert_eq!(cluster.jobs(), ["1"]);
    assert_eq!(cluster.run(3_600), 0);
    cluster.end("1");
    assert_eq!(cluster.run(1), 0);
    assert!(cluster.jobs().is_empty());
}

#[test]
fn a_controller_that_is_down_is_asked_ever_more_rarely_however_many_jobs_wait() {
    let mut cluster = Cluster::with_contain();
    cluster.start("1", 0, JobKind::Batch);
    cluster.run(3);
    cluster.is_controller_down = true;
    for id in 2..100 {
        cluster.start(&id.to_string(), id, JobKind::Batch);
    }
    assert!((15..35).contains(&cluster.run(3_600)));
    assert_eq!(cluster.jobs()[..2], ["1", "10?"]);
    for id in 1..100 {
        cluster.end(&id.to_string());
    }
    cluster.run(1);
    assert!(cluster.jobs().is_empty() && cluster.tracker.problem.is_some());
    cluster.is_controller_down = false;
    assert_eq!(cluster.run(301), 1);
    assert_eq!(cluster.tracker.problem, None);
}

#[test]
fn a_fleet_does_not_ask_in_step() {
    let tenths_of_seconds = (0..1_000).map(|_| {
        let mut tracker = Tracker::default();
        let jobs = [("1".into(), CgroupState::WithStepd)].into();
        tracker.scanned(Duration::ZERO, Some(TreeScan { jobs, ..TreeScan::default() }));
        tracker.jobs["1"].ask_at.unwrap().as_millis() / 100
    });
    assert_eq!(tenths_of_seconds.collect::<std::collections::BTreeSet<_>>().len(), 20);
}

#[test]
fn without_contain_a_bare_salloc_is_found_and_outlives_its_steps() {
    let mut cluster = Cluster::without_contain();
    cluster.allocate("1", 0, JobKind::Interactive);
    assert_eq!(cluster.run(300), 3);
    assert_eq!(cluster.jobs(), ["1"]);
    let mut queries = 0;
    for _ in 0..900 {
        cluster.cgroups.insert("1".into(), CgroupState::WithStepd);
        queries += cluster.run(2);
        cluster.cgroups.clear();
        queries += cluster.run(2);
        assert_eq!(cluster.jobs(), ["1"]);
    }
    assert!(queries < 50, "{queries}");

    cluster.end("1");
    cluster.start("2", 0, JobKind::Interactive);
    cluster.run(3);
    assert_eq!(cluster.jobs(), ["2"]);
    cluster.end("2");
    cluster.run(3);
    assert!(cluster.jobs().is_empty());
}

#[test]
fn a_job_without_a_cgroup_is_not_listed_while_the_controller_is_down() {
    let mut cluster = Cluster::without_contain();
    cluster.allocate("1", 0, JobKind::Interactive);
    cluster.run(330);
    cluster.is_controller_down = true;
    cluster.run(330);
    assert!(cluster.jobs().is_empty() && !cluster.tracker.knows_every_job());
    cluster.is_controller_down = false;
    cluster.run(301);
    assert_eq!(cluster.jobs(), ["1"]);
}

#[test]
fn a_cgroup_that_outlives_its_job_holds_nothing_until_the_job_is_requeued() {
    let mut cluster = Cluster::with_contain();
    cluster.start("1", 0, JobKind::Batch);
    cluster.run(3);
    cluster.end("1");
    cluster.cgroups.insert("1".into(), CgroupState::WithoutStepd);
    assert_eq!(cluster.run(3_600), 1);
    assert!(cluster.jobs().is_empty());
    cluster.start("1", 3, JobKind::Batch);
    cluster.run(10);
    assert_eq!(cluster.tracker.jobs["1"].grant.as_ref().unwrap().whole, [3]);
}

#[test]
fn a_job_that_the_controller_hides_is_unplaced_and_not_ended() {
    let mut cluster = Cluster::with_contain();
    cluster.cgroups.insert("1".into(), CgroupState::WithStepd);
    assert!(cluster.run(3_600) < 35);
    assert_eq!(cluster.jobs(), ["1?"]);
}

#[test]
fn a_job_is_listed_once_when_its_sluid_turns_up() {
    let mut cluster = Cluster::without_contain();
    cluster.allocate("1", 0, JobKind::Interactive);
    cluster.run(330);
    cluster
        .running
        .insert("sA".into(), ControllerJob { id: "1".into(), gpu: 0, kind: JobKind::Interactive });
    cluster.cgroups.insert("sA".into(), CgroupState::WithStepd);
    cluster.run(1_000);
    assert_eq!(cluster.jobs(), ["sA"]);
    let [job] = &cluster.tracker.allocations().jobs[..] else { panic!() };
    assert_eq!((&*job.job.id, &job.aliases[..]), ("1", &["sA".into()][..]));
}

#[test]
fn ten_thousand_jobs_leave_nothing_behind() {
    let mut cluster = Cluster::without_contain();
    for id in 0..10_000 {
        let kind = if id % 2 == 0 { JobKind::Batch } else { JobKind::Interactive };
        cluster.start(&id.to_string(), 0, kind);
        cluster.run(id % 4);
        cluster.end(&id.to_string());
    }
    cluster.run(330);
    assert!(cluster.tracker.jobs.is_empty());
}

#[test]
fn a_job_whose_slurmstepd_has_died_is_asked_about_until_it_ends() {
    let mut cluster = Cluster::with_contain();
    cluster.start("1", 0, JobKind::Batch);
    cluster.run(3);
    cluster.cgroups.insert("1".into(), CgroupState::WithoutStepd);
    cluster.run(10);
    cluster.running.clear();
    cluster.run(30);
    assert!(cluster.jobs().is_empty());
}

#[test]
fn where_the_tree_cannot_be_seen_the_node_lists_its_jobs() {
    let mut cluster = Cluster::with_contain();
    cluster.is_tree_hidden = true;
    cluster.start("1", 0, JobKind::Batch);
    cluster.run(2);
    assert_eq!(cluster.jobs(), ["1"]);
}

#[test]
fn without_contain_jobs_are_listed_only_while_a_gpu_has_no_known_holder() {
    let mut cluster = Cluster::without_contain();
    cluster.start("1", 0, JobKind::Batch);
    cluster.allocate("2", 1, JobKind::Interactive);
    cluster.run(3_600);
    assert_eq!(cluster.jobs(), ["1", "2"]);
    cluster.end("2");
    cluster.run(3_600);
    assert_eq!(cluster.jobs(), ["1"]);
    assert_eq!(cluster.listings, 1);
}

/// Whether a job counts as suspended once its cgroup has frozen, and once it has thawed again.
fn suspension_in(state: &'static str) -> [bool; 2] {
    let mut cluster = Cluster::with_contain();
    cluster.start("1", 0, JobKind::Batch);
    cluster.run(3);
    cluster.state = state;
    cluster.frozen.insert("1".into());
    assert_eq!(cluster.run(600), 1);
    let while_frozen = cluster.tracker.allocations().jobs[0].is_suspended;

    cluster.frozen.clear();
    assert_eq!(cluster.run(600), 0);
    [while_frozen, cluster.tracker.allocations().jobs[0].is_suspended]
}

#[test]
fn a_frozen_job_is_suspended_only_if_the_controller_says_so() {
    assert_eq!(suspension_in("SUSPENDED"), [true, false]);
    assert_eq!(suspension_in("STOPPED"), [false, false]);
}
