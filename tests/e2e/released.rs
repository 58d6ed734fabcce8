//! What the released version has stored must open whole.
//!
//! `tests/fixtures/released` has the files that its binary wrote, and what it printed about them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, MIB, ProcessKind, Signal};
use serde_json::{Map, Value};

use crate::{BINARY, finish, slurm_cgroup, start};

/// The commands whose output is in `answers.json`. `DIR` stands for the fixtures' folder.
const COMMANDS: [&str; 9] = [
    "report --format=json --since=2020-01-01 --by=job",
    "report --format=json --since=2020-01-01 --by=user",
    "report --format=json --since=2020-01-01 --by=team",
    "report --format=json --since=2020-01-01 --by=gpu --job=7",
    "report --format=json --by=job --from DIR/ledger.jsonl",
    "report --format=json --by=gpu --from DIR/ledger.jsonl",
    "incidents --json",
    "incidents --json 2",
    "actions --json",
];

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/released")
}

fn json_output(binary: &str, node: &FakeNode, command_line: &str) -> Value {
    let mut words = command_line.split(' ');
    let mut command = node.command(binary, words.next().unwrap());
    command.args(words.map(|word| word.replace("DIR", fixtures().to_str().unwrap())));
    let (stdout, _) = finish(&mut command, 0);
    serde_json::from_str(&stdout).unwrap()
}

/// Checks that `current` has all that `released` has. A later release may only add fields.
#[track_caller]
fn assert_includes(current: &Value, released: &Value, path: &str) {
    match (current, released) {
        (Value::Object(current), Value::Object(released)) => {
            for (key, value) in released {
                let found = current.get(key).unwrap_or_else(|| panic!("{path}.{key} is missing"));
                assert_includes(found, value, &format!("{path}.{key}"));
            }
        }
        (Value::Array(current), Value::Array(released)) => {
            assert_eq!(current.len(), released.len(), "{path}");
            for (index, (found, value)) in current.iter().zip(released).enumerate() {
                assert_includes(found, value, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(current, released, "{path}"),
    }
}

/// What the released binary printed, by command line.
fn released_answers() -> Value {
    let bytes = fs::read(fixtures().join("answers.json")).unwrap();
    serde_json::from_slice(&bytes).unwrap()
}

fn assert_same_answers(node: &FakeNode) {
    let answers = released_answers();
    for command_line in COMMANDS {
        let current = json_output(BINARY, node, command_line);
        assert_includes(&current, &answers[command_line], command_line);
    }
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().to_owned()
}

/// A node whose state folder holds a copy of this fixture.
fn node_with(file: &str) -> FakeNode {
    let node = FakeNode::new(2);
    node.configure("");
    fs::create_dir(node.state_folder()).unwrap();
    fs::copy(fixtures().join(file), node.state_folder().join(file)).unwrap();
    node
}

#[test]
fn the_database_and_the_ledgers_log_give_the_same_answers_before_and_after_the_migration() {
    let node = node_with("gpuwarden.db");
    assert_same_answers(&node);

    node.gpus[0].remap_failed.set(1);
    let mut agent = start(&node, "");
    agent.wait_for(r#"gpuwarden_source_up{source="store"}"#, 1.0);
    agent.wait_for(r#"gpuwarden_incident_info{id="2",xid="79"}"#, 1.0);
    agent.stop(Signal::SIGTERM);
    assert!(!agent.stderr().contains("skipping"));
    assert_same_answers(&node);
}

#[test]
fn the_recording_replays_to_its_incident() {
    let node = FakeNode::new(1);
    let answers = released_answers();
    let recording = node.write("incident.json", &answers["incidents --json 2"].to_string());
    assert_includes(&replayed_events(BINARY, &recording), &answers["replay"], "replay");
}

fn replayed_events(binary: &str, recording: &Path) -> Value {
    let mut replay = Command::new(binary);
    let (printed, _) = finish(replay.args(["replay", "--json"]).arg(recording), 0);
    let mut summary: Value = serde_json::from_str(&printed).unwrap();
    assert!(!summary["events"].as_array().unwrap().is_empty());
    summary["events"].take()
}

#[test]
fn the_pause_file_of_another_boot_does_not_hold() {
    let node = node_with("paused");
    let agent = start(&node, "");
    agent.wait_for_all(&[("gpuwarden_driver_up", 1.0), ("gpuwarden_paused", 0.0)]);
}

#[test]
fn the_pause_file_holds_in_the_boot_that_it_names() {
    let node = node_with("paused");
    let path = node.state_folder().join("paused");
    let pause = fs::read_to_string(&path).unwrap();
    fs::write(&path, pause.replace("BOOT", &boot_id())).unwrap();

    let agent = start(&node, "");
    agent.wait_for("gpuwarden_paused", 1.0);
    assert!(!agent.stderr().contains("cannot be understood"));
}

/// Runs `binary` through two jobs, an accepted incident, an open incident and a pause.
fn record_history(binary: &str) -> FakeNode {
    let node = FakeNode::new(2);
    node.gpus[0].remap_failed.set(1);
    for (gpu, job, uid) in [(0, 7, 0), (1, 8, 40_000)] {
        node.start_process(job, 1, uid, &slurm_cgroup(job));
        node.gpus[gpu].add_process(ProcessKind::Compute, job, 500 * MIB);
    }
    node.gpus[0].utilization_percent.set(5);

    let ledger_log = fixtures().join("ledger.jsonl");
    let settings = format!(
        "host.node_name = 'gpu-17'
        cost.gpu_hour.H100 = 3.5
        idle.after = '1s'
        findings.after = '2s'
        reaper.grace = '2s'
        sampling.history = '10s'
        state.ledger_log = {ledger_log:?}"
    );
    let mut run = node.run(binary, &settings);
    let config = fs::read_to_string(node.path().join("config.toml")).unwrap();
    node.write("config.toml", &config.replace("host.sys", "# The release has no host.sys"));
    let mut agent = Agent::start(&mut run);

    agent.wait_for("gpuwarden_incident_info", 1.0);
    finish(node.command(binary, "uncordon").arg("--accept"), 0);
    agent.check_during_samples(2 * 60, |_| {});

    node.log(&FakeDriverState::xid_line(1, 79, "GPU has fallen off the bus."));
    agent.wait_for("gpuwarden_incident_info", 1.0);
    finish(&mut node.command(binary, "pause"), 0);
    agent.stop(Signal::SIGTERM);
    node
}

#[test]
#[ignore = "writes the fixtures, with the binary at RELEASED_BINARY"]
fn write_the_fixtures() {
    let binary = &std::env::var("RELEASED_BINARY").unwrap();
    fs::create_dir(fixtures()).unwrap();
    let node = record_history(binary);

    fs::copy(node.state_folder().join("gpuwarden.db"), fixtures().join("gpuwarden.db")).unwrap();
    let pause = fs::read_to_string(node.state_folder().join("paused")).unwrap();
    fs::write(fixtures().join("paused"), pause.replace(&boot_id(), "BOOT")).unwrap();

    node.write("config.toml", "");
    let mut answers = Map::new();
    for command_line in COMMANDS {
        answers.insert(command_line.into(), json_output(binary, &node, command_line));
    }
    let recording = node.write("incident.json", &answers["incidents --json 2"].to_string());
    answers.insert("replay".into(), replayed_events(binary, &recording));
    fs::write(fixtures().join("answers.json"), Value::from(answers).to_string()).unwrap();
}
