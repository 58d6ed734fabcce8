//! The default address, in a private network namespace.

use std::process::Command;

use gpuwarden_harness::{FakeNode, TestProcess};

use crate::BINARY;

const IPV4: &str = "127.0.0.1";
const IPV6: &str = "[::1]";

/// Runs the script `prepare` in a new network, and then the agent with no `--listen`.
fn start_in_new_network(node: &FakeNode, prepare: &str) -> TestProcess {
    let script = format!("ip link set lo up && {prepare} && exec \"$@\"");
    let mut command = gpuwarden_harness::command("unshare");
    command.args(["--net", "sh", "-c", &script, "sh", BINARY]);
    command.args(node.run(BINARY, "").get_args());
    command.env("LD_LIBRARY_PATH", node.library_folder());

    let agent = TestProcess::spawn(&mut command);
    agent.wait_for_log(":9488/metrics");
    agent
}

fn answers_at(agent: &TestProcess, host: &str) -> bool {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/proc/{}/ns/net", agent.pid()));
    command.args([BINARY, "status", "--listen", &format!("{host}:9488")]);
    command.output().unwrap().status.success()
}

#[test]
#[ignore = "needs root: run tests/system/run"]
fn the_default_address_takes_both_families_whatever_the_hosts_default() {
    let node = FakeNode::new(1);
    let agent = start_in_new_network(&node, "echo 1 >/proc/sys/net/ipv6/bindv6only");
    assert!(answers_at(&agent, IPV4));
    assert!(answers_at(&agent, IPV6));
}

#[test]
#[ignore = "needs root: run tests/system/run"]
fn the_default_address_works_with_ipv6_turned_off() {
    let node = FakeNode::new(1);
    let agent = start_in_new_network(&node, "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6");
    assert!(answers_at(&agent, IPV4));
    assert!(!answers_at(&agent, IPV6));
}
