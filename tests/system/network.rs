//! The default address, in a network namespace of the test's own.

use std::process::Command;

use gpuwarden_harness::{Child, FakeNode};

use crate::BINARY;

/// Runs the agent with no `--listen` after `prepare`, and says which addresses answer.
fn answers_at<const N: usize>(prepare: &str, hosts: [&str; N]) -> [bool; N] {
    let node = FakeNode::new(1);
    let script = format!("ip link set lo up && {prepare} && exec \"$@\"");
    let mut command = gpuwarden_harness::command("unshare");
    command
        .args(["--net", "sh", "-c", &script, "sh", BINARY])
        .args(node.run(BINARY, "").get_args());
    let agent = Child::spawn(command.env("LD_LIBRARY_PATH", node.library_folder()));
    agent.wait_for_log(":9488/metrics");
    hosts.map(|host| {
        let mut status = Command::new("nsenter");
        status.arg(format!("--net=/proc/{}/ns/net", agent.pid()));
        status.args([BINARY, "status", "--listen", &format!("{host}:9488")]);
        status.output().unwrap().status.success()
    })
}

#[test]
#[ignore = "needs root: run tests/system/run"]
fn the_default_address_takes_both_families_whatever_the_hosts_default() {
    let prepare = "echo 1 >/proc/sys/net/ipv6/bindv6only";
    assert_eq!(answers_at(prepare, ["127.0.0.1", "[::1]"]), [true, true]);
}

#[test]
#[ignore = "needs root: run tests/system/run"]
fn the_default_address_works_with_ipv6_turned_off() {
    let prepare = "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6";
    assert_eq!(answers_at(prepare, ["127.0.0.1", "[::1]"]), [true, false]);
}
