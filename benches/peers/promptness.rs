//! Measures how soon the agent sees a new process, and whether it sees a short spike of power.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpuwarden_harness::{MIB, ProcessKind, TestProcess};

use crate::contender::Contender;

const TRIALS: u64 = 24;
const SPIKE_LENGTH: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Sleeps for a different time in each trial, so that the trials meet every phase of the agent's
/// periods.
fn stagger(trial: u64) {
    sleep(Duration::from_millis(300 + trial * 137 % 1_000));
}

/// Returns the longest time that a new process took to appear in the status.
///
/// In the second half of the trials every GPU's memory use changes all the time, so that a change
/// of memory use tells the agent nothing.
pub fn slowest_new_process(agent: &Contender) -> Duration {
    let mut slowest = Duration::ZERO;
    for trial in 0..TRIALS {
        if trial == TRIALS / 2 {
            for gpu in &agent.node.gpus[..agent.gpus()] {
                gpu.memory_used_bytes.set(70_000 * MIB);
                gpu.memory_used_bytes.rise(10 * MIB);
            }
        }
        stagger(trial);
        let gpu_index = trial as usize % agent.gpus();
        slowest = slowest.max(time_new_process(agent, gpu_index));
    }
    slowest
}

fn time_new_process(agent: &Contender, gpu_index: usize) -> Duration {
    let gpu = &agent.node.gpus[gpu_index];
    let process = TestProcess::spawn(Command::new("sleep").arg("60"));

    let began = Instant::now();
    gpu.add_process(ProcessKind::Compute, process.pid(), 500 * MIB);
    while !status_lists_process(agent, gpu_index, process.pid()) {
        assert!(began.elapsed() < TIMEOUT, "a new process was never seen");
        sleep(Duration::from_millis(10));
    }
    let elapsed = began.elapsed();

    gpu.remove_process(process.pid());
    elapsed
}

fn status_lists_process(agent: &Contender, gpu_index: usize, pid: u32) -> bool {
    let status = agent.json("/api/v1/status");
    let Some(processes) = status["gpus"][gpu_index]["processes"].as_array() else {
        return false;
    };
    processes.iter().any(|process| process["pid"] == pid)
}

/// Makes single spikes of 200 ms, and returns the smallest share of a spike's height that the agent
/// reported. Each spike is higher than the last, so that an earlier one cannot be taken for it.
pub fn lowest_spike(agent: &Contender) -> f64 {
    let mut lowest_share = f64::INFINITY;
    for trial in 0..TRIALS {
        stagger(trial);
        let gpu_index = trial as usize % agent.gpus();
        let spike_watts = 600 + trial;
        let power = &agent.node.gpus[gpu_index].instant_milliwatts;
        power.pulse(1_000 * spike_watts, SPIKE_LENGTH, Duration::from_hours(1));
        sleep(Duration::from_secs(1));

        let selector = format!(r#"gpu_power_window_watts{{gpu="{gpu_index}",stat="max"}}"#);
        let reported_watts = agent.scrape().unwrap().get(&selector).unwrap();
        lowest_share = lowest_share.min(reported_watts / spike_watts as f64);
    }
    lowest_share
}
