//! dcgm-exporter's labels, in its spelling and order. Those of pods are among the system tests.

use gpuwarden_harness::{
    Agent, FakeDriverState, FakeNode, GpuModel, MIB, ProcessKind, Scrape, Series, code,
};

use super::launch::serve;
use crate::slurm_cgroup;

const TEMPERATURE: &str = "DCGM_FI_DEV_GPU_TEMP";

/// The labels that say where the second GPU is.
const LOCATION: &str = r#"pci_bus_id="00000000:20:00.0",device="nvidia1""#;

fn series_lines(scrape: &Scrape) -> Vec<&str> {
    scrape.text.lines().filter(|line| !line.starts_with('#')).collect()
}

/// The labels of the second GPU up to the host's name, when no flag changes them.
fn usual_labels() -> String {
    let uuid = FakeDriverState::uuid(1);
    format!(r#"gpu="1",UUID="{uuid}",{LOCATION},modelName="NVIDIA H100 80GB HBM3""#)
}

/// Checks the one line that these rows and flags give for the second GPU.
#[track_caller]
fn assert_only_line(rows: &[&str], flags: &str, expected: &str) {
    let node = FakeNode::new(2);
    let agent = serve(&node, rows, &format!("-d g:1 {flags}"));
    let scrape = agent.scrape_until("a series", |scrape| !scrape.series.is_empty());
    assert_eq!(series_lines(&scrape), [expected]);
}

/// "1" for GPU 1, and "1.4" for its MIG instance 4.
fn device_name(series: &Series) -> String {
    let gpu = &series.labels["gpu"];
    match series.labels.get("GPU_I_ID") {
        Some(instance) => format!("{gpu}.{instance}"),
        None => gpu.clone(),
    }
}

/// Waits until the series have these `hpc_job` labels, in order. An empty one stands for none.
#[track_caller]
fn wait_for_jobs(agent: &Agent, expected: &[&str]) {
    let job_of = |series: &Series| series.labels.get("hpc_job").cloned().unwrap_or_default();
    agent.scrape_until("the jobs", |scrape| {
        let jobs: Vec<_> = scrape.series.iter().map(job_of).collect();
        jobs == expected
    });
}

#[test]
fn a_legacy_name_has_the_host_label_with_a_capital() {
    let expected = format!(r#"{TEMPERATURE}{{{},Hostname="n1"}} 29"#, usual_labels());
    assert_only_line(&[TEMPERATURE], "", &expected);
}

#[test]
fn a_current_name_has_the_host_label_in_lower_case() {
    let power = "DCGM_FI_DEV_BOARD_POWER_WATTS";
    let expected = format!(r#"{power}{{{},hostname="n1"}} 100.000000"#, usual_labels());
    assert_only_line(&[power], "", &expected);
}

#[test]
fn a_flag_chooses_the_host_label() {
    let expected = format!(r#"{TEMPERATURE}{{{},hostname="n1"}} 29"#, usual_labels());
    assert_only_line(&[TEMPERATURE], "--hostname-label hostname", &expected);
}

#[test]
fn flags_and_label_rows_change_the_labels_and_a_repeated_row_adds_nothing() {
    let serial = "DCGM_FI_DEV_SERIAL";
    let uuid = FakeDriverState::uuid(1);
    let labels = format!(r#"gpu="1",uuid="{uuid}",{LOCATION},modelName="NVIDIA-H100-80GB-HBM3""#);
    let expected = format!(r#"{TEMPERATURE}{{{labels},{serial}="1650000000001"}} 29"#);

    let rows = [TEMPERATURE, &format!("{serial}, label"), TEMPERATURE];
    assert_only_line(&rows, "-n -o -rbmn", &expected);
}

#[test]
fn instances_stand_in_their_boards_place_unless_devices_are_chosen() {
    let node = FakeNode::with_profiles(&[GpuModel::H100, GpuModel::A100Mig]);
    for (flags, expected) in [
        ("", "0 1.3 1.4 1.5 1.6"),
        ("-d g", "0 1"),
        ("-d i", "1.3 1.4 1.5 1.6"),
        ("-d g:1+i", "1 1.3 1.4 1.5 1.6"),
    ] {
        let agent = serve(&node, &[TEMPERATURE], flags);
        agent.scrape_until(expected, |scrape| {
            let devices: Vec<_> = scrape.series.iter().map(device_name).collect();
            devices.join(" ") == expected
        });
    }
}

#[test]
fn an_instance_has_its_memory_and_the_labels_of_its_profile_and_id() {
    let node = FakeNode::with_profiles(&[GpuModel::H100, GpuModel::A100Mig]);
    node.gpus[1].instances[1].memory_used_bytes.set(7 * MIB);
    let agent = serve(&node, &["DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_FB_FREE"], "");
    let scrape = agent.wait_for_all(&[
        (r#"DCGM_FI_DEV_FB_USED{GPU_I_ID="4"}"#, 7.0),
        (r#"DCGM_FI_DEV_FB_FREE{GPU_I_ID="4"}"#, 19_961.0),
    ]);

    let ending = r#"80GB",GPU_I_PROFILE="2g.20gb",GPU_I_ID="4",Hostname="n1"} 7"#;
    assert!(series_lines(&scrape).iter().any(|line| line.ends_with(ending)), "{}", scrape.text);
}

#[test]
fn hpc_job_needs_no_prolog() {
    let node = FakeNode::new(2);
    for (pid, job) in [(1, 70), (2, 70), (3, 71)] {
        node.start_process(pid, 1, 0, &slurm_cgroup(job));
        node.gpus[0].add_process(ProcessKind::Compute, pid, MIB);
    }
    let agent = serve(&node, &[TEMPERATURE], "");
    wait_for_jobs(&agent, &["70", "71", ""]);
}

#[test]
fn a_job_that_a_mapping_file_names_twice_has_one_series() {
    let node = FakeNode::new(2);
    std::fs::create_dir(node.path().join("jobs")).unwrap();
    node.write("jobs/1", "80\n80\na\"b\\c\n");
    let agent = serve(&node, &[TEMPERATURE], "--hpc-job-mapping-dir jobs");
    wait_for_jobs(&agent, &["", "80", "a\"b\\c"]);
}

#[test]
fn a_lost_gpu_has_only_its_xid_and_the_others_go_on() {
    let node = FakeNode::new(2);
    let agent = serve(&node, &[TEMPERATURE, "DCGM_FI_DEV_XID_ERRORS"], "");
    agent.scrape_until("both GPUs", |scrape| scrape.values("") == [29.0, 29.0, 0.0, 0.0]);

    node.gpus[1].error.set(code::GPU_IS_LOST.into());
    node.log(&FakeDriverState::xid_line(1, 79, "GPU has fallen off the bus."));
    agent.scrape_until("one GPU", |scrape| scrape.values("") == [29.0, 0.0, 79.0]);
    assert_eq!(agent.get("/health").text(), "OK");
}
