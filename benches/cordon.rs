//! From a fault to a node that a real scheduler shows as out. Run it with `benches/run cordon`.

#[allow(dead_code)]
#[path = "../tests/system/lab.rs"]
mod lab;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpuwarden_harness::{Agent, FakeNode, Node, report_targets};

use self::lab::Lab;

const BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");
const ROUNDS: u64 = 10;

type Fault = fn(&FakeNode);

/// The median and the longest, in seconds. The agent logs a cordon once the scheduler has taken it.
fn time(lab: &Lab, is_out: &str, fault: Fault) -> [f64; 2] {
    let round = |round| {
        let node = FakeNode::new(8);
        let agent = Agent::start(&mut lab.enforcer(&node, "n0", ""));
        // Each round meets the samplers at another phase.
        std::thread::sleep(Duration::from_millis(2_000 + 53 * round));
        let began = Instant::now();
        fault(&node);
        while !agent.log().contains("cordon done") {
            assert!(began.elapsed() < Duration::from_secs(30));
            std::thread::sleep(Duration::from_millis(2));
        }
        let took = began.elapsed().as_secs_f64();
        lab.sh(is_out);
        node.gpus[0].ecc_corrected.set(0);
        assert!(
            node.command(BINARY, "uncordon").arg("--accept").output().unwrap().status.success()
        );
        took
    };
    let mut times: Vec<_> = (0..ROUNDS).map(round).collect();
    times.sort_by(f64::total_cmp);
    [times[times.len() / 2], times[times.len() - 1]]
}

fn main() -> ExitCode {
    let labs = [
        (
            "Kubernetes",
            Lab::api_server as fn(_) -> _,
            "kubectl get node n0 | grep SchedulingDisabled",
        ),
        ("Slurm", Lab::slurm_controller, "scontrol show node n0 | grep DRAIN"),
    ];
    let faults: [(_, Fault, _); 2] = [
        ("a storm of 2,000 errors a second", |node| node.gpus[0].ecc_corrected.rise(2_000), 3.0),
        (
            "Xid 79 in the log",
            |node| node.log(&Node::xid_line(0, 79, "GPU has fallen off the bus.")),
            1.0,
        ),
    ];
    let mut targets = Vec::new();
    for (scheduler, start, is_out) in labs {
        let lab = start(20);
        for (name, fault, limit) in faults {
            let [median, longest] = time(&lab, is_out, fault);
            targets.push((
                format!("{scheduler}, {name}: median {median:.2} s, longest"),
                longest,
                0.0..=limit,
            ));
        }
    }
    report_targets(
        &targets
            .iter()
            .map(|(name, value, target)| (&**name, *value, target.clone()))
            .collect::<Vec<_>>(),
    )
}
