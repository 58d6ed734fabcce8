//! MIG instances beside whole GPUs.

use gpuwarden_harness::{FakeNode, GpuModel, MIB, ProcessKind, Scrape, wait_until};

use crate::{slurm_cgroup, start};

fn instances(scrape: &Scrape) -> Vec<&str> {
    scrape.all("gpu_mig_info").iter().map(|series| &*series.labels["mig_instance"]).collect()
}

#[test]
fn each_instance_has_its_memory_activity_and_jobs_and_the_board_is_shown_once() {
    let node = FakeNode::new(2);
    let gpu = &node.gpus[1];
    gpu.mig_mode.set(1);
    for (slot, instance_id, job, activity_percent) in [(0, 1, 10, 60), (1, 2, 11, 0)] {
        let instance = gpu.create_instance(slot, instance_id, 3);
        instance.engines.graphics.set(activity_percent);
        instance.memory_used_bytes.set(u64::from(job) * MIB);
        node.start_process(job, 1, 0, &slurm_cgroup(job));
        gpu.add_mig_process(Some(slot), ProcessKind::Compute, job, MIB);
    }
    let agent = start(&node, "idle.after = '2s'");

    let scrape = agent.wait_for_all(&[
        (r#"gpu_job_idle{job_id="11"}"#, 1.0),
        (r#"gpu_job_idle{job_id="10"}"#, 0.0),
        (r#"gpu_job_info{job_id="10",gpu="1",mig_instance="1"}"#, 1.0),
        (r#"gpu_mig_engine_active_ratio{mig_instance="1",engine="graphics"}"#, 0.6),
        (r#"gpu_idle{gpu="1"}"#, 0.0),
    ]);
    assert_eq!(scrape.values("gpu_mig_idle"), [0.0, 1.0]);
    let used_bytes = [(10 * MIB) as f64, (11 * MIB) as f64];
    assert_eq!(scrape.values("gpu_mig_memory_used_bytes"), used_bytes);
    assert_eq!(scrape.all("gpu_power_watts").len(), 2);

    let instance_series = scrape.all(r#"{mig_instance="1"}"#);
    let mig_series = instance_series.iter().filter(|series| series.name.starts_with("gpu_mig"));
    assert!(mig_series.count() <= 15);
}

#[test]
fn instances_are_followed_as_they_come_go_and_are_replaced() {
    let node = FakeNode::with_profiles(&[GpuModel::A100Mig]);
    let gpu = &node.gpus[0];
    let agent = start(&node, "");
    agent.scrape_until("four instances", |scrape| instances(scrape) == ["3", "4", "5", "6"]);

    // Instance 4 goes, and instance 5 is split into two compute instances.
    gpu.instances[1].destroy();
    let uuids = [2, 4].map(|slot| gpu.create_instance(slot, 5, 1).uuid()).join(",");
    node.send_mig_change(0);
    let scrape = agent.wait_for(&format!(r#"gpu_mig_info{{mig_uuid="{uuids}"}}"#), 1.0);
    assert_eq!(instances(&scrape), ["3", "5", "6"]);

    // MIG is turned off, and the driver sends no event about it.
    gpu.mig_mode.set(0);
    agent.scrape_until("no instance", |scrape| instances(scrape).is_empty());
    agent.wait_for("gpu_utilization_ratio", 0.0);
}

#[test]
fn without_an_activity_reading_an_instance_is_never_idle() {
    let node = FakeNode::with_profiles(&[GpuModel::A100Mig, GpuModel::A100]);
    node.start_process(7, 1, 0, &slurm_cgroup(7));
    node.gpus[0].add_mig_process(Some(0), ProcessKind::Compute, 7, MIB);
    let agent = start(&node, "idle.after = '2s'");

    let scrape = agent.wait_for_all(&[(r#"gpu_idle{gpu="1"}"#, 1.0), ("gpu_job_info", 1.0)]);
    scrape.assert(&[
        (r#"gpu_idle{gpu="0"}"#, None),
        ("gpu_mig_idle", None),
        ("gpu_job_idle", None),
    ]);
}

#[test]
fn the_drivers_sample_buffers_are_freed_when_an_instance_goes() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    agent.wait_for(r#"gpu_engine_active_ratio{engine="sm"}"#, 0.0);
    let before = node.unfreed_objects.get();

    node.gpus[0].mig_mode.set(1);
    node.gpus[0].create_instance(0, 1, 7);
    node.send_mig_change(0);
    agent.wait_for("gpu_mig_idle", 0.0);
    assert!(node.unfreed_objects.get() > before);

    node.gpus[0].mig_mode.set(0);
    node.send_mig_change(0);
    wait_until("the samples are freed", || node.unfreed_objects.get() == before);
}
