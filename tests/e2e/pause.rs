//! `pause` and `resume`.

use std::io::Write;
use std::net::TcpStream;
use std::time::Instant;

use gpuwarden_harness::{Agent, FakeNode, GpuModel, Signal, wait_until};

use crate::{BINARY, assert_contains, finish, gpuwarden, start};

const LIBRARY: &str = "libfake_driver";

/// Runs `pause` or `resume`, which must succeed, and returns what it prints.
#[track_caller]
fn run_command(node: &FakeNode, name: &str) -> String {
    let (stdout, _) = finish(&mut node.command(BINARY, name), 0);
    stdout
}

/// An agent that holds both NVML and DCGM.
fn start_with_dcgm(node: &FakeNode) -> Agent {
    node.install_dcgm(4);
    let agent = start(node, "dcgm.profiling = true");
    wait_until("DCGM is in use", || node.dcgm.locking_watches.get() > 0);
    assert!(agent.has_mapped_file(LIBRARY));
    agent
}

#[test]
fn a_pause_lets_go_of_the_driver_and_withdraws_its_readings() {
    let node = FakeNode::with_profiles(&[GpuModel::A100; 2]);
    let agent = start_with_dcgm(&node);

    assert_contains(&run_command(&node, "pause"), "has released the driver");
    assert_eq!(node.sessions.get(), 0);
    assert_eq!(node.unfreed_objects.get(), 0);
    assert_eq!(node.dcgm.embedded_engines.get(), 0);
    assert_eq!(node.dcgm.groups.get(), 0);
    assert!(!agent.has_mapped_file(LIBRARY));

    let scrape = agent.wait_for("gpuwarden_paused", 1.0);
    scrape.assert(&[("gpu_power_watts", None), ("gpu_idle", None), ("gpu_anomaly", None)]);
}

#[test]
fn resume_finds_a_new_driver_and_takes_no_changed_counter_for_a_fault() {
    let node = FakeNode::with_profiles(&[GpuModel::A100; 2]);
    let agent = start_with_dcgm(&node);
    run_command(&node, "pause");
    agent.wait_for("gpuwarden_paused", 1.0);

    node.set_driver_version([590, 48, 1]);
    node.gpu_count.set(1);
    node.gpus[0].ecc_corrected.set(5_000_000);
    assert_contains(&run_command(&node, "resume"), "resumed");

    agent.wait_for(r#"gpu_info{gpu="0",driver_version="590.48.01"}"#, 1.0);
    agent.check_during_samples(20, |scrape| scrape.assert(&[(r#"gpu_anomaly{gpu="0"}"#, None)]));
}

#[test]
fn a_second_resume_says_that_the_agent_was_not_paused() {
    let node = FakeNode::new(1);
    let _agent = start(&node, "");
    run_command(&node, "pause");
    run_command(&node, "resume");
    assert_contains(&run_command(&node, "resume"), "was not paused");
}

#[test]
fn a_pause_outlasts_a_restart_until_it_is_ended() {
    let node = FakeNode::new(1);
    let mut agent = start(&node, "");
    run_command(&node, "pause");
    agent.stop(Signal::SIGKILL);

    // The next run does not touch the driver.
    let calls_before = node.calls.get();
    let mut agent = start(&node, "");
    agent.wait_for("gpuwarden_paused", 1.0);
    assert_eq!(node.calls.get(), calls_before);
    assert!(!agent.has_mapped_file(LIBRARY));

    // The end of the pause outlasts a restart too.
    run_command(&node, "resume");
    agent.wait_for("gpu_up", 1.0);
    agent.stop(Signal::SIGKILL);
    start(&node, "").wait_for("gpu_up", 1.0);
}

#[test]
fn a_pause_for_a_time_ends_by_itself_and_is_not_idle_time() {
    let node = FakeNode::new(1);
    let began = Instant::now();
    let agent = start(&node, "");
    finish(node.command(BINARY, "pause").args(["--for", "4s"]), 0);
    agent.wait_for("gpuwarden_paused", 1.0);
    agent.wait_for("gpuwarden_paused", 0.0);

    let scrape = agent.wait_for("gpu_idle", 0.0);
    let inactive_seconds = scrape.get("gpu_inactive_duration_seconds").unwrap();
    assert!(inactive_seconds <= began.elapsed().as_secs_f64() - 4.0);
}

#[test]
fn a_pause_names_the_call_that_is_stuck_and_completes_when_it_returns() {
    let node = FakeNode::new(2);
    let agent = start(&node, "sampling.stale_after = '1s'");
    node.gpus[1].hung.set(1);
    agent.wait_for(r#"gpu_up{gpu="1"}"#, 0.0);

    let (_, error) = finish(&mut node.command(BINARY, "pause"), 1);
    assert_contains(&error, "still holds the driver: nvml");
    assert_contains(&error, "on GPU 1 has not returned");

    node.gpus[1].hung.set(0);
    run_command(&node, "pause");
    assert!(!agent.has_mapped_file(LIBRARY));
}

#[test]
fn the_port_cannot_pause_the_agent() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");

    let mut stream = TcpStream::connect(agent.address).unwrap();
    write!(stream, "POST /control/pause HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").unwrap();
    let reply = std::io::read_to_string(stream).unwrap();

    assert!(reply.starts_with("HTTP/1.1 40"), "{reply}");
    agent.check_during_samples(10, |scrape| scrape.assert(&[("gpuwarden_paused", Some(0.0))]));
}

#[test]
fn a_pause_with_no_agent_names_the_control_socket() {
    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing");
    let (_, error) = finish(gpuwarden(["pause", "--state-dir"]).arg(missing), 1);
    assert_contains(&error, "control.sock");
}
