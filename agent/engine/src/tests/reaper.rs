//! The reaper, with a scheduler that answers at once. Jobs are idle after 60 s and have 30 s of grace.

use gpuwarden_model::incident::ActionRecord;
use gpuwarden_model::reaper::{JobReview, OtherNodes, ReaperObstacle, ReaperTask};

use super::*;

struct Court {
    rig: Rig,
    review: JobReview,
    /// What comes of a warning, and of an ending.
    outcomes: [ReaperReply; 2],
    tasks: Vec<ReaperTask>,
    actions: Vec<ActionRecord>,
}

impl Court {
    fn new(settings: &str) -> Self {
        let mut rig = Rig::new();
        let mode = if settings.contains("reaper.mode") { "" } else { "reaper.mode = 'enforce'" };
        rig.configure(&format!("reaper.grace = '30s'\n{mode}\n{settings}"))
            .allocate(&[("a1", &[0])]);
        let review =
            JobReview { running_for: Some(Duration::from_hours(9)), ..JobReview::default() };
        Self {
            rig,
            review,
            outcomes: [ReaperReply::Done, ReaperReply::Done],
            tasks: Vec::new(),
            actions: Vec::new(),
        }
    }

    /// What is recorded within that long.
    fn run(&mut self, seconds: u32) -> Vec<String> {
        let known = self.actions.len();
        for _ in 0..2 * seconds {
            self.rig.run(0.5);
            for ReaperRequest { job, task, .. } in self.rig.engine.take_reaper_requests() {
                self.tasks.push(task.clone());
                let answer = match task {
                    ReaperTask::Review => ReaperReply::Reviewed(self.review.clone().into()),
                    ReaperTask::Warn(_) => self.outcomes[0].clone(),
                    ReaperTask::End { .. } => self.outcomes[1].clone(),
                    ReaperTask::Withdraw(_) => continue,
                };
                self.rig.engine.apply(Input::ReaperReply(job, answer));
            }
            for record in self.rig.engine.take_records() {
                self.actions.extend(if let AuditRecord::Action(own) = record {
                    Some(own)
                } else {
                    None
                });
            }
        }
        self.actions[known..].iter().map(|own| format!("{} {}", own.action, own.outcome)).collect()
    }

    fn warned() -> Self {
        let mut court = Self::new("");
        assert_eq!(court.run(65), ["warn done"]);
        court
    }

    fn work(&mut self) {
        self.rig.set(0, Signal::Utilization, 0.5).run(0.1);
        self.rig.set(0, Signal::Utilization, 0.0).run(0.4);
    }
}

#[test]
fn an_idle_job_is_warned_and_ended_once_and_what_that_recovers_is_counted() {
    let mut court = Court::new("");
    court.review.time_left = Some(Duration::from_hours(2));
    assert_eq!([court.run(59), court.run(4), court.run(27)], [&[][..], &["warn done"], &[]]);
    assert_near([job(&court.rig.run(0.0), "a1").reap_deadline.unwrap() - EPOCH], [92.0]);
    assert_eq!([court.run(5), court.run(200)], [&["end done"][..], &[]]);
    assert!(matches!(court.tasks[..], [.., ReaperTask::Review, ReaperTask::End { .. }]));
    assert_eq!(court.actions[1].job.as_ref().unwrap().recovered_gpu_hours, Some(2.0));
    assert_eq!(court.rig.engine.take_ledger_update().closed[0].amounts.recovered_seconds, 7_200.0);
}

#[test]
fn a_dry_run_only_reads_and_its_warning_does_not_count_once_the_reaper_is_enforced() {
    let mut court = Court::new("reaper.mode = 'dry_run'");
    assert_eq!(court.run(200), ["warn recorded", "end recorded"]);
    court.work();
    assert_eq!(court.run(85), ["warn recorded"]);
    assert!(court.tasks.iter().all(|own| *own == ReaperTask::Review));
    court.rig.configure("reaper = { mode = 'enforce', grace = '30s' }");
    assert_eq!(
        [court.run(29), court.run(5)],
        [&["withdraw recorded", "warn done"][..], &["end done"]]
    );

    let mut court = Court::new("reaper.mode = 'off'");
    assert_eq!((court.run(200).len(), court.tasks.len()), (0, 0));
}

#[test]
fn one_sample_of_work_at_any_moment_before_the_ending_saves_the_job() {
    for seconds in [59, 60, 61, 75, 90, 91] {
        let mut court = Court::new("");
        court.run(seconds);
        court.work();
        assert!(!court.run(59).contains(&"end done".into()), "{seconds}");
        assert!(job(&court.rig.run(0.0), "a1").reap_deadline.is_none());
        assert_eq!(court.run(40), ["warn done", "end done"]);
    }
}

#[test]
fn unknown_time_stops_the_grace() {
    let mut court = Court::warned();
    court.rig.hung[0] = true;
    assert_eq!(court.run(100), NONE);
    court.rig.hung[0] = false;
    assert_eq!([court.run(20), court.run(15)], [&[][..], &["end done"]]);
}

#[test]
fn a_limit_that_is_asked_for_after_the_warning_holds_as_far_as_it_is_allowed() {
    for (asked, limit) in [
        ("x gpuwarden:idle-after=3m y", 180),
        ("gpuwarden:idle-after=9h", 300),
        ("gpuwarden:idle-after=3", 300),
    ] {
        let mut court = Court::new("reaper.max_idle_after = '5m'");
        court.run(89);
        court.review.details.comment = Some(asked.into());
        assert_eq!(
            [court.run(limit - 90), court.run(40)],
            [&["withdraw done"][..], &["warn done", "end done"]]
        );
        assert_eq!(
            court.rig.engine.take_ledger_update().open[1].idle_limit_seconds,
            Some(limit.into())
        );
    }
}

#[test]
fn what_the_scheduler_says_at_the_deadline_can_still_save_the_job() {
    type Change = fn(&mut JobReview);
    let changes: [(Change, &[&str]); 6] = [
        (|own| own.running_for = None, &["withdraw done", "warn skipped"]),
        (|own| own.running_for = Some(Duration::from_secs(5)), &["withdraw done"]),
        (
            |own| {
                own.other_nodes =
                    Some(OtherNodes { idle_for: Duration::from_secs(5), age: Duration::ZERO })
            },
            &["withdraw done", "warn skipped"],
        ),
        (|own| own.obstacle = Some(ReaperObstacle::Unknown(String::new())), &["end blocked"]),
        (
            |own| own.obstacle = Some(ReaperObstacle::Spared(String::new())),
            &["withdraw done", "warn skipped"],
        ),
        (|own| own.details.qos = Some("vip".into()), &["withdraw done", "warn skipped"]),
    ];
    for (change, expected) in changes {
        let mut court = Court::new("reaper.exempt.qos = ['VIP']");
        court.run(89);
        change(&mut court.review);
        assert_eq!(court.run(300), expected);
        assert!(court.tasks.len() < 40, "{:?}", court.tasks);
    }
}

#[test]
fn no_grace_runs_until_a_warning_has_gone_out_and_a_refused_ending_is_tried_again() {
    let mut court = Court::new("");
    court.outcomes = [ReaperReply::Failed(String::new()), ReaperReply::Blocked(String::new())];
    assert_eq!(court.run(200), ["warn failed"]);
    court.outcomes[0] = ReaperReply::Done;
    assert_eq!([court.run(29), court.run(100)], [["warn done"], ["end blocked"]]);
    court.outcomes[1] = ReaperReply::Done;
    assert_eq!(court.run(15), ["end done"]);
}

#[test]
fn the_hours_endings_are_limited_also_across_a_restart() {
    let mut court = Court::new("reaper.max_per_hour = 1");
    court.rig.allocate(&[("a1", &[0]), ("b1", &[1])]);
    assert_eq!(court.run(100), ["warn done", "warn done", "end blocked", "end done"]);
    court.rig.restart(3_400.0, "boot").allocate(&[("b1", &[1])]);
    assert_eq!([court.run(180), court.run(30)], [&["warn done", "end blocked"][..], &["end done"]]);
}

#[test]
fn exempt_jobs_and_those_that_no_scheduler_has_placed_are_never_asked_about() {
    let mut court = Court::new("reaper.exempt.teams = ['a']");
    court.rig.jobs[1] = vec!["stray"];
    assert_eq!((court.run(200), court.tasks.len()), (vec!["warn skipped".into()], 0));
    let mut court = Court::new("");
    court.rig.report(AllocationSource::Folder, Coverage::Complete, &[("a1", &[0])]);
    assert_eq!((court.run(200).len(), court.tasks.len()), (0, 0));
}

#[test]
fn another_node_must_have_been_seen_idle_after_the_deadline() {
    let mut court = Court::new("");
    court.review.other_nodes =
        Some(OtherNodes { idle_for: Duration::from_hours(1), age: Duration::from_secs(20) });
    assert_eq!([court.run(110), court.run(5)], [["warn done"], ["end done"]]);
}

#[test]
fn endings_that_keep_failing_leave_room_for_others() {
    let mut court = Court::new("reaper.max_per_hour = 2");
    court.outcomes[1] = ReaperReply::Failed(String::new());
    assert_eq!(court.run(200), ["warn done", "end failed"]);
    assert_eq!(court.rig.engine.reaper.desk.ended_at.len(), 1);
}

#[test]
fn a_team_beyond_those_that_have_series_keeps_its_name_and_its_exemption() {
    let mut court = Court::new("reaper.exempt.teams = ['z']");
    for team in ('\u{100}'..).take(500) {
        court.rig.details.team_label = Some(team.into());
        court.rig.allocate(&[("b1", &[1])]).run(0.1);
    }
    court.rig.details.team_label = None;
    court.rig.allocate(&[("z1", &[0])]);
    assert_eq!(court.run(100), ["warn skipped"]);
    assert!(court.rig.run(0.0).teams.iter().all(|team| &*team.name != "z"));
}
