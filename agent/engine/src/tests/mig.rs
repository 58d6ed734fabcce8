//! The idleness of MIG instances, their jobs and their board.

use super::*;

/// Two resting instances, with a job on each.
fn rig() -> Rig {
    let mut rig = Rig::new();
    rig.divide(&[(1, "a"), (2, "b")]);
    rig.jobs[2] = vec!["first"];
    rig.jobs[3] = vec!["second"];
    rig
}

/// Whether the board, each instance and each job is idle.
fn idle(snapshot: Snapshot) -> Vec<Option<bool>> {
    let board = &snapshot.gpus[0];
    let devices = [board].into_iter().chain(&board.instances).map(|gpu| gpu.idleness);
    devices
        .chain(snapshot.jobs.iter().map(|job| job.idleness))
        .map(|idleness| Some(idleness?.idle))
        .collect()
}

#[test]
fn each_instance_has_its_own_clock_and_the_board_is_idle_when_all_are() {
    let mut rig = rig();
    let busy = rig.set(3, Signal::GraphicsActive, 0.5).run(90.0);
    assert_eq!(idle(busy), [false, true, false, true, false].map(Some));
    assert_eq!(idle(rig.set(3, Signal::GraphicsActive, 0.0).run(62.0)), [Some(true); 5]);
}

#[test]
fn an_instance_without_an_activity_reading_is_unknown_and_so_is_its_board() {
    let mut rig = rig();
    let snapshot = rig.fail(3, Signal::GraphicsActive, Unknown::Unsupported).run(90.0);
    assert_eq!(idle(snapshot), [None, Some(true), None, Some(true), None]);
}

#[test]
fn after_an_xid_a_zero_is_unknown_until_the_counter_rises_again() {
    let mut rig = rig();
    rig.set(2, Signal::GraphicsActive, 0.5).run(20.5);
    // This reading is still of the time before the fault.
    rig.xid(event(), 31, 1).run(0.5);
    assert_eq!(idle(rig.set(2, Signal::GraphicsActive, 0.0).run(90.0)), [None; 5]);

    rig.set(2, Signal::GraphicsActive, 0.001).run(1.0);
    let snapshot = rig.set(2, Signal::GraphicsActive, 0.0).run(62.0);
    assert_eq!(idle(snapshot), [None, Some(true), None, Some(true), None]);
}

#[test]
fn a_new_instance_with_an_old_id_starts_afresh_and_its_neighbour_carries_on() {
    let mut rig = rig();
    rig.run(90.0);
    rig.jobs[3].clear();
    let snapshot = rig.divide(&[(1, "a"), (2, "c")]).run(3.0);
    assert_eq!(idle(snapshot)[1..], [true, false, true].map(Some));
}

#[test]
fn a_job_is_unknown_while_an_instance_that_it_could_be_on_is_unseen() {
    let mut rig = rig();
    rig.set(0, Signal::MigInstances, 3.0);
    assert_eq!(idle(rig.run(90.0)), [None, Some(true), Some(true), None, None]);
}

#[test]
fn an_instance_that_is_made_after_an_xid_is_doubted_too() {
    let mut rig = rig();
    rig.xid(event(), 31, 1).run(1.0);
    assert_eq!(idle(rig.divide(&[(1, "c"), (2, "d")]).run(90.0)), [None; 5]);
}

#[test]
fn a_board_whose_instances_may_be_hidden_is_never_idle() {
    let mut rig = Rig::new();
    assert_eq!(idle(rig.divide(&[]).run(90.0)), [Some(true)]);
    assert_eq!(idle(rig.fail(0, Signal::MemoryUsed, Unknown::Denied).run(90.0)), [None]);
}
