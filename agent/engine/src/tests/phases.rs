//! What jobs say that they are doing.

use gpuwarden_model::ledger::add_to_phase;

use super::*;

impl Rig {
    fn mark(&mut self, id: &str, name: &str) -> &mut Self {
        let job = JobId::new(SchedulerKind::Slurm, id);
        self.engine.apply(Input::Phase(PhaseMark { job, user: None, name: name.into() }));
        self
    }

    fn inactive_by_phase(&mut self, id: &str) -> BTreeMap<String, f64> {
        let mut sums = BTreeMap::new();
        for row in self.ledger().iter().filter(|row| row.job_id.as_deref() == Some(id)) {
            for (name, &seconds) in &row.inactive_seconds_by_phase {
                add_to_phase(&mut sums, name, seconds);
            }
        }
        sums
    }
}

#[test]
fn startup_ends_with_the_first_process_and_a_phase_outlasts_a_restart() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0]), ("b1", &[1])]).run(10.0);
    rig.jobs[0] = vec!["a1"];
    assert_eq!(job(&rig.run(10.0), "a1").phase, None);
    rig.mark("sa1", "loading").run(10.0);
    rig.restart(0.0, "boot").allocate(&[("a1", &[0]), ("b1", &[1])]).run(10.0);
    rig.mark("a1", "training").set(0, Signal::Utilization, 1.0).run(10.0);
    let [marked, silent] = ["a1", "b1"].map(|id| rig.inactive_by_phase(id));
    assert_near([marked["startup"], marked["loading"], silent["startup"]], [10.0, 19.0, 49.0]);
    assert!(marked.get("training") < Some(&1.0));
    assert_eq!(silent.len(), 1);
}

#[test]
fn a_mark_waits_for_its_job() {
    let mut rig = Rig::new();
    rig.allocate(&[]).mark("a1", "early").run(5.0);
    assert_eq!(job(&rig.allocate(&[("a1", &[0])]).run(2.0), "a1").phase.as_deref(), Some("early"));
}

#[test]
fn a_jobs_phases_beyond_sixteen_count_as_other() {
    let mut rig = Rig::new();
    rig.allocate(&[("a1", &[0])]).mark("a1", "early").run(2.0);
    for epoch in 0..40 {
        rig.mark("a1", &format!("epoch{epoch}")).run(1.0);
    }
    let sums = rig.inactive_by_phase("a1");
    assert_near([sums["other"]], [25.0]);
    assert_eq!(sums.len(), 17);
}
