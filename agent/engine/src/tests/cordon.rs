use gpuwarden_model::cordon::{CordonStep, NodeState, plan};
use proptest::prelude::*;

use super::*;

/// An agent in `enforce`, and a scheduler that keeps a mark when a person lifts a cordon.
struct Node {
    rig: Rig,
    view: NodeState,
    has_place: bool,
    is_full: bool,
}

impl Node {
    fn new(settings: &str) -> Self {
        let mut rig = Rig::new();
        rig.configure(&format!("cordon.mode = 'enforce'\n{settings}")).run(1.0);
        Self { rig, view: NodeState::default(), has_place: false, is_full: false }
    }

    /// One round in the scheduler, of which the engine has yet to hear.
    fn act(&mut self) -> (DesiredState, CordonOutcome) {
        let goal = self.rig.run(0.5).cordon.desired;
        let (next, standing) = plan(&goal, &self.view);
        match next {
            CordonStep::Cordon(_) if self.is_full && !self.has_place => {
                return (goal, CordonOutcome::Blocked("full".into()));
            }
            CordonStep::Cordon(mark) | CordonStep::Keep(mark) => {
                (self.view.mark, self.view.is_out, self.has_place) = (Some(mark), true, true)
            }
            CordonStep::Release => {
                (self.view.is_out, self.has_place) =
                    (self.view.is_out & self.view.mark.take().is_none(), false)
            }
            CordonStep::Nothing => {}
        }
        (goal, standing)
    }

    /// Whether the node is out once things have settled, and the open incident.
    fn settle(&mut self) -> (bool, Option<u64>) {
        for _ in 0..4 {
            let (goal, standing) = self.act();
            self.rig.engine.apply(Input::CordonOutcome(goal, standing));
        }
        let cordon = self.rig.run(0.0).cordon;
        let is_ours = self.view.is_out && self.view.mark.is_some();
        assert_eq!(
            [cordon.is_cordoned(), self.has_place, self.view.mark.is_some()],
            [is_ours; 3],
            "{cordon:?} {:?}",
            self.view
        );
        (self.view.is_out, cordon.open_incident().map(|own| own.id))
    }

    fn after(&mut self, seconds: f64) -> (bool, Option<u64>) {
        self.rig.run(seconds);
        self.settle()
    }

    fn fault(&mut self) -> (bool, Option<u64>) {
        self.rig.xid(event(), 119, 1);
        self.settle()
    }

    fn lift(&mut self) -> (bool, Option<u64>) {
        self.view.is_out = false;
        self.settle()
    }

    fn uncordon(&mut self, accept: bool) -> (bool, Option<u64>) {
        self.rig.engine.apply(Input::Uncordon { accept });
        self.settle()
    }

    fn actions(&mut self) -> Vec<String> {
        let action = |record| {
            if let AuditRecord::Action(own) = record {
                Some(format!("{} {}", own.action, own.outcome))
            } else {
                None
            }
        };
        self.rig.engine.take_records().into_iter().filter_map(action).collect()
    }
}

#[test]
fn a_persons_uncordon_stands_after_a_passing_fault_even_when_the_other_channel_is_late() {
    let mut node = Node::new("");
    assert_eq!((node.fault(), node.lift()), ((true, Some(1)), (false, None)));
    node.rig.xid(XidOrigin::GpuLog(PciAddress::parse("0000:0a:00").unwrap()), 119, 1);
    assert_eq!(node.after(100.0), (false, None));
    assert_eq!((node.fault(), node.uncordon(false)), ((true, Some(2)), (false, None)));
    assert_eq!(
        node.actions(),
        ["cordon done", "acknowledge done", "cordon done", "acknowledge done", "uncordon done"]
    );
}

#[test]
fn a_fault_that_is_still_there_cordons_again_until_it_is_accepted_or_repaired() {
    let mut node = Node::new("");
    node.rig.set(0, Signal::RemapFailed, 1.0);
    assert_eq!(node.after(10.0), (true, Some(1)));
    node.is_full = true;
    assert_eq!((node.lift(), node.uncordon(false)), ((true, Some(2)), (true, Some(3))));
    node.is_full = false;
    assert_eq!(node.uncordon(true), (false, None));
    node.rig.restart(60.0, "next");
    assert_eq!(
        (node.after(100.0), node.rig.raised_after(0.0)),
        ((false, None), vec!["row_remap_failed!".into()])
    );

    node.rig.set(0, Signal::RemapFailed, 0.0);
    assert_eq!(node.after(50.0), (false, None));
    node.rig.set(0, Signal::RemapFailed, 1.0);
    assert_eq!(node.after(10.0), (true, Some(4)));
}

#[test]
fn a_storm_counts_again_only_by_the_errors_after_the_acknowledgement() {
    let mut node = Node::new("");
    let mut errors = 0.0;
    let mut storm = |node: &mut Node| {
        for _ in 0..8 {
            errors += 5e3;
            node.rig.set(0, Signal::EccCorrected, errors).run(0.5);
        }
        node.settle()
    };
    assert_eq!(
        (storm(&mut node), node.lift(), node.after(9.0)),
        ((true, Some(1)), (false, None), (false, None))
    );
    assert_eq!(
        (storm(&mut node), node.uncordon(true), storm(&mut node)),
        ((true, Some(2)), (false, None), (false, None))
    );
    assert_eq!(node.rig.raised_after(100.0), NONE);
    node.rig.restart(60.0, "next");
    assert_eq!(storm(&mut node), (true, Some(3)));
}

#[test]
fn someone_elses_cordon_is_left_alone_and_replaced_when_they_lift_it() {
    let mut node = Node::new("");
    node.view.is_out = true;
    assert_eq!((node.fault(), node.has_place), ((true, Some(1)), false));
    assert_eq!((node.lift(), node.has_place), ((true, Some(1)), true));
    node.view.mark = None;
    assert_eq!((node.settle(), node.has_place), ((true, Some(1)), false));
    assert_eq!(node.uncordon(false), (true, None));
    assert!(!node.actions().contains(&"uncordon done".into()));
}

#[test]
fn an_exempt_node_a_braked_one_and_a_dry_run_only_say_so_and_once() {
    let mut nodes = [Node::new(""), Node::new(""), Node::new("")];
    nodes[0].view.is_exempt = true;
    nodes[1].is_full = true;
    nodes[2].rig.configure("");
    for (node, said) in
        nodes.iter_mut().zip(["cordon skipped", "cordon blocked", "cordon recorded"])
    {
        assert_eq!(
            (node.fault(), node.fault(), node.actions()),
            ((false, Some(1)), (false, Some(1)), vec![said.into()])
        );
    }
    nodes[1].is_full = false;
    assert_eq!(nodes[1].settle(), (true, Some(1)));
}

#[test]
fn a_cordon_outlasts_the_loss_of_the_store_and_a_change_of_mode() {
    let mut node = Node::new("");
    node.fault();
    node.rig.engine =
        Rig::engine(node.rig.engine.config.clone(), "boot", EPOCH, Default::default());
    assert_eq!(node.settle(), (true, Some(1)));
    node.rig.configure("cordon.mode = 'off'");
    assert_eq!(
        (node.settle(), node.uncordon(false), node.fault()),
        ((true, Some(1)), (false, None), (false, Some(2)))
    );
}

#[test]
fn recovery_needs_a_reboot_and_a_time_of_full_health_and_comes_once_a_week() {
    let mut node = Node::new("cordon.recover_after = '1m'");
    node.fault();
    assert_eq!(node.after(100.0), (true, Some(1)), "no reboot");
    node.rig.restart(60.0, "second").hung[1] = true;
    assert_eq!(node.after(100.0), (true, Some(1)), "a GPU is not fresh");
    node.rig.set(0, Signal::RemapPending, 1.0).hung[1] = false;
    assert_eq!(node.after(100.0), (true, Some(1)), "a repair is pending");
    node.rig.set(0, Signal::RemapPending, 0.0);
    assert_eq!((node.after(50.0), node.after(20.0)), ((true, Some(1)), (false, None)));

    node.fault();
    node.rig.restart(6.0 * 86_400.0, "third");
    assert_eq!(node.after(100.0), (true, Some(2)), "within the week");
    node.rig.restart(86_400.0, "fourth");
    node.fault();
    assert_eq!(node.after(100.0), (true, Some(2)), "it has failed again");
    node.rig.restart(60.0, "fifth");
    assert_eq!(node.after(100.0), (false, None));
}

#[test]
fn a_cordoned_nodes_free_gpus_are_unhealthy() {
    let mut node = Node::new("");
    node.fault();
    assert_near([node.rig.run(100.0).gpus[1].time.unwrap().unhealthy], [101.0]);
}

proptest! {
    #[test]
    fn whatever_is_lost_in_a_crash_all_agree_in_the_end_and_no_one_elses_cordon_is_touched(
        turns in prop::collection::vec(0..9, 1..25),
    ) {
        let (mut node, mut is_theirs) = (Node::new(""), false);
        for turn in turns {
            match turn {
                0 => drop(node.rig.xid(event(), 119, 1)),
                1 => (node.view.is_out, is_theirs) = (false, false),
                2 => (node.view.is_out, node.view.mark, is_theirs) = (true, None, true),
                3 => node.rig.engine.apply(Input::Uncordon { accept: false }),
                4 => node.is_full ^= true,
                5 | 6 => {
                    let (goal, standing) = node.act();
                    node.rig.engine.apply(Input::CordonOutcome(goal, standing));
                }
                7 => {
                    node.act();
                    node.rig.restart(1.0, "boot");
                }
                _ => drop(node.rig.restart(1.0, "boot")),
            }
            prop_assert!(!is_theirs || (node.view.is_out && node.view.mark.is_none()));
        }
        node.is_full = false;
        let (is_out, incident) = node.settle();
        prop_assert_eq!(is_out, is_theirs || incident.is_some());
    }
}

#[test]
fn a_reboot_that_cures_an_accepted_fault_cordons_nothing() {
    let mut node = Node::new("");
    node.rig.hung[0] = true;
    node.rig.engine.apply(Input::GpuFailed {
        role: DriverRole::Main,
        index: 0,
        uuid: Some("0"),
        cause: Unknown::Lost,
    });
    assert_eq!(
        (node.fault(), node.uncordon(true), node.after(70.0), node.fault()),
        ((true, Some(1)), (false, None), (false, None), (false, None))
    );
    node.rig.restart(60.0, "next").hung[0] = false;
    assert_eq!(node.after(5.0), (false, None));
}

#[test]
fn an_uncordon_covers_the_faults_before_it_and_not_one_that_comes_before_we_notice() {
    let mut node = Node::new("");
    node.fault();
    let asked_at = node.rig.run(5.0).cordon.reread_asked_at;
    assert!(node.rig.xid(event(), 95, 1).run(0.5).cordon.reread_asked_at > asked_at);
    assert_eq!((node.settle(), node.lift()), ((true, Some(1)), (false, None)));

    node.fault();
    node.view.is_out = false;
    node.rig.run(3.0);
    assert_eq!(node.fault(), (true, Some(3)));
}

#[test]
fn a_board_that_cannot_be_read_is_not_taken_for_repaired() {
    let mut node = Node::new("");
    node.rig.set(0, Signal::RemapFailed, 1.0);
    node.after(10.0);
    node.rig.restart(1.0, "boot").hung[0] = true;
    assert_eq!((node.after(60.0), node.lift()), ((true, Some(1)), (true, Some(2))));
}
