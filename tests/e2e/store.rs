//! The database: what outlasts a restart, and files that cannot be used.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, ProcessKind, Signal, wait_until};

use crate::{
    BINARY, assert_contains, finish, gpuwarden, records, report_rows, slurm_cgroup, start,
};

const STORE_UP: &str = r#"gpuwarden_source_up{source="store"}"#;

/// The last byte of `user_version` in SQLite's header, which holds the version of the schema.
const SCHEMA_VERSION_OFFSET: usize = 63;

fn database(node: &FakeNode) -> PathBuf {
    fs::create_dir_all(node.state_folder()).unwrap();
    node.state_folder().join("gpuwarden.db")
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/databases")
}

fn fixture(schema_version: u8) -> PathBuf {
    fixtures().join(format!("{schema_version}.db"))
}

fn start_with_store(node: &FakeNode, settings: &str) -> Agent {
    let agent = start(node, settings);
    agent.wait_for(STORE_UP, 1.0);
    agent
}

#[test]
fn only_the_agents_user_may_read_the_database() {
    let node = FakeNode::new(1);
    let _agent = start_with_store(&node, "");
    assert_eq!(database(&node).metadata().unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn a_restart_neither_forgets_a_fault_nor_counts_it_again() {
    let node = FakeNode::new(2);
    let mut agent = start_with_store(&node, "");
    node.log(&FakeDriverState::xid_line(0, 79, "GPU has fallen off the bus."));
    wait_until("the incident is stored", || records(&node, "incidents")[0]["id"] == 1);
    agent.stop(Signal::SIGKILL);

    // The next run knows the fault from its first scrape, and an operator acknowledges it.
    let mut agent = start(&node, "");
    agent.scrape().assert(&[
        (r#"gpuwarden_incident_info{id="1",xid="79"}"#, Some(1.0)),
        (r#"gpu_health{gpu="0"}"#, Some(2.0)),
    ]);
    finish(&mut node.command(BINARY, "uncordon"), 0);
    agent.stop(Signal::SIGTERM);

    // The kernel shows its old records again, as a new file. Only the one that it added while the
    // agent was down counts.
    node.write("kmsg", &fs::read_to_string(node.kernel_log()).unwrap());
    node.log(&FakeDriverState::xid_line(1, 63, "Row Remapper"));
    let mut agent = start(&node, "");
    let scrape = agent.wait_for(r#"gpu_xid_errors_total{xid="63"}"#, 1.0);
    scrape
        .assert(&[(r#"gpu_xid_errors_total{xid="79"}"#, None), ("gpuwarden_incident_info", None)]);
    agent.stop(Signal::SIGTERM);

    // A new boot numbers its records from zero, and they count.
    node.set_boot_id("second");
    node.write("kmsg", "");
    node.log(&FakeDriverState::xid_line(1, 143, "before the agent started"));
    start(&node, "").wait_for(r#"gpuwarden_incident_info{id="2",xid="143"}"#, 1.0);
}

#[test]
fn idle_clocks_and_the_gpus_seen_outlast_a_restart() {
    let node = FakeNode::new(2);
    let mut agent = start(&node, "idle.after = '4s'");
    agent.wait_for(r#"gpu_idle{gpu="0"}"#, 1.0);
    agent.stop(Signal::SIGTERM);

    node.gpu_count.set(1);
    let agent = start(&node, "idle.after = '4s'");
    let first = agent.scrape_until("a verdict", |scrape| scrape.get("gpu_idle").is_some());
    first.assert(&[("gpu_idle", Some(1.0)), (r#"gpu_up{gpu="1"}"#, Some(0.0))]);
    agent.wait_for(r#"gpu_anomaly{gpu="1",kind="gpu_missing"}"#, 1.0);
}

#[test]
fn a_newer_database_is_refused_and_left_as_it_is() {
    let node = FakeNode::new(1);
    let mut bytes = fs::read(fixture(2)).unwrap();
    bytes[SCHEMA_VERSION_OFFSET] = 99;
    fs::write(database(&node), &bytes).unwrap();

    for mut command in [node.run(BINARY, ""), node.command(BINARY, "incidents")] {
        let (_, error) = finish(&mut command, 1);
        assert_contains(&error, "version 99 of the schema");
    }
    assert!(fs::read(database(&node)).unwrap() == bytes);
}

#[test]
fn a_corrupt_database_is_set_aside_and_not_deleted() {
    let whole = fs::read(fixture(2)).unwrap();
    let text = b"not a database, but long enough to be taken for one".repeat(9);
    let truncated = whole[..5_000].to_vec();
    let mut overwritten = whole;
    overwritten[4_096..].fill(0xa5);

    for bytes in [text, truncated, overwritten] {
        let node = FakeNode::new(1);
        fs::write(database(&node), &bytes).unwrap();
        let agent = start_with_store(&node, "");

        let warning = agent.wait_for_log("corrupt");
        let set_aside_path = warning.split_whitespace().last().unwrap();
        assert!(fs::read(set_aside_path).unwrap() == bytes);
    }
}

/// Checks the incidents of a fixture: one that was accepted, and then one that is still open.
fn assert_incidents_are_whole(node: &FakeNode) {
    let incidents = records(node, "incidents");
    assert_eq!(incidents[0]["causes"].as_array().unwrap().len(), 1);
    assert_eq!(incidents[1]["resolution"], "accepted");

    let recording = node.write("recording.json", &records(node, "incidents 2").to_string());
    let (replayed, _) = finish(gpuwarden(["replay"]).arg(recording), 0);
    assert_contains(&replayed, "xid critical raised");

    let (details, _) = finish(node.command(BINARY, "incidents").arg("2"), 0);
    assert_contains(&details, "fallen off the bus");
}

/// Checks a database that `write_a_fixture` wrote, before and after the agent migrates it.
fn assert_opens_whole(file: &Path) {
    let node = FakeNode::new(2);
    node.gpus[0].remap_failed.set(1);
    fs::copy(file, database(&node)).unwrap();
    node.configure("");
    let ledger = || report_rows(node.command(BINARY, "report"), "--since=2026-01-01 --job=7");
    let action_count = || records(&node, "actions").as_array().unwrap().len();

    // Between an upgrade and the agent's restart, commands find the old version.
    let ledger_before = ledger();
    assert_eq!(ledger_before.len(), 1);
    assert_eq!(action_count(), 3);

    let mut agent = start_with_store(&node, "state.retention = '3650d'");
    let scrape = agent.check_during_samples(2 * 10, |_| {});
    scrape.assert(&[(r#"gpuwarden_incident_info{id="2",xid="79"}"#, Some(1.0))]);
    agent.stop(Signal::SIGTERM);

    assert_eq!(ledger(), ledger_before);
    assert_eq!(action_count(), 3);
    assert_incidents_are_whole(&node);
}

#[test]
fn a_database_of_each_version_opens_whole() {
    const FIRST_RELEASED_VERSION: u8 = 2;
    let node = FakeNode::new(1);
    start_with_store(&node, "").stop(Signal::SIGTERM);
    let current_version = fs::read(database(&node)).unwrap()[SCHEMA_VERSION_OFFSET];
    assert!(current_version >= FIRST_RELEASED_VERSION);

    for version in FIRST_RELEASED_VERSION..=current_version {
        println!("schema {version}");
        assert!(fixture(version).exists(), "add a fixture of version {version}");
        assert_opens_whole(&fixture(version));
    }
}

#[test]
#[ignore = "writes the fixture of a new version of the schema"]
fn write_a_fixture() {
    let node = FakeNode::new(2);
    node.gpus[0].remap_failed.set(1);
    node.start_process(7, 1, 40_000, &slurm_cgroup(7));
    node.gpus[1].add_process(ProcessKind::Compute, 7, 1 << 30);
    let mut agent = start(&node, "host.node_name = 'gpu-17'\ncost.gpu_hour.H100 = 3.5");

    // The failed remapping opens the first incident, which is accepted.
    agent.wait_for("gpuwarden_incident_info", 1.0);
    finish(node.command(BINARY, "uncordon").arg("--accept"), 0);
    agent.check_during_samples(2 * 30, |_| {});

    // The second incident stays open.
    node.log(&[63, 79].map(|code| FakeDriverState::xid_line(1, code, "a fault")).join("\n"));
    agent.wait_for("gpuwarden_incident_info", 1.0);
    agent.stop(Signal::SIGTERM);

    let bytes = fs::read(database(&node)).unwrap();
    let mut file = fs::File::create_new(fixture(bytes[SCHEMA_VERSION_OFFSET])).unwrap();
    file.write_all(&bytes).unwrap();
}
