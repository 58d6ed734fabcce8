//! Measures what a hung GPU and a slow driver cost the agent. Run it with `benches/run faults`.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpuwarden_harness::{Agent, FakeNode, PROMETHEUS_HEADERS, Signal, get, report_targets};
use serde_json::Value;

const GPUS: usize = 8;
const SCRAPES: usize = 300;
const HANGS: usize = 10;

/// The share of its time that the agent means to spend in the driver for one GPU, at most.
const DRIVER_TIME_BUDGET: f64 = 0.05;

fn start_agent(node: &FakeNode) -> Agent {
    Agent::start(&mut node.run(env!("CARGO_BIN_EXE_gpuwarden"), ""))
}

fn time_scrape(agent: &Agent) -> Duration {
    sleep(Duration::from_millis(30));
    let began = Instant::now();
    let reply = get(agent.address, "/metrics", PROMETHEUS_HEADERS).unwrap();
    assert_eq!(reply.status, 200);
    began.elapsed()
}

fn median_seconds(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// Returns the median scrape time with a hung GPU divided by that without. The two agents are
/// scraped in turns, so that both meet the same noise.
fn scrape_time_ratio(healthy_agent: &Agent, agent_with_hung_gpu: &Agent) -> f64 {
    let mut healthy_times = Vec::new();
    let mut hung_times = Vec::new();
    for _ in 0..SCRAPES {
        healthy_times.push(time_scrape(healthy_agent));
        hung_times.push(time_scrape(agent_with_hung_gpu));
    }

    let healthy = median_seconds(healthy_times);
    let hung = median_seconds(hung_times);
    println!("median scrape: {:.2} ms, and {:.2} ms with a hung GPU", healthy * 1e3, hung * 1e3);
    hung / healthy
}

fn seconds_to_exit(agent: &mut Agent) -> f64 {
    let began = Instant::now();
    let status = agent.stop(Signal::SIGTERM);
    assert!(status.success());
    began.elapsed().as_secs_f64()
}

/// Measures by the fake driver's clock, after the agent has had time to adapt its pace.
fn share_of_time_in_a_slow_driver() -> f64 {
    let node = FakeNode::new(1);
    let gpu = &node.gpus[0];
    gpu.call_microseconds.set(5_000);
    let _agent = start_agent(&node);
    sleep(Duration::from_secs(15));

    let began = Instant::now();
    let busy_before = gpu.busy_microseconds.get();
    sleep(Duration::from_secs(50));
    let busy = Duration::from_micros(gpu.busy_microseconds.get() - busy_before);
    busy.div_duration_f64(began.elapsed())
}

/// What a hung GPU did to the other GPUs of its node.
struct HangEffects {
    /// The longest time that another GPU went without a reading of utilization or power.
    longest_gap_seconds: f64,
    /// How often the agent took the driver-wide lock while a call was stuck.
    locks_while_stuck: u64,
}

/// Hangs one GPU after another, at several phases of the agent's periods.
fn hang_gpus_in_turn(driver_major: u64) -> HangEffects {
    let node = FakeNode::new(GPUS);
    node.set_driver_version([driver_major, 129, 3]);
    node.costs.burn_cpu.set(1);
    node.start_busy_processes(&[7; 2 * GPUS]);
    let agent = start_agent(&node);

    let mut longest_gap_seconds = 0.0_f64;
    for trial in 0..HANGS {
        // After this long, the GPUs share one sampling thread again.
        sleep(Duration::from_millis(8_000 + 110 * trial as u64));

        let hung_index = trial % GPUS;
        node.gpus[hung_index].hung.set(1);
        sleep(Duration::from_secs(6));
        let traces = agent.get("/api/v1/traces?since=8s").json();
        node.gpus[hung_index].hung.set(0);

        let now = traces["seconds"].as_f64().unwrap();
        for gpu_index in (0..GPUS).filter(|&index| index != hung_index) {
            for signal in ["utilization_ratio", "power_watts"] {
                let gap = longest_gap(&traces["gpus"][gpu_index][signal], now);
                longest_gap_seconds = longest_gap_seconds.max(gap);
            }
        }
    }

    let locks_while_stuck = node.costs.driver_wide_calls_while_stuck.get();
    HangEffects { longest_gap_seconds, locks_while_stuck }
}

/// The longest time in seconds between two points of a trace, or between its last point and `now`.
fn longest_gap(trace: &Value, now: f64) -> f64 {
    let points = trace.as_array().unwrap();
    let times: Vec<_> = points.iter().map(|point| point[0].as_f64().unwrap()).collect();
    let since_last_point = now - times.last().unwrap();
    times.windows(2).map(|pair| pair[1] - pair[0]).fold(since_last_point, f64::max)
}

fn main() -> ExitCode {
    let healthy_node = FakeNode::new(GPUS);
    let faulty_node = FakeNode::new(GPUS);
    let healthy_agent = start_agent(&healthy_node);
    let mut agent_with_hung_gpu = start_agent(&faulty_node);
    faulty_node.gpus[3].hung.set(1);
    agent_with_hung_gpu.wait_for(r#"gpu_up{gpu="3"}"#, 0.0);

    let scrape_ratio = scrape_time_ratio(&healthy_agent, &agent_with_hung_gpu);
    let exit_seconds = seconds_to_exit(&mut agent_with_hung_gpu);
    let r550 = hang_gpus_in_turn(550);
    let r535 = hang_gpus_in_turn(535);
    let locks_while_stuck = (r550.locks_while_stuck + r535.locks_while_stuck) as f64;
    let budget_used = share_of_time_in_a_slow_driver() / DRIVER_TIME_BUDGET;

    report_targets(&[
        (
            "longest gap in seconds beside a hung GPU, with R550",
            r550.longest_gap_seconds,
            0.0..=1.0,
        ),
        (
            "longest gap in seconds beside a hung GPU, with R535",
            r535.longest_gap_seconds,
            0.0..=1.0,
        ),
        ("driver-wide locks while a call was stuck", locks_while_stuck, 0.0..=0.0),
        ("scrape time with a hung GPU over that without", scrape_ratio, 0.0..=1.2),
        ("seconds from SIGTERM to exit with a hung GPU", exit_seconds, 0.0..=2.0),
        ("time in a slow driver over the budget", budget_used, 0.7..=1.1),
    ])
}
