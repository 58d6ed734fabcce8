//! A driver that is absent, late, lost or stuck.

use gpuwarden_harness::{FakeNode, Signal, code, wait_until};

use crate::{assert_contains, start};

#[test]
fn without_a_driver_it_says_so_once_serves_and_picks_it_up() {
    let node = FakeNode::new(2);
    node.error.set(code::DRIVER_NOT_LOADED.into());
    let agent = start(&node, "");
    agent.scrape().assert(&[("gpuwarden_driver_up", Some(0.0)), ("gpu_up", None)]);
    assert_eq!(agent.get("/healthz").status, 200);
    wait_until("it has tried again", || node.calls.get() >= 3);
    assert_eq!(agent.log().matches("kernel driver is not loaded").count(), 1);

    node.error.set(code::LIB_RM_VERSION_MISMATCH.into());
    agent.wait_for_log("differ in version");
    assert_contains(
        agent.get("/api/v1/status").json()["driver"]["error"].as_str().unwrap(),
        "NVML",
    );

    node.error.set(0);
    agent.wait_for(r#"gpu_up{gpu="1"}"#, 1.0).assert(&[("gpuwarden_driver_up", Some(1.0))]);
}

#[test]
fn a_library_whose_folder_appears_later_is_found() {
    let node = FakeNode::without_library(&[gpuwarden_harness::Profile::H100]);
    let agent = start(&node, "");
    // On a machine with a driver of its own, the loader finds that one in the meantime.
    if agent.get("/api/v1/status").json()["driver"]["error"]
        .as_str()
        .is_some_and(|e| e.contains("cannot load"))
    {
        assert_contains(&agent.wait_for_log("no driver"), "Install the NVIDIA driver");
    } else {
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            b"skipped: this machine has libnvidia-ml.so.1\n",
        );
        return;
    }
    node.install_library();
    agent.wait_for("gpu_up", 1.0);
}

#[test]
fn a_driver_that_is_replaced_is_found_anew() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    node.error.set(code::DRIVER_NOT_LOADED.into());
    agent
        .wait_for("gpuwarden_driver_up", 0.0)
        .assert(&[("gpu_up", Some(0.0)), ("gpu_power_watts", None)]);
    wait_until("the old session is shut down", || node.sessions.get() == 0);

    node.set_driver_version([590, 48, 1]);
    node.error.set(0);
    agent.wait_for("gpu_up", 1.0).assert(&[(r#"gpu_info{driver_version="590.48.01"}"#, Some(1.0))]);
}

#[test]
fn a_lost_gpu_is_down_without_waiting_to_go_stale_and_returns() {
    let node = FakeNode::new(2);
    let agent = start(&node, "sampling.stale_after = '1h'");
    node.gpus[0].error.set(code::GPU_IS_LOST.into());
    agent.wait_for(r#"gpu_up{gpu="0"}"#, 0.0).assert(&[(r#"gpu_up{gpu="1"}"#, Some(1.0))]);
    let calls = node.gpus[0].calls.get();
    wait_until("it has tried again", || node.gpus[0].calls.get() >= calls + 2);
    node.gpus[0].error.set(0);
    agent.wait_for_log("answers again");
    agent.wait_for(r#"gpu_power_watts{gpu="0"}"#, 100.0);
    assert_eq!(agent.log().matches("GPU lost").count(), 1);
}

#[test]
fn hung_gpus_hold_up_neither_the_others_nor_shutdown() {
    let node = FakeNode::new(3);
    node.gpus[0].hung.set(1);
    let mut agent = start(&node, "sampling.stale_after = '2s'");
    agent.wait_for_log("GPU has not answered");
    let threads = agent.wait_for(r#"gpu_up{gpu="1"}"#, 1.0).get("process_threads");

    node.gpus[1].hung.set(1);
    let scrape = agent.wait_for(r#"gpu_up{gpu="1"}"#, 0.0);
    let left: Vec<_> = scrape.all(r#"{gpu="1"}"#).iter().map(|series| &*series.name).collect();
    assert_eq!(left, ["gpu_info", "gpu_up", "gpu_sample_age_seconds"]);
    agent.watch(30, |scrape| assert_eq!(scrape.get("process_threads"), threads));

    agent.signal(Signal::SIGTERM);
    assert_eq!(agent.wait().code(), Some(0));
    assert_contains(&agent.log(), "a driver call is stuck");
}

#[test]
fn a_stuck_thread_does_not_keep_its_index_when_the_gpus_are_renumbered() {
    let node = FakeNode::new(3);
    let agent = start(&node, "sampling.stale_after = '1s'");
    node.gpus[0].hung.set(1);
    agent.wait_for(r#"gpu_up{gpu="0"}"#, 0.0);
    // The call that is stuck stays so, and new ones go through.
    node.gpus[0].hung.set(2);
    node.gpu_count.set(2);
    agent.wait_for(r#"gpu_up{gpu="0"}"#, 1.0).assert(&[(r#"gpu_up{gpu="2"}"#, Some(0.0))]);
}
