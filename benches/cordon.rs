//! Measures the time from a fault until a real scheduler shows the node as cordoned. Run it with
//! `benches/run cordon`.

#[allow(dead_code)]
#[path = "../tests/system/lab.rs"]
mod lab;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, report_targets};

use self::lab::Lab;

const BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");
const ROUNDS: u64 = 10;
const CLUSTER_NODES: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(30);

struct SchedulerUnderTest {
    name: &'static str,
    start: fn(usize) -> Lab,
    /// A script that fails unless the scheduler shows node `n0` as cordoned.
    check_cordoned: &'static str,
}

const SCHEDULERS: [SchedulerUnderTest; 2] = [
    SchedulerUnderTest {
        name: "Kubernetes",
        start: Lab::api_server,
        check_cordoned: "kubectl get node n0 | grep SchedulingDisabled",
    },
    SchedulerUnderTest {
        name: "Slurm",
        start: Lab::slurm_controller,
        check_cordoned: "scontrol show node n0 | grep DRAIN",
    },
];

struct InjectedFault {
    name: &'static str,
    inject: fn(&FakeNode),
    target_seconds: f64,
}

const FAULTS: [InjectedFault; 2] = [
    InjectedFault {
        name: "a storm of 2,000 errors a second",
        inject: |node| node.gpus[0].ecc_corrected.rise(2_000),
        target_seconds: 3.0,
    },
    InjectedFault {
        name: "Xid 79 in the log",
        inject: |node| node.log(&FakeDriverState::xid_line(0, 79, "GPU has fallen off the bus.")),
        target_seconds: 1.0,
    },
];

/// Injects the fault under a new agent, and returns the seconds until the node was cordoned.
fn time_cordon(
    lab: &Lab,
    scheduler: &SchedulerUnderTest,
    fault: &InjectedFault,
    round: u64,
) -> f64 {
    let node = FakeNode::new(8);
    let agent = Agent::start(&mut lab.enforcer(&node, "n0", ""));
    // Each round meets the sampling loop at another phase.
    std::thread::sleep(Duration::from_millis(2_000 + 53 * round));

    // The agent logs a cordon once the scheduler has accepted it.
    let began = Instant::now();
    (fault.inject)(&node);
    while !agent.stderr().contains("cordon done") {
        assert!(began.elapsed() < TIMEOUT, "the node was never cordoned");
        std::thread::sleep(Duration::from_millis(2));
    }
    let seconds = began.elapsed().as_secs_f64();
    lab.sh(scheduler.check_cordoned);

    // The next round needs the node back in service.
    node.gpus[0].ecc_corrected.set(0);
    let uncordon = node.command(BINARY, "uncordon").arg("--accept").output().unwrap();
    assert!(uncordon.status.success());
    seconds
}

fn main() -> ExitCode {
    let mut outcome = ExitCode::SUCCESS;
    for scheduler in &SCHEDULERS {
        let lab = (scheduler.start)(CLUSTER_NODES);
        for fault in &FAULTS {
            let mut times: Vec<_> =
                (0..ROUNDS).map(|round| time_cordon(&lab, scheduler, fault, round)).collect();
            times.sort_by(f64::total_cmp);
            let median = times[times.len() / 2];
            let longest = times[times.len() - 1];

            let name = format!("{}, {}: median {median:.2} s, longest", scheduler.name, fault.name);
            let verdict = report_targets(&[(&name, longest, 0.0..=fault.target_seconds)]);
            if verdict == ExitCode::FAILURE {
                outcome = verdict;
            }
        }
    }
    outcome
}
