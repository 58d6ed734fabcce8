//! dcgm-exporter's command line and routes.

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, Signal, command};

use super::launch::{exporter, with_node, write_list};
use crate::{BINARY, assert_contains, stderr_of, stdout_of};

#[test]
fn a_link_of_its_name_takes_its_variables_and_a_flag_overrides_one() {
    let node = FakeNode::new(2);
    let link = node.path().join("dcgm-exporter");
    std::os::unix::fs::symlink(BINARY, &link).unwrap();
    write_list(&node, &["DCGM_FI_DEV_GPU_TEMP"]);
    let mut linked = with_node(command(link), &node, "-devices=g:1 --no-hostname=false");
    linked.envs([
        ("DCGM_EXPORTER_COLLECTORS", "list.csv"),
        ("DCGM_EXPORTER_DEVICES_STR", "g:0"),
        ("DCGM_EXPORTER_NO_HOSTNAME", "true"),
        ("DCGM_EXPORTER_LOG_FORMAT", "json"),
        ("DCGM_EXPORTER_CONFIG_FILE", ""),
    ]);

    let agent = Agent::spawn(&mut linked);
    let scrape = agent.wait_for(r#"{gpu="1",Hostname="n1"}"#, 29.0);
    assert_eq!(scrape.series.len(), 1);
    assert!(agent.stderr().lines().all(|line| line.starts_with('{')));
}

#[test]
fn a_flag_or_variable_that_is_ignored_is_logged_once() {
    let node = FakeNode::new(1);
    let mut command = exporter(&node, "--enable-pprof -s g");
    let agent = Agent::spawn(command.env("DCGM_EXPORTER_DUMP_ENABLED", "1"));
    for name in ["--enable-pprof", "-s", "DCGM_EXPORTER_DUMP_ENABLED"] {
        assert_eq!(
            agent.stderr().matches(&format!(" {name} is ignored, since")).count(),
            1,
            "{name}"
        );
    }
}

#[test]
fn a_flag_that_is_wrong_or_cannot_be_honoured_is_refused() {
    let node = FakeNode::new(1);
    for (flags, expected) in [
        ("--config-file config.yaml", "--config-file"),
        ("--fake-gpus", "--fake-gpus"),
        ("--colectors list.csv", "--colectors is not a known flag"),
        ("-c soon", "-c cannot be \"soon\""),
        ("-d g:3-1", "-d cannot be \"g:3-1\""),
        ("-k=maybe", "expected true or false"),
        ("-a", "-a needs a value"),
    ] {
        assert_contains(&stderr_of(&mut exporter(&node, flags), 2), expected);
    }
}

#[test]
fn a_variable_that_cannot_be_honoured_is_refused() {
    let node = FakeNode::new(1);
    let error = stderr_of(exporter(&node, "").env("DCGM_EXPORTER_CONFIG_FILE", "config.yaml"), 2);
    assert_contains(&error, "DCGM_EXPORTER_CONFIG_FILE (--config-file) cannot be honoured");
}

#[test]
fn the_help_lists_its_flags() {
    let node = FakeNode::new(1);
    assert_contains(&stdout_of(&mut exporter(&node, "--help"), 0), "--collectors, -f");
}

#[test]
fn it_writes_nothing_and_never_acts_whatever_gpuwardens_settings_say() {
    let node = FakeNode::new(1);
    let mut command = exporter(&node, "");
    let state_folder = node.state_folder();
    let job_socket = state_folder.join("job.sock");
    node.configure(&format!(
        "cordon.mode = 'enforce'\nstate.dir = {state_folder:?}\nserver.job_socket = {job_socket:?}"
    ));
    let mut agent = Agent::spawn(&mut command);
    agent.wait_for("DCGM_FI_DEV_XID_ERRORS", 0.0);

    // The ordinary agent would cordon the node for this.
    node.log(&FakeDriverState::xid_line(0, 79, "GPU has fallen off the bus."));
    agent.wait_for("DCGM_FI_DEV_XID_ERRORS", 79.0);
    for (path, status) in
        [("/", 200), ("/health", 200), ("/api/v1/status", 404), ("/api/v1/jobs/1", 404)]
    {
        assert_eq!(agent.get(path).status, status, "{path}");
    }

    assert!(agent.stop(Signal::SIGTERM).success());
    assert!(!state_folder.exists());
    assert!(!agent.stderr().contains("cordon"));
}

#[test]
fn with_no_driver_it_is_healthy_and_has_no_series() {
    let node = FakeNode::without_library(&[]);
    let agent = Agent::spawn(&mut exporter(&node, ""));
    agent.wait_for_log("libnvidia-ml");
    assert_eq!(agent.get("/health").status, 200);
    assert_eq!(agent.scrape().series.len(), 0);
}
