//! What the port tells of a real Slurm's jobs, as `PrivateData` changes.

use gpuwarden_harness::{
    Agent, FakeNode, HttpClient, MIB, ProcessKind, assert_contains_all, assert_contains_none,
    wait_until,
};

use crate::BINARY;
use crate::lab::{Lab, wait_for_gpus};

const USER: &str = "nobody";
const NAME: &str = "planted-name";
const COMMENT: &str = "planted-comment";
const CGROUP: &str = "/step_batch";
const SECRETS: [&str; 4] = [USER, NAME, COMMENT, CGROUP];

fn status_by_control_socket(node: &FakeNode) -> String {
    let output = node.command(BINARY, "status").arg("--json").output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

fn answers_on_the_port(agent: &Agent, job_id: &str) -> String {
    HttpClient::plain(agent.address).responses_of_all_routes(&[job_id], &[])
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn names_leave_the_open_port_when_private_data_is_set_and_stay_away_while_the_controller_is_down() {
    let lab = Lab::slurm_nodes("1", 4);
    let node = FakeNode::new(4);
    let agent = Agent::start(&mut lab.gpuwarden(&node, "run", ""));
    let job_id = lab.sh(&format!(
        "install -m 666 /dev/null pid
        sbatch --parsable --output=/dev/null --uid={USER} --job-name={NAME} --comment={COMMENT} \
          --gres=gpu:1 --wrap 'echo $$ >pid; sleep 999'"
    ));
    let pid = lab.wait_for_number("pid");
    node.gpus[3].add_process(ProcessKind::Compute, pid, MIB);

    by_default_the_port_shows_names_but_no_comment_or_cgroup(&node, &agent, &job_id);
    with_private_data_only_the_control_socket_shows_names(&lab, &node, &agent, &job_id);
    an_agent_that_starts_while_the_controller_hangs_shows_no_names(&lab, &job_id, pid);
}

fn by_default_the_port_shows_names_but_no_comment_or_cgroup(
    node: &FakeNode,
    agent: &Agent,
    job_id: &str,
) {
    wait_for_gpus(agent, &format!(r#"user="{USER}",job_name="{NAME}""#), &[3]);
    wait_until("the process is seen", || status_by_control_socket(node).contains(CGROUP));
    assert_contains_none(&answers_on_the_port(agent, job_id), &[COMMENT, CGROUP]);
}

fn with_private_data_only_the_control_socket_shows_names(
    lab: &Lab,
    node: &FakeNode,
    agent: &Agent,
    job_id: &str,
) {
    lab.sh("echo PrivateData=accounts,jobs >>slurm.conf; scontrol reconfigure");
    agent.scrape_until("no name", |scrape| !scrape.text.contains(NAME));
    assert_contains_none(&answers_on_the_port(agent, job_id), &SECRETS);
    wait_for_gpus(agent, &format!(r#"job_id="{job_id}""#), &[3]);

    assert_contains_all(&status_by_control_socket(node), &SECRETS);
    assert_contains_all(&lab.doctor(node), &["Slurm has PrivateData=jobs", "server.web_config"]);
}

fn an_agent_that_starts_while_the_controller_hangs_shows_no_names(
    lab: &Lab,
    job_id: &str,
    pid: u32,
) {
    let node = FakeNode::new(4);
    node.gpus[3].add_process(ProcessKind::Compute, pid, MIB);
    lab.signal("slurmctld", "STOP");
    let agent = Agent::spawn(&mut lab.gpuwarden(&node, "run", ""));
    wait_until("the process is seen again", || {
        assert_contains_none(&answers_on_the_port(&agent, job_id), &SECRETS);
        status_by_control_socket(&node).contains(USER)
    });

    lab.signal("slurmctld", "CONT");
    wait_until("the controller has named the job", || {
        status_by_control_socket(&node).contains(NAME)
    });
    assert_contains_none(&answers_on_the_port(&agent, job_id), &SECRETS);
    println!("{}", lab.sh("sdiag | grep BUILD_INFO"));
}
