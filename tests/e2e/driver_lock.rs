//! The driver-wide lock, and the threads that keep one GPU's trouble from the others.

use std::time::{Duration, Instant};

use gpuwarden_harness::{Agent, FakeNode, GpuModel, MIB, ProcessKind, Signal, wait_until};

use crate::{slurm_cgroup, start, start_slurm_job};

const JOB_MEMORY_BYTES: u64 = 500 * MIB;

/// How many of the agent's threads read GPUs.
fn reader_threads(agent: &Agent) -> usize {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().flatten();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name == "gpus\n").count()
}

#[test]
fn while_a_gpu_hangs_the_others_are_read_and_the_lock_is_left_alone() {
    for driver_branch in [535, 550] {
        let node = FakeNode::new(4);
        node.set_driver_version([driver_branch, 129, 3]);
        start_slurm_job(&node, 0, 11, JOB_MEMORY_BYTES);
        let agent = start(&node, "");
        agent.wait_for(r#"gpu_job_info{job_id="11"}"#, 1.0);

        node.gpus[1].hung.set(1);
        agent.wait_for(r#"gpu_up{gpu="1"}"#, 0.0);
        start_slurm_job(&node, 2, 12, JOB_MEMORY_BYTES);
        node.gpus[3].instant_milliwatts.set(250_000);
        agent.wait_for(r#"gpu_power_watts{gpu="3"}"#, 250.0);

        // This is longer than any process list stays fresh without being published again.
        agent.check_during_samples(3 * 160, |scrape| {
            assert_eq!(scrape.values("gpu_up"), [1.0, 0.0, 1.0, 1.0]);
            let memory_bytes = scrape.get(r#"gpu_job_memory_used_bytes{job_id="11"}"#);
            assert_eq!(memory_bytes, Some(JOB_MEMORY_BYTES as f64));
        });
        assert_eq!(node.costs.driver_wide_calls_while_stuck.get(), 0);

        node.gpus[1].hung.set(0);
        agent.wait_for(r#"gpu_job_info{job_id="12"}"#, 1.0);
    }
}

#[test]
fn stuck_gpus_keep_a_thread_each_and_all_share_one_again_afterwards() {
    let node = FakeNode::new(4);
    let agent = start(&node, "sampling.stale_after = '1s'");
    for gpu in &node.gpus[..3] {
        gpu.hung.set(1);
    }
    agent.scrape_until("one GPU left", |scrape| scrape.values("gpu_up") == [0.0, 0.0, 0.0, 1.0]);
    wait_until("each has a thread", || reader_threads(&agent) == 4);
    agent.check_during_samples(20, |_| assert!(reader_threads(&agent) <= 4));

    for gpu in &node.gpus[..3] {
        gpu.hung.set(0);
    }
    wait_until("one thread is left", || reader_threads(&agent) == 1);
    agent.scrape_until("every GPU", |scrape| scrape.values("gpu_up") == [1.0; 4]);
}

#[test]
fn a_list_call_that_waits_for_a_jobs_stuck_call_is_named_and_lists_resume_afterwards() {
    let node = FakeNode::new(2);
    let agent = start(&node, "sampling.stale_after = '1s'");
    node.lock_held_by_a_job.set(1);
    agent.scrape_until("the stuck call", |scrape| {
        let calls = scrape.all("gpuwarden_stuck_call_seconds");
        calls.iter().any(|call| call.labels["call"].contains("RunningProcesses"))
    });

    node.lock_held_by_a_job.set(0);
    start_slurm_job(&node, 1, 11, JOB_MEMORY_BYTES);
    agent.wait_for(r#"gpu_job_info{job_id="11"}"#, 1.0);
    assert_eq!(node.costs.driver_wide_calls_while_stuck.get(), 0);
}

#[test]
fn seven_mig_instances_take_the_lock_no_more_often_than_a_whole_gpu() {
    for is_unprivileged in [false, true] {
        let node = FakeNode::with_profiles(&[GpuModel::A100Mig]);
        node.unprivileged.set(is_unprivileged.into());
        for slot in 4..7 {
            node.gpus[0].create_instance(slot, slot as u64 + 3, 1);
        }
        node.start_process(11, 1, 0, &slurm_cgroup(11));
        node.gpus[0].add_mig_process(Some(5), ProcessKind::Compute, 11, MIB);
        let agent = start(&node, "");
        agent.wait_for(r#"gpu_job_info{job_id="11",mig_instance="8"}"#, 1.0);

        let began = Instant::now();
        let calls_before = node.costs.driver_wide_calls.get();
        agent.check_during_samples(100, |_| {});

        // The budget is one call a second. Without root, one process list takes seven calls in a
        // row, and the agent makes up for them by waiting afterwards.
        let burst = if is_unprivileged { 8 } else { 0 };
        let allowed = began.elapsed().as_secs() + burst;
        let calls = node.costs.driver_wide_calls.get() - calls_before;
        assert!(calls <= allowed, "{calls} calls, and {allowed} are allowed");
    }
}

#[test]
fn a_storm_of_ecc_errors_is_critical_although_every_call_takes_half_a_second() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    node.gpus[0].call_microseconds.set(500_000);
    agent.wait_for_log("the driver is slow");

    let calls_before = node.gpus[0].calls.get();
    node.gpus[0].ecc_corrected.rise(17_700);
    agent.wait_for(r#"gpu_anomaly{kind="ecc_rate",severity="critical"}"#, 1.0);

    // The poller's unit test allows ten calls. Here a step of the engine and a scrape come on top.
    let calls = node.gpus[0].calls.get() - calls_before;
    assert!(calls <= 15, "{calls} calls");
}

#[test]
fn the_time_for_which_the_agent_was_stopped_is_not_blamed_on_the_driver() {
    let node = FakeNode::new(2);
    let agent = start(&node, "sampling.stale_after = '8s'");

    // A call is under way from before the stop until after it.
    node.gpus[0].hung.set(1);
    wait_until("the call has been left behind", || reader_threads(&agent) == 2);

    // The stop lasts longer than a call may take.
    agent.signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_secs(10));
    agent.signal(Signal::SIGCONT);
    agent.check_during_samples(10, |_| {});

    node.gpus[0].hung.set(0);
    agent.check_during_samples(40, |scrape| {
        assert!(scrape.all("gpu_anomaly").is_empty(), "{}", scrape.text)
    });
    let log = agent.stderr();
    assert!(!log.contains("stuck"));
    assert!(!log.contains("driver_stalled"));
}
