//! A user database that fails or hangs. The agent has a private `/etc/passwd`.

use std::fs;
use std::path::Path;

use gpuwarden_harness::{Agent, FakeNode, MIB, ProcessKind, Signal};
use serde_json::Value;

use crate::BINARY;
use crate::lab::copy_arguments_and_environment;

const UID: u32 = 40_000;
const ALICE: &str = "alice:x:40000:40000::/:/bin/sh\n";

fn start(node: &FakeNode, passwd: &Path) -> Agent {
    let agent = node.run(BINARY, "");
    let mut command = gpuwarden_harness::command("unshare");
    command.args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/passwd && exec "$@""#]);
    command.arg(passwd).arg(BINARY);
    copy_arguments_and_environment(&agent, &mut command);
    Agent::start(&mut command)
}

/// Starts a job of `UID`, and waits until the agent shows it under the name `user`.
fn start_job(node: &FakeNode, agent: &Agent, job: u32, user: &str) {
    let cgroup = format!("0::/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0\n");
    node.start_process(job, 1, UID, &cgroup);
    node.gpus[0].add_process(ProcessKind::Compute, job, 500 * MIB);
    agent.wait_for(&format!(r#"gpu_job_info{{job_id="{job}",user="{user}"}}"#), 1.0);
    agent.check_during_samples(15, |_| {});
}

fn report(node: &FakeNode, by: &str) -> Vec<Value> {
    let mut command = node.command(BINARY, "report");
    let output = command.args(["--format=json", "--by", by]).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
#[ignore = "needs root: run tests/system/run"]
fn a_user_whose_name_is_unknown_for_a_while_gets_one_bill_under_that_name() {
    let node = FakeNode::new(1);
    let passwd = node.write("passwd", "");
    let mut agent = start(&node, &passwd);
    start_job(&node, &agent, 1, "40000");
    node.gpus[0].remove_process(1);
    start_job(&node, &agent, 2, "40000");

    // One of job 2's rows closes with no name.
    agent.stop(Signal::SIGTERM);
    let mut agent = start(&node, &passwd);
    agent.wait_for(r#"gpu_job_info{job_id="2",user="40000"}"#, 1.0);

    fs::write(&passwd, ALICE).unwrap();
    agent.wait_for(r#"gpu_job_info{job_id="2",user="alice"}"#, 1.0);
    fs::write(&passwd, "").unwrap();
    start_job(&node, &agent, 3, "alice");
    agent.stop(Signal::SIGTERM);

    let rows = report(&node, "user");
    let users: Vec<_> = rows.iter().map(|row| &row["user"]).collect();
    assert_eq!(users, ["alice"]);
    assert_eq!(report(&node, "job").len(), 3);
}

#[test]
#[ignore = "needs root: run tests/system/run"]
fn a_user_database_that_hangs_hides_no_job_and_shows_in_the_gauge() {
    let node = FakeNode::new(1);
    let passwd = node.path().join("passwd");
    nix::unistd::mkfifo(&passwd, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut agent = start(&node, &passwd);
    start_job(&node, &agent, 1, "40000");
    let scrape = agent.wait_for(r#"gpuwarden_source_up{source="users"}"#, 0.0);
    scrape.assert(&[(r#"gpuwarden_source_up{source="procfs"}"#, Some(1.0))]);
    assert!(agent.stop(Signal::SIGTERM).success());
}
