//! The real binary, end to end, on the fake driver.

mod advice;
mod allocations;
mod clients;
mod commands;
mod dcgm;
mod dcgm_exporter;
mod dead_gpus;
mod doctor;
mod driver;
mod driver_lock;
mod flags;
mod fleet;
mod golden;
mod health;
mod hostile;
mod http;
mod incidents;
mod jobs;
mod ledger;
mod lifecycle;
mod limits;
mod manual;
mod mig;
mod outputs;
mod pause;
mod phases;
mod privacy;
mod profiles;
mod readings;
mod recovery;
mod released;
mod replay;
mod report;
mod store;
mod systemd;
mod web_config;
mod xids;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use gpuwarden_harness::{Agent, FakeNode};

const BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");

fn start(node: &FakeNode, settings: &str) -> Agent {
    Agent::start(&mut node.run(BINARY, settings))
}

fn gpuwarden<const N: usize>(arguments: [&str; N]) -> Command {
    let mut command = gpuwarden_harness::command(BINARY);
    command.args(arguments);
    command
}

/// Runs to the end, checks the exit status, and returns stdout and stderr.
#[track_caller]
fn finish(command: &mut Command, expected: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(expected), "{stdout}{stderr}");
    (stdout, stderr)
}

/// A path under the real data, which is not in the repository.
fn real_data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data").join(path)
}

/// Runs a command such as `incidents 1` on the node's records, and returns its JSON.
#[track_caller]
fn records(node: &FakeNode, command: &str) -> serde_json::Value {
    let mut words = command.split(' ');
    let mut command = node.command(BINARY, words.next().unwrap());
    serde_json::from_str(&finish(command.args(words).arg("--json"), 0).0).unwrap()
}

/// The rows that a `report` command prints with these further flags.
#[track_caller]
fn report_rows(mut report: Command, flags: &str) -> Vec<serde_json::Value> {
    serde_json::from_str(&finish(report.arg("--format=json").args(flags.split_whitespace()), 0).0)
        .unwrap()
}

fn sum(rows: &[serde_json::Value], field: &str) -> f64 {
    rows.iter().map(|row| row[field].as_f64().expect(field)).sum()
}

fn slurm_cgroup(job: u32) -> String {
    format!("0::/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0\n")
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
