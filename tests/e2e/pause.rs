//! `pause` and `resume`.

use gpuwarden_harness::{FakeNode, Profile, Signal, wait_until};

use crate::{BINARY, assert_contains, finish, gpuwarden, start};

const LIBRARY: &str = "libfake_driver";

fn order(node: &FakeNode, command: &str) -> String {
    finish(&mut node.command(BINARY, command), 0).0
}

#[test]
fn a_pause_lets_go_of_everything_and_resume_finds_a_new_driver() {
    let node = FakeNode::of(&[Profile::A100; 2]);
    node.install_dcgm(4);
    let agent = start(&node, "dcgm.profiling = true");
    wait_until("DCGM is in use", || node.dcgm.locking_watches.get() > 0);
    assert!(agent.has_loaded(LIBRARY));

    assert_contains(&order(&node, "pause"), "has let go of the driver");
    let held = [&node.sessions, &node.objects, &node.dcgm.embedded_engines, &node.dcgm.groups];
    assert_eq!(held.map(|cell| cell.get()), [0; 4]);
    assert!(!agent.has_loaded(LIBRARY));
    agent.wait_for("gpuwarden_paused", 1.0).assert(&[
        ("gpu_power_watts", None),
        ("gpu_idle", None),
        ("gpu_anomaly", None),
    ]);

    node.set_driver_version([590, 48, 1]);
    node.gpu_count.set(1);
    node.gpus[0].ecc_corrected.set(5_000_000);
    assert_contains(&order(&node, "resume"), "resumed");
    agent.wait_for(r#"gpu_info{gpu="0",driver_version="590.48.01"}"#, 1.0);
    agent.watch(20, |scrape| scrape.assert(&[(r#"gpu_anomaly{gpu="0"}"#, None)]));
    assert_contains(&order(&node, "resume"), "was not paused");
}

#[test]
fn a_pause_outlasts_a_restart() {
    let node = FakeNode::new(1);
    let mut agent = start(&node, "");
    order(&node, "pause");
    agent.signal(Signal::SIGKILL);
    agent.wait();

    let calls = node.calls.get();
    let agent = start(&node, "");
    agent.wait_for("gpuwarden_paused", 1.0);
    assert_eq!((node.calls.get(), agent.has_loaded(LIBRARY)), (calls, false));
    order(&node, "resume");
    agent.wait_for("gpu_up", 1.0);
    drop(agent);
    start(&node, "").wait_for("gpu_up", 1.0);
}

#[test]
fn a_pause_for_a_time_ends_by_itself_and_is_not_idle_time() {
    let node = FakeNode::new(1);
    let began = std::time::Instant::now();
    let agent = start(&node, "");
    finish(node.command(BINARY, "pause").args(["--for", "4s"]), 0);
    agent.wait_for_all(&[("gpuwarden_paused", 1.0), ("gpuwarden_paused", 0.0)]);
    let inactive = agent.wait_for("gpu_idle", 0.0).get("gpu_inactive_duration_seconds").unwrap();
    assert!(inactive <= began.elapsed().as_secs_f64() - 4.0);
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
    order(&node, "pause");
    assert!(!agent.has_loaded(LIBRARY));
}

#[test]
fn the_port_cannot_pause_the_agent() {
    use std::io::{Read, Write};
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    let mut stream = std::net::TcpStream::connect(agent.address).unwrap();
    write!(stream, "POST /control/pause HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 40"), "{reply}");
    agent.watch(10, |scrape| scrape.assert(&[("gpuwarden_paused", Some(0.0))]));

    let elsewhere = node.path().join("elsewhere");
    assert_contains(
        &finish(gpuwarden(["pause", "--state-dir"]).arg(elsewhere), 1).1,
        "control.sock",
    );
}
