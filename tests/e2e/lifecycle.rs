//! Starting, reloading and stopping.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use gpuwarden_harness::{Agent, FakeNode, Signal};

use crate::{BINARY, assert_contains, finish, gpuwarden, start};

#[test]
fn only_the_agents_user_may_use_the_control_socket() {
    let node = FakeNode::new(1);
    let _agent = start(&node, "");
    let socket = node.state_folder().join("control.sock");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_signal_shuts_nvml_down_and_exits_with_zero() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let node = FakeNode::new(2);
        let mut agent = start(&node, "");
        let socket = node.state_folder().join("control.sock");
        assert!(socket.exists());

        assert_eq!(agent.stop(signal).code(), Some(0));
        assert_eq!(node.sessions.get(), 0);
        assert!(!socket.exists());
        assert_eq!(agent.stdout(), "");
    }
}

#[test]
fn sighup_takes_a_good_config_and_keeps_the_old_over_a_bad_one() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");

    // A good config takes effect, but for the setting that needs a restart.
    node.configure("idle.after = '1s'\nsampling.interval = '1s'");
    agent.signal(Signal::SIGHUP);
    agent.wait_for("gpu_idle", 1.0);
    agent.wait_for_log("sampling.interval needs a restart");

    // After a bad config, the GPU is still idle by the good one.
    node.configure("\nidle.after = 'soon'");
    agent.signal(Signal::SIGHUP);
    assert_contains(&agent.wait_for_log("keeping the old config"), "config.toml:2: idle.after");
    agent.check_during_samples(10, |scrape| assert_ne!(scrape.get("gpu_idle"), Some(0.0)));
}

#[test]
fn a_second_agent_is_refused_the_state_folder() {
    let node = FakeNode::new(1);
    let _agent = start(&node, "");
    let (_, error) = finish(&mut node.run(BINARY, ""), 1);
    assert_contains(&error, "another gpuwarden is using");
}

#[test]
fn a_second_agent_is_refused_the_port() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    let address = agent.address.to_string();
    let (_, error) = finish(node.run(BINARY, "").args(["--listen", &address]), 1);
    assert_contains(&error, "cannot listen on");
}

#[test]
fn the_state_folder_of_a_killed_agent_can_be_used_again() {
    let node = FakeNode::new(1);
    start(&node, "").stop(Signal::SIGKILL);

    let _successor = start(&node, "");
    finish(gpuwarden(["status", "--state-dir"]).arg(node.state_folder()), 0);
}

#[test]
fn a_state_folder_that_cannot_be_used_costs_only_the_socket() {
    let node = FakeNode::new(1);
    std::fs::write(node.state_folder(), "a file").unwrap();
    let agent = start(&node, "");
    agent.wait_for_log("running without a control socket");
    assert_eq!(agent.scrape().get("gpu_up"), Some(1.0));
}

#[track_caller]
fn assert_runs_the_simulator(node: &FakeNode, command: &mut Command) {
    let scrape = Agent::start(command).scrape();
    assert_eq!(scrape.get(r#"gpuwarden_build_info{source="sim"}"#), Some(1.0));
    assert_eq!(node.calls.get(), 0);
}

#[test]
fn the_config_file_overrides_the_default() {
    let node = FakeNode::new(1);
    assert_runs_the_simulator(&node, &mut node.run(BINARY, "sampling.source = 'sim'"));
}

#[test]
fn a_variable_overrides_the_config_file() {
    let node = FakeNode::new(1);
    let mut command = node.run(BINARY, "sampling.source = 'nvml'");
    command.env("GPUWARDEN_SOURCE", "sim");
    assert_runs_the_simulator(&node, &mut command);
}

#[test]
fn a_flag_overrides_a_variable() {
    let node = FakeNode::new(1);
    let mut command = node.run(BINARY, "sampling.source = 'nvml'");
    command.env("GPUWARDEN_SOURCE", "nvml").arg("--source=sim");
    assert_runs_the_simulator(&node, &mut command);
}

#[test]
fn the_log_can_be_json() {
    let node = FakeNode::new(1);
    let mut command = node.run(BINARY, "idle.after = '100ms'");
    let agent = Agent::start(command.args(["--log-format", "json"]));

    let line: serde_json::Value = serde_json::from_str(&agent.wait_for_log("idle raised")).unwrap();
    assert_eq!(line["kind"], "idle");
    assert_eq!(line["gpu"], 0);
}
