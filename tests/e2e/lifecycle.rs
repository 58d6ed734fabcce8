//! Starting, reloading and stopping.

use std::os::unix::fs::PermissionsExt;

use gpuwarden_harness::{Agent, FakeNode, Signal};

use crate::{BINARY, assert_contains, finish, gpuwarden, start};

#[test]
fn a_signal_shuts_nvml_down_and_exits_with_zero() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let node = FakeNode::new(2);
        let mut agent = start(&node, "");
        let socket = node.state_folder().join("control.sock");
        assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        agent.signal(signal);
        assert_eq!(
            (agent.wait().code(), node.sessions.get(), socket.exists()),
            (Some(0), 0, false)
        );
        assert_eq!(agent.stdout(), "");
    }
}

#[test]
fn sighup_takes_a_good_config_and_keeps_the_old_over_a_bad_one() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    node.configure("idle.after = '1s'\nsampling.interval = '1s'");
    agent.signal(Signal::SIGHUP);
    agent.wait_for("gpu_idle", 1.0);
    agent.wait_for_log("sampling.interval needs a restart");

    node.configure("\nidle.after = 'soon'");
    agent.signal(Signal::SIGHUP);
    assert_contains(&agent.wait_for_log("keeping the old config"), "config.toml:2: idle.after");
    agent.watch(10, |scrape| assert_ne!(scrape.get("gpu_idle"), Some(0.0)));
}

#[test]
fn a_second_agent_is_refused_the_port_and_the_folder_but_not_after_a_kill() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    assert_contains(&finish(&mut node.run(BINARY, ""), 1).1, "another gpuwarden is using");
    let address = agent.address.to_string();
    assert_contains(
        &finish(node.run(BINARY, "").args(["--listen", &address]), 1).1,
        "cannot listen on",
    );

    drop(agent);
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

#[test]
fn flags_override_variables_which_override_the_file() {
    let node = FakeNode::new(1);
    for (in_file, variable, flag) in
        [("sim", None, None), ("nvml", Some("sim"), None), ("nvml", Some("nvml"), Some("sim"))]
    {
        let mut command = node.run(BINARY, &format!("sampling.source = '{in_file}'"));
        command.envs(variable.map(|source| ("GPUWARDEN_SOURCE", source)));
        command.args(flag.map(|source| format!("--source={source}")));
        assert_eq!(
            Agent::start(&mut command).scrape().get(r#"gpuwarden_build_info{source="sim"}"#),
            Some(1.0)
        );
    }
    assert_eq!(node.calls.get(), 0);
}

#[test]
fn the_log_can_be_json() {
    let node = FakeNode::new(1);
    let agent =
        Agent::start(node.run(BINARY, "idle.after = '100ms'").args(["--log-format", "json"]));
    let line: serde_json::Value = serde_json::from_str(&agent.wait_for_log("idle raised")).unwrap();
    assert_eq!((&line["kind"], &line["gpu"]), (&"idle".into(), &0.into()));
}
