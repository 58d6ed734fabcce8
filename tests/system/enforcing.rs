//! What the tests of cordons and of drains share.

use gpuwarden_harness::{Agent, FakeNode, Node, poll};

use crate::BINARY;
use crate::lab::Lab;

pub const CORDONED: &str = "gpuwarden_node_cordoned";
pub const INCIDENT: &str = "gpuwarden_incident_info";

/// A fault that is over once it has happened.
pub fn fail(node: &FakeNode) {
    node.log(&Node::xid_line(0, 95, "Uncontained"));
}

/// `None` if the agent does not answer, or does not put the node back.
pub fn uncordon(node: &FakeNode, flags: &[&str]) -> Option<String> {
    let output = node.command(BINARY, "uncordon").args(flags).output().unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

/// Whether the newest stored incident is open.
pub fn is_open_in_store(node: &FakeNode) -> bool {
    let json = node.command(BINARY, "incidents").arg("--json").output().unwrap().stdout;
    serde_json::from_slice::<serde_json::Value>(&json)
        .unwrap()
        .get(0)
        .is_some_and(|own| own["closed_at"].is_null())
}

/// Twenty agents fail at once. Three go out, and a place that is freed is taken by another.
pub fn brake_holds(lab: &Lab, max_nodes: &str, out: impl Fn() -> Vec<String>, lift: impl Fn(&str)) {
    let nodes: Vec<_> = (0..20).map(|_| FakeNode::new(1)).collect();
    let start = |(n, node)| {
        Agent::start(&mut lab.enforcer(
            node,
            &format!("n{n}"),
            &format!("cordon.max_nodes = {max_nodes}"),
        ))
    };
    let agents: Vec<_> = nodes.iter().enumerate().map(start).collect();
    nodes.iter().for_each(fail);
    let settled = |blocked| {
        let said = || {
            let scrapes: Vec<_> = agents.iter().map(Agent::scrape).collect();
            let with = |gauge| {
                (0..20)
                    .filter(|&n| scrapes[n].get(gauge) == Some(1.0))
                    .map(|n| format!("n{n}"))
                    .collect::<Vec<_>>()
            };
            let mut cordoned = with(CORDONED);
            cordoned.sort();
            (cordoned.len() == 3
                && with("gpuwarden_cordon_blocked").len() == blocked
                && cordoned == out())
            .then_some(cordoned)
        };
        poll(said).unwrap_or_else(|| panic!("{:?} are out", out()))
    };
    let first = settled(17);
    lift(&first[0]);
    let second = settled(16);
    assert!(!second.contains(&first[0]) && first[1..].iter().all(|own| second.contains(own)));
}
