//! `demo`, `status`, `top` and `config`.

use gpuwarden_harness::{Agent, FakeNode, Signal, free_address};

use crate::{BINARY, assert_contains, gpuwarden, start, start_slurm_job, stderr_of, stdout_of};

/// Starts the agent on a node named `gpu-17`, whose GPU works for job 4242.
fn start_with_job(node: &FakeNode) -> Agent {
    node.gpus[0].utilization_percent.set(87);
    start_slurm_job(node, 0, 4242, 3 << 30);
    let agent = start(node, "host.node_name = 'gpu-17'");
    agent.wait_for("gpu_job_info", 1.0);
    agent
}

#[test]
fn the_demo_flags_the_notebook_and_the_failing_gpu_and_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = gpuwarden(["demo", "--listen", "127.0.0.1:0"]);
    let mut demo = Agent::start(command.env("TMPDIR", scratch.path()));
    assert_contains(&demo.stdout(), &format!("http://{}/,", demo.address));

    // GPU 6 fails, and job 48102 is the idle notebook.
    demo.wait_for_log("severity=\"critical\" gpu=6");
    demo.wait_for_log("job_id=\"48102\"");
    let scrape = demo.wait_for(r#"gpu_job_idle{job_id="48102"}"#, 1.0);
    assert_eq!(scrape.all("gpu_up").len(), 8);
    assert_eq!(scrape.all(r#"gpu_job_info{job_id="48211",user="training"}"#).len(), 4);
    assert_eq!(scrape.all("gpu_anomaly").len(), 1);

    // GPU 4 works in bursts, which is no fault.
    let flags_the_bursty_gpu = |line: &str| line.contains("raised") && line.contains("gpu=4");
    assert!(!demo.stderr().lines().any(flags_the_bursty_gpu));

    assert!(demo.stop(Signal::SIGINT).success());
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}

#[test]
fn status_shows_the_gpus_and_jobs_through_the_control_socket() {
    let node = FakeNode::new(1);
    let _agent = start_with_job(&node);

    let status = stdout_of(gpuwarden(["status", "--state-dir"]).arg(node.state_folder()), 0);
    let words = status.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_contains(&words, "0 H100 80GB HBM3 87% 87% 100 W 100 W 3.0 GiB 29 C active good");
    assert_contains(&words, "4242 slurm - root untagged 0 3.0 GiB active");
}

#[test]
fn status_uses_the_port_when_it_cannot_open_the_control_socket() {
    let node = FakeNode::new(1);
    let agent = start_with_job(&node);
    let config =
        node.configure(&format!("server.listen = '{}'\nstate.dir = '/nonexistent'", agent.address));

    let json = stdout_of(gpuwarden(["status", "--json", "--config"]).arg(config), 0);
    let status: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(status["node"], "gpu-17");
    assert_eq!(status["gpus"][0]["readings"]["utilization_ratio"], 0.87);
}

#[test]
fn status_without_an_agent_says_where_it_looked() {
    let address = free_address().to_string();
    let mut status = gpuwarden(["status", "--listen", &address]);
    assert_contains(&stderr_of(&mut status, 1), &format!("no agent answers at {address}"));
}

#[test]
fn top_refuses_to_run_without_a_terminal() {
    assert_contains(&stderr_of(&mut gpuwarden(["top"]), 2), "needs a terminal");
}

#[test]
fn the_default_config_passes_the_check() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, stdout_of(&mut gpuwarden(["config", "default"]), 0)).unwrap();

    let verdict = stdout_of(gpuwarden(["config", "check"]).arg(config.path()), 0);
    assert_contains(&verdict, "is valid");
}

#[test]
fn an_unknown_setting_exits_with_two_and_is_named_by_its_line() {
    let node = FakeNode::new(1);
    let config = node.configure("\n\nidle.aftr = '1h'");
    for mut command in [gpuwarden(["config", "check"]), gpuwarden(["replay", "-"])] {
        let error = stderr_of(command.arg("--config").arg(&config), 2);
        assert_contains(&error, "config.toml:3: idle.aftr: unknown key");
    }
}

#[test]
fn a_setting_of_the_wrong_type_exits_with_two_and_is_named_by_its_line() {
    let node = FakeNode::new(1);
    let error = stderr_of(&mut node.run(BINARY, "idle.after = 5"), 2);
    assert_contains(&error, "config.toml:1: idle.after");
}

#[test]
fn a_missing_config_file_exits_with_two() {
    let error = stderr_of(&mut gpuwarden(["config", "check", "/nonexistent.toml"]), 2);
    assert_contains(&error, "No such file");
}

#[test]
fn a_bad_listen_address_exits_with_two() {
    let error = stderr_of(&mut gpuwarden(["run", "--listen", "nowhere"]), 2);
    assert_contains(&error, "is not an address");
}
