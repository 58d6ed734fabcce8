//! Steps that are the same for a cordon in Kubernetes and a drain in Slurm.

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, Scrape, poll};

use crate::BINARY;
use crate::lab::Lab;

pub const CORDONED: &str = "gpuwarden_node_cordoned";
pub const INCIDENT: &str = "gpuwarden_incident_info";

/// Logs a critical Xid, which leaves no lasting sign on the GPU.
pub fn inject_fault(node: &FakeNode) {
    node.log(&FakeDriverState::xid_line(0, 95, "Uncontained"));
}

/// Returns what `uncordon` prints, or `None` if the agent does not answer or refuses.
pub fn uncordon(node: &FakeNode, flags: &[&str]) -> Option<String> {
    let output = node.command(BINARY, "uncordon").args(flags).output().unwrap();
    if !output.status.success() {
        return None;
    }
    Some(String::from_utf8(output.stdout).unwrap())
}

/// Whether the newest stored incident is open.
pub fn is_open_in_store(node: &FakeNode) -> bool {
    let output = node.command(BINARY, "incidents").arg("--json").output().unwrap();
    let incidents: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    incidents.get(0).is_some_and(|incident| incident["closed_at"].is_null())
}

/// Twenty nodes fail at once. Three are cordoned, and when a person lifts one of those cordons,
/// another node takes the place. `cordoned_nodes` asks the scheduler for the sorted names.
pub fn at_most_three_of_twenty_nodes_are_cordoned(
    lab: &Lab,
    max_nodes: &str,
    cordoned_nodes: impl Fn() -> Vec<String>,
    lift_cordon: impl Fn(&str),
) {
    let nodes: Vec<_> = (0..20).map(|_| FakeNode::new(1)).collect();
    let settings = format!("cordon.max_nodes = {max_nodes}");
    let mut agents = Vec::new();
    for (number, node) in nodes.iter().enumerate() {
        agents.push(Agent::start(&mut lab.enforcer(node, &format!("n{number}"), &settings)));
    }

    for node in &nodes {
        inject_fault(node);
    }
    let before = wait_for_three_cordons(&agents, 17, &cordoned_nodes);

    lift_cordon(&before[0]);
    let after = wait_for_three_cordons(&agents, 16, &cordoned_nodes);
    assert!(!after.contains(&before[0]));
    assert!(before[1..].iter().all(|name| after.contains(name)));
}

/// Waits until the agents and the scheduler agree on three cordoned nodes, and returns their names.
fn wait_for_three_cordons(
    agents: &[Agent],
    blocked_count: usize,
    cordoned_nodes: impl Fn() -> Vec<String>,
) -> Vec<String> {
    let agreed = poll(|| {
        let scrapes: Vec<_> = agents.iter().map(Agent::scrape).collect();
        let cordoned = nodes_with_gauge_set(&scrapes, CORDONED);
        let blocked = nodes_with_gauge_set(&scrapes, "gpuwarden_cordon_blocked");
        let is_settled =
            cordoned.len() == 3 && blocked.len() == blocked_count && cordoned == cordoned_nodes();
        is_settled.then_some(cordoned)
    });
    agreed.unwrap_or_else(|| panic!("{:?} are cordoned", cordoned_nodes()))
}

fn nodes_with_gauge_set(scrapes: &[Scrape], gauge: &str) -> Vec<String> {
    let mut names = Vec::new();
    for (number, scrape) in scrapes.iter().enumerate() {
        if scrape.get(gauge) == Some(1.0) {
            names.push(format!("n{number}"));
        }
    }
    names.sort();
    names
}
