//! Starts the agent as dcgm-exporter on a fake node.

use std::process::Command;

use gpuwarden_harness::{Agent, FakeNode};

use crate::gpuwarden;

/// Gives the command the node's driver, `/proc` and kernel log. The rest is as a site would run it.
pub fn with_node(mut command: Command, node: &FakeNode, flags: &str) -> Command {
    command.args(flags.split_whitespace()).current_dir(node.path());
    command.env("GPUWARDEN_CONFIG", node.configure(""));
    command.env("LD_LIBRARY_PATH", node.library_folder());
    command.env("DCGM_EXPORTER_LISTEN", "127.0.0.1:0");
    command.env("NODE_NAME", "n1");
    command
}

/// `gpuwarden dcgm-exporter` with these flags.
pub fn exporter(node: &FakeNode, flags: &str) -> Command {
    with_node(gpuwarden(["dcgm-exporter"]), node, flags)
}

/// Writes `list.csv`. Each row is a field's name, which is a gauge unless a type follows it.
pub fn write_list(node: &FakeNode, rows: &[&str]) {
    let mut list = String::new();
    for row in rows {
        let default_type = if row.contains(',') { "" } else { ", gauge" };
        list += &format!("{row}{default_type}, Help.\n");
    }
    node.write("list.csv", &list);
}

/// Starts the exporter with a list of these rows.
pub fn serve(node: &FakeNode, rows: &[&str], flags: &str) -> Agent {
    write_list(node, rows);
    Agent::spawn(&mut exporter(node, &format!("-f list.csv {flags}")))
}
