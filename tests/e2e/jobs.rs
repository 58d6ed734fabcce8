//! From the driver's process lists, through `/proc`, to job series.

use gpuwarden_harness::ProcessKind::{Compute, Graphics, Mps};
use gpuwarden_harness::{FakeNode, Signal};
use serde_json::json;

use crate::{records, slurm_cgroup, start};

const POD: &str = "9bae09e2-4915-4b72-9d8c-7fee112371b5";

/// Processes of a Slurm job, a pod, a service and a plain user, and one that `/proc` does not show.
fn node_with_every_kind_of_process() -> FakeNode {
    let node = FakeNode::new(2);
    node.start_process(1, 1, 0, &slurm_cgroup(10));
    node.start_process(2, 1, 0, &format!("0::/kubepods/pod{POD}/{}\n", "ab".repeat(32)));
    node.start_process(3, 1, 4_000_100, "0::/system.slice/a\"b\\x2dc.service\n");
    node.start_process(4, 1, 4_000_100, "0::/\n");
    for (gpu, kind, pid, bytes) in [
        (0, Compute, 1, 100),
        (0, Graphics, 1, 100),
        (0, Mps, 2, 200),
        (1, Graphics, 3, 300),
        (1, Compute, 4, u64::MAX),
        (1, Compute, 5, 500),
    ] {
        node.gpus[gpu].add_process(kind, pid, bytes);
    }
    node
}

#[test]
fn compute_graphics_and_mps_processes_each_count_once() {
    let node = node_with_every_kind_of_process();
    let agent = start(&node, "");
    let scrape =
        agent.wait_for(r#"gpu_job_memory_used_bytes{scheduler="none",job_id="unknown"}"#, 500.0);

    let pod_memory =
        format!(r#"gpu_job_memory_used_bytes{{scheduler="kubernetes",job_id="{POD}"}}"#);
    scrape.assert(&[
        (r#"gpu_job_info{scheduler="slurm",job_id="10",gpu="0",user="root"}"#, Some(1.0)),
        (r#"gpu_job_memory_used_bytes{job_id="10"}"#, Some(100.0)),
        (&pod_memory, Some(200.0)),
        (r#"gpu_job_memory_used_bytes{job_id="a\"b\\x2dc.service"}"#, Some(300.0)),
        (r#"gpu_job_info{job_id="uid-4000100",gpu="1",user="4000100"}"#, Some(1.0)),
        // The driver gives `u64::MAX` when it does not know a process's memory.
        (r#"gpu_job_memory_used_bytes{job_id="uid-4000100"}"#, None),
    ]);
}

#[test]
fn status_gives_a_process_with_its_job_step_and_cgroup() {
    let node = node_with_every_kind_of_process();
    let agent = start(&node, "");
    agent.wait_for(r#"gpu_job_memory_used_bytes{job_id="10"}"#, 100.0);

    let expected = json!({
        "pid": 1,
        "is_daemon": false,
        "utilization_ratio": null,
        "memory_used_bytes": 100,
        "scheduler": "slurm",
        "job_id": "10",
        "user": "root",
        "step": "0",
        "pod_uid": null,
        "container_id": null,
        "cgroup": "/system.slice/slurmstepd.scope/job_10/step_0/user/task_0",
    });
    assert_eq!(records(&node, "status")["gpus"][0]["processes"][0], expected);
}

#[test]
fn a_job_turns_idle_hands_its_pid_to_another_and_goes() {
    let node = FakeNode::new(1);
    node.start_process(7, 100, 0, &slurm_cgroup(1));
    node.gpus[0].add_process(Compute, 7, 100);
    let agent = start(&node, "idle.after = '1s'");
    agent.wait_for(r#"gpu_job_idle{job_id="1"}"#, 1.0);
    agent.wait_for_log("job_id=\"1\"");

    // The same pid with a later start time is another process.
    node.start_process(7, 200, 0, &slurm_cgroup(2));
    let scrape = agent.wait_for(r#"gpu_job_info{job_id="2"}"#, 1.0);
    scrape.assert(&[(r#"gpu_job_info{job_id="1"}"#, None)]);

    node.gpus[0].remove_process(7);
    let scrape =
        agent.scrape_until("no job series", |scrape| scrape.all("gpu_job_info").is_empty());
    scrape.assert(&[("gpu_job_idle", None), ("gpu_job_memory_used_bytes", None)]);
}

#[test]
fn slurm_inside_a_pod_counts_once_the_setting_says_so() {
    let node = FakeNode::new(1);
    let nested_cgroup = slurm_cgroup(93).replace("::", &format!("::/kubepods/pod{POD}"));
    node.start_process(7, 1, 0, &nested_cgroup);
    node.gpus[0].add_process(Compute, 7, 100);
    let agent = start(&node, "");
    agent.wait_for(r#"gpu_job_info{scheduler="kubernetes"}"#, 1.0);

    node.configure("owners.trust_nested_slurm = true");
    agent.signal(Signal::SIGHUP);
    let scrape = agent.wait_for(r#"gpu_job_info{scheduler="slurm",job_id="93"}"#, 1.0);
    assert_eq!(scrape.all("gpu_job_info").len(), 1);
}

#[test]
fn a_process_list_that_is_too_long_is_unknown_and_never_served_in_part() {
    let node = FakeNode::new(1);
    node.start_process(1, 1, 0, &slurm_cgroup(1));
    for pid in 1..=512 {
        node.gpus[0].add_process(Compute, pid, 1);
    }
    let agent = start(&node, "");
    agent.wait_for(r#"gpu_job_memory_used_bytes{job_id="unknown"}"#, 511.0);

    // This is one more than a list holds.
    node.gpus[0].add_process(Compute, 513, 1);
    let scrape = agent
        .scrape_until("unknown jobs", |scrape| scrape.all("gpu_job_memory_used_bytes").is_empty());
    scrape.assert(&[("gpu_job_idle", None)]);
    agent.wait_for_log("cannot read compute_processes");

    node.gpus[0].remove_process(2);
    agent.wait_for(r#"gpu_job_memory_used_bytes{job_id="1"}"#, 1.0);
}
