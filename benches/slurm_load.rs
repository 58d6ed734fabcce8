//! Measures what a fleet of agents costs the controller of a real Slurm with 5,000 nodes. Run it with
//! `benches/run slurm_load`.
//!
//! One node in fifty has an agent, and the time that `sdiag` shows is multiplied by fifty.

#[allow(dead_code)]
#[path = "../tests/system/enforcing.rs"]
mod enforcing;
#[allow(dead_code)]
#[path = "../tests/system/lab.rs"]
mod lab;
#[path = "../tests/system/sdiag.rs"]
mod sdiag;

use std::ops::Range;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpuwarden_harness::{Agent, FakeNode, report_targets, wait_until};

use self::enforcing::{CORDONED, inject_fault};
use self::lab::Lab;
use self::sdiag::{NODE_TABLE, figure_by_request, request_count};

const BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");

const NODES: usize = 5_000;
const NODES_PER_AGENT: usize = 50;

/// The numbers of the nodes in each state. The rest are at rest.
const IN_THE_JOB: Range<usize> = 0..1_000;
const DRAINED: Range<usize> = 1_000..1_500;
const HELD_BACK: usize = 1_501;

/// After this long, a drained node asks as rarely as it ever will.
const STEADY_STATE: Duration = Duration::from_mins(4);

/// The nodes of the job take turns at an even rate, for longer than this.
const JOB_START: Duration = Duration::from_mins(10);

struct FleetNode {
    number: usize,
    // The agent must stop before its node's files go.
    agent: Agent,
    node: FakeNode,
}

impl FleetNode {
    /// No slurmd runs there, so a folder stands for Slurm's cgroup tree.
    fn start(lab: &Lab, number: usize) -> Self {
        let node = FakeNode::new(1);
        std::fs::create_dir_all(node.path().join("system.slice/slurmstepd.scope")).unwrap();
        let settings = format!("host.cgroup = {:?}\nsampling.interval = '1s'", node.path());
        let agent = Agent::start(&mut lab.enforcer(&node, &format!("n{number}"), &settings));
        Self { number, agent, node }
    }

    fn start_job(&self, id: &str) {
        let step =
            self.node.path().join(format!("system.slice/slurmstepd.scope/job_{id}/step_0/slurm"));
        std::fs::create_dir_all(&step).unwrap();
        std::fs::write(step.join("cgroup.procs"), "1\n").unwrap();
    }
}

/// Slurm gives jobs to a node that has no slurmd only while that is a cloud node which is starting.
/// There is no `PrologFlags=Contain`, so that resting nodes ask too.
fn start_slurm() -> Lab {
    let nodes = format!("n[0-{}]", NODES - 1);
    let slurm_conf = format!(
        "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=9999\n\
         ResumeTimeout=9999\nResumeRate=0\nPrivateData=cloud\n\
         NodeName={nodes} State=CLOUD CPUs=1 Gres=gpu:1\n\
         PartitionName=many Nodes={nodes}"
    );
    let lab = Lab::up("slurm", &[("LAB_SLURM_CONF", &slurm_conf)]);
    lab.sh(&format!("scontrol update NodeName={nodes} State=POWER_UP"));
    wait_until("every node is starting", || {
        !lab.sh("sinfo -h -p many -O StateComplete:99").contains("powered_down")
    });
    lab
}

fn drain(lab: &Lab, fleet: &[FleetNode]) {
    let without_agent = DRAINED.filter(|number| number % NODES_PER_AGENT != 0);
    let names: Vec<String> = without_agent.map(|number| format!("n{number}")).collect();
    let reason = "gpuwarden: GPU 0 xid:79 (incident 1)";
    lab.sh(&format!("scontrol update NodeName={} State=DRAIN Reason='{reason}'", names.join(",")));

    for member in fleet.iter().filter(|member| DRAINED.contains(&member.number)) {
        inject_fault(&member.node);
        member.agent.wait_for(CORDONED, 1.0);
    }
}

/// With resting and drained nodes, and one that the limit holds back.
fn tables_in_steady_state(lab: &Lab) -> u64 {
    let held_back = FleetNode::start(lab, HELD_BACK);
    inject_fault(&held_back.node);
    held_back.agent.wait_for("gpuwarden_cordon_blocked", 1.0);

    lab.sh("sdiag --reset");
    sleep(STEADY_STATE);
    request_count(lab, NODE_TABLE)
}

/// The job names only its total of GPUs, so each of its nodes must fetch the node table.
fn share_of_time_as_a_job_starts(lab: &Lab, fleet: &[FleetNode]) -> f64 {
    let size = IN_THE_JOB.len();
    let last = IN_THE_JOB.end - 1;
    let options = format!("-p many --nodelist=n[0-{last}] -N{size} --gpus={size}");
    let id = lab.sh(&format!("sbatch --parsable {options} --wrap 'sleep 9999'"));
    wait_until("the job has its nodes", || lab.sh("squeue -ho %T") == "CONFIGURING");

    lab.sh("sdiag --reset");
    let began = Instant::now();
    for member in fleet.iter().filter(|member| IN_THE_JOB.contains(&member.number)) {
        member.start_job(&id);
    }
    sleep(JOB_START);

    let mut total = Duration::ZERO;
    for (name, microseconds) in figure_by_request(lab, "total_time:") {
        if name != "REQUEST_STATS_INFO" {
            let time = Duration::from_micros(microseconds);
            println!("{name}: {} requests, {time:.1?} in all", request_count(lab, &name));
            total += time;
        }
    }
    total.as_secs_f64() * NODES_PER_AGENT as f64 / began.elapsed().as_secs_f64()
}

fn main() -> ExitCode {
    let lab = start_slurm();
    let numbers = (0..NODES).step_by(NODES_PER_AGENT);
    let fleet: Vec<_> = numbers.map(|number| FleetNode::start(&lab, number)).collect();
    drain(&lab, &fleet);

    let tables = tables_in_steady_state(&lab);
    let share = share_of_time_as_a_job_starts(&lab, &fleet);
    let lookups = request_count(&lab, NODE_TABLE) as f64;
    let agents_in_the_job = (IN_THE_JOB.len() / NODES_PER_AGENT) as f64;
    report_targets(&[
        ("node tables fetched in steady state", tables as f64, 0.0..=0.0),
        ("node tables fetched for the job", lookups, 1.0..=agents_in_the_job),
        ("share of the controller's time", share, 0.0..=0.05),
    ])
}
