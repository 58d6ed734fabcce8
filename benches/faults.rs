//! What a hung GPU and a slow driver cost the agent. Run it with `benches/run faults`.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpuwarden_harness::{Agent, FakeNode, PROMETHEUS_HEADERS, Signal, get, report_targets};

const SCRAPES: usize = 300;
const BUDGET: f64 = 0.05;

fn start(node: &FakeNode) -> Agent {
    Agent::start(&mut node.run(env!("CARGO_BIN_EXE_gpuwarden"), ""))
}

/// The agents are scraped in turns, so that each meets the same noise.
fn median_scrape_seconds(agents: [&Agent; 2]) -> [f64; 2] {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..SCRAPES {
        for (agent, times) in agents.iter().zip(&mut times) {
            sleep(Duration::from_millis(30));
            let began = Instant::now();
            assert_eq!(get(agent.address, "/metrics", PROMETHEUS_HEADERS).unwrap().status, 200);
            times.push(began.elapsed());
        }
    }
    times.map(|mut times| times.select_nth_unstable(SCRAPES / 2).1.as_secs_f64())
}

/// By the fake driver's own clock, once the pace has settled.
fn share_of_time_in_a_slow_driver() -> f64 {
    let node = FakeNode::new(1);
    let gpu = &node.gpus[0];
    gpu.call_microseconds.set(5_000);
    let _agent = start(&node);
    sleep(Duration::from_secs(15));
    let (began, before) = (Instant::now(), gpu.busy_microseconds.get());
    sleep(Duration::from_secs(50));
    Duration::from_micros(gpu.busy_microseconds.get() - before).div_duration_f64(began.elapsed())
}

fn main() -> ExitCode {
    let nodes = [FakeNode::new(8), FakeNode::new(8)];
    let [healthy, mut sick] = nodes.each_ref().map(start);
    nodes[1].gpus[3].hung.set(1);
    sick.wait_for(r#"gpu_up{gpu="3"}"#, 0.0);
    let [usual, hung] = median_scrape_seconds([&healthy, &sick]);
    println!("median scrape: {:.2} ms, and {:.2} ms with a hung GPU", usual * 1e3, hung * 1e3);

    let began = Instant::now();
    sick.signal(Signal::SIGTERM);
    assert!(sick.wait().success());
    let to_exit = began.elapsed().as_secs_f64();
    report_targets(&[
        ("scrape time with a hung GPU over that without", hung / usual, 0.0..=1.2),
        ("seconds from SIGTERM to exit with a hung GPU", to_exit, 0.0..=2.0),
        (
            "time in a slow driver over the budget",
            share_of_time_in_a_slow_driver() / BUDGET,
            0.7..=1.1,
        ),
    ])
}
