use super::*;

/// A tracker and a controller, second by second.
#[derive(Default)]
struct Rig {
    tracker: Tracker,
    now: Duration,
    cgroups: Cgroups,
    /// By name: the job's id, its GPU, and whether it is a batch job.
    running: BTreeMap<String, (String, usize, bool)>,
    contains_jobs: bool,
    down: bool,
    blind: bool,
}

impl Rig {
    fn new(contains_jobs: bool) -> Self {
        let mut rig = Self { tracker: Tracker::new("n".into()), contains_jobs, ..Self::default() };
        assert_eq!(rig.run(321).min(3), if contains_jobs { 1 } else { 3 });
        rig
    }

    fn allocate(&mut self, id: &str, gpu: usize, batch: bool) {
        self.running.insert(id.into(), (id.into(), gpu, batch));
    }

    fn start(&mut self, id: &str, gpu: usize, batch: bool) {
        self.allocate(id, gpu, batch);
        self.cgroups.insert(id.into(), true);
    }

    fn end(&mut self, id: &str) {
        self.running.remove(id);
        self.cgroups.remove(id);
    }

    fn record(&self, name: &str) -> Option<Record> {
        let (id, _, batch) = self.running.get(name)?.clone();
        let mut record = Record::default();
        (record.id, record.is_holding, record.batch_host) = (id, true, batch.then(|| "n".into()));
        Some(record)
    }

    /// Returns the number of questions.
    fn run(&mut self, seconds: u32) -> u32 {
        let mut questions = 0;
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            self.tracker.scanned(self.now, Some(&self.cgroups).filter(|_| !self.blind));
            while let Some(question) = self.tracker.question(self.now) {
                questions += 1;
                let job = |name: &str, grant| {
                    Answer::Job(name.into(), self.record(name).map(Box::new), grant)
                };
                let answer = match &question {
                    Question::Config => Answer::Config(Settings {
                        contains_jobs: self.contains_jobs,
                        ..Settings::default()
                    }),
                    Question::Node => Answer::Node(
                        self.running.keys().flat_map(|name| self.record(name)).collect(),
                    ),
                    Question::Job(name) => job(
                        name,
                        self.running
                            .get(name)
                            .map(|own| Ok(Grant { whole: vec![own.1], ..Grant::default() })),
                    ),
                    Question::StillRunning(name) => job(name, None),
                };
                self.tracker.answered(
                    self.now,
                    if self.down { Err(Problem::new("down", "")) } else { Ok(answer) },
                );
            }
        }
        questions
    }

    /// Each job's name, with a `?` unless its GPUs are known.
    fn jobs(&self) -> Vec<String> {
        let name = |(name, job): (&String, &Job)| {
            format!("{name}{}", job.grant.as_ref().map_or("?", |_| ""))
        };
        self.tracker.running().map(name).collect()
    }
}

#[test]
fn a_job_costs_one_question_and_a_node_at_rest_none() {
    let mut rig = Rig::new(true);
    assert_eq!(rig.run(3_600), 0);
    rig.start("1", 0, false);
    assert_eq!((rig.run(3), rig.jobs()), (1, vec!["1".into()]));
    assert_eq!(rig.run(3_600), 0);
    rig.end("1");
    assert_eq!((rig.run(1), rig.jobs()), (0, vec![]));
}

#[test]
fn a_controller_that_is_down_is_asked_ever_more_rarely_however_many_jobs_wait() {
    let mut rig = Rig::new(true);
    rig.start("1", 0, true);
    rig.run(3);
    rig.down = true;
    (2..100).for_each(|id| rig.start(&id.to_string(), id, true));
    assert!((15..35).contains(&rig.run(3_600)));
    assert_eq!(rig.jobs()[..2], ["1", "10?"]);
    (1..100).for_each(|id| rig.end(&id.to_string()));
    rig.run(1);
    assert!(rig.jobs().is_empty() && rig.tracker.problem.is_some());
    rig.down = false;
    assert_eq!((rig.run(301), rig.tracker.problem), (1, None));
}

#[test]
fn a_fleet_does_not_ask_in_step() {
    let moments = (0..1_000).map(|_| {
        let mut tracker = Tracker::default();
        tracker.scanned(Duration::ZERO, Some(&[("1".into(), true)].into()));
        tracker.jobs["1"].ask_at.unwrap().as_millis() / 100
    });
    assert_eq!(moments.collect::<std::collections::BTreeSet<_>>().len(), 20);
}

#[test]
fn without_contain_a_bare_salloc_is_found_and_outlives_its_steps() {
    let mut rig = Rig::new(false);
    rig.allocate("1", 0, false);
    assert_eq!((rig.run(300), rig.jobs()), (2, vec!["1".into()]));
    let mut questions = 0;
    for _ in 0..900 {
        rig.cgroups.insert("1".into(), true);
        questions += rig.run(2);
        rig.cgroups.clear();
        questions += rig.run(2);
        assert_eq!(rig.jobs(), ["1"]);
    }
    assert!(questions < 50, "{questions}");

    rig.end("1");
    rig.start("2", 0, false);
    rig.run(3);
    assert_eq!(rig.jobs(), ["2"]);
    rig.end("2");
    rig.run(3);
    assert!(rig.jobs().is_empty());
}

#[test]
fn a_job_without_a_cgroup_is_not_vouched_for_while_the_controller_is_down() {
    let mut rig = Rig::new(false);
    rig.allocate("1", 0, false);
    rig.run(330);
    rig.down = true;
    rig.run(330);
    assert!(rig.jobs().is_empty() && !rig.tracker.knows_every_job());
    rig.down = false;
    rig.run(301);
    assert_eq!(rig.jobs(), ["1"]);
}

#[test]
fn a_cgroup_that_outlives_its_job_holds_nothing_until_the_job_is_requeued() {
    let mut rig = Rig::new(true);
    rig.start("1", 0, true);
    rig.run(3);
    rig.end("1");
    rig.cgroups.insert("1".into(), false);
    assert_eq!((rig.run(3_600), rig.jobs()), (1, vec![]));
    rig.start("1", 3, true);
    rig.run(10);
    assert_eq!(rig.tracker.jobs["1"].grant.as_ref().unwrap().whole, [3]);
}

#[test]
fn a_job_that_the_controller_hides_is_unplaced_and_not_ended() {
    let mut rig = Rig::new(true);
    rig.cgroups.insert("1".into(), true);
    assert!(rig.run(3_600) < 35);
    assert_eq!(rig.jobs(), ["1?"]);
}

#[test]
fn a_job_is_listed_once_when_its_sluid_turns_up() {
    let mut rig = Rig::new(false);
    rig.allocate("1", 0, false);
    rig.run(330);
    rig.running.insert("sA".into(), ("1".into(), 0, false));
    rig.cgroups.insert("sA".into(), true);
    rig.run(1_000);
    assert_eq!(rig.jobs(), ["sA"]);
    let [job] = &super::super::allocations(&rig.tracker, "n").jobs[..] else { panic!() };
    assert_eq!((&*job.job.id, &job.aliases[..]), ("1", &["sA".into()][..]));
}

#[test]
fn ten_thousand_jobs_leave_nothing_behind() {
    let mut rig = Rig::new(false);
    for id in 0..10_000 {
        rig.start(&id.to_string(), 0, id % 2 == 0);
        rig.run(id % 4);
        rig.end(&id.to_string());
    }
    rig.run(330);
    assert!(rig.tracker.jobs.is_empty());
}

#[test]
fn a_job_whose_slurmstepd_has_died_is_asked_about_until_it_ends() {
    let mut rig = Rig::new(true);
    rig.start("1", 0, true);
    rig.run(3);
    rig.cgroups.insert("1".into(), false);
    rig.run(10);
    rig.running.clear();
    rig.run(30);
    assert!(rig.jobs().is_empty());
}

#[test]
fn where_the_tree_cannot_be_seen_the_node_lists_its_jobs() {
    let mut rig = Rig::new(true);
    rig.blind = true;
    rig.start("1", 0, true);
    rig.run(2);
    assert_eq!(rig.jobs(), ["1"]);
}
