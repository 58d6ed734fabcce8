//! The agent on a physical GPU. Run these with `tests/hardware/run`. They only read.

mod compare;
mod timing;

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use gpuwarden_harness::{Agent, command};
use gpuwarden_nvidia::NvmlConnector;

/// `run` may carry the binaries to a machine that has no Rust.
fn binary() -> String {
    std::env::var("BINARY_UNDER_TEST").unwrap_or_else(|_| env!("CARGO_BIN_EXE_gpuwarden").into())
}

fn start() -> (Agent, tempfile::TempDir) {
    let state = tempfile::tempdir().unwrap();
    let mut run = command(binary());
    run.args(["run", "--config", "/dev/null", "--listen", "127.0.0.1:0", "--state-dir"]);
    let agent = Agent::start(run.arg(state.path()));
    assert!(!agent.scrape().all("gpu_up").is_empty(), "no GPU was found");
    (agent, state)
}

/// `None` if nvidia-smi does not know a field.
fn nvidia_smi(query: &str) -> Option<String> {
    let output = Command::new("nvidia-smi").args([query, "--format=csv,noheader,nounits"]).output();
    let output = output.expect("nvidia-smi must be on the path");
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

#[test]
#[ignore = "needs a GPU: run tests/hardware/run"]
fn every_reading_agrees_with_nvidia_smi() {
    let (agent, _state) = start();
    let (report, disagreements) =
        compare::readings(&agent, |field| nvidia_smi(&format!("--query-gpu=uuid,{field}")));
    println!("{report}");
    assert_eq!(disagreements, [""; 0]);
}

#[test]
#[ignore = "needs a GPU: run tests/hardware/run"]
fn every_process_that_nvidia_smi_lists_has_an_owner() {
    let (agent, _state) = start();
    let listed = nvidia_smi("--query-compute-apps=gpu_uuid,pid").unwrap();
    assert!(!listed.trim().is_empty(), "start a steady CUDA workload first, in this PID namespace");
    agent.scrape_until("a job", |scrape| !scrape.all("gpu_job_info").is_empty());
    let status = agent.get("/api/v1/status").json();
    let mut owned = BTreeSet::new();
    for gpu in status["gpus"].as_array().unwrap() {
        for process in gpu["processes"].as_array().into_iter().flatten() {
            println!("GPU {}: {process}", gpu["gpu"]);
            assert_ne!(process["job_id"], "unknown");
            owned.insert(format!("{}, {}", gpu["uuid"].as_str().unwrap(), process["pid"]));
        }
    }
    for line in listed.lines() {
        assert!(owned.contains(line), "{line} is missing");
    }
}

#[test]
#[ignore = "needs a GPU: run tests/hardware/run"]
fn every_call_is_timed() {
    let calls = timing::time_calls(&NvmlConnector::default(), 40);
    assert!(calls.iter().any(|call| call.readings.iter().any(|(_, reading)| reading.is_ok())));
    println!("| GPU | Call | Median µs | Longest µs | Answer |\n|---|---|---|---|---|");
    for call in calls {
        let [median, longest] = [call.durations.len() / 2, call.durations.len() - 1]
            .map(|n| call.durations[n].as_micros());
        let answers: Vec<_> = call
            .readings
            .iter()
            .map(|(signal, reading)| format!("{}: {reading:?}", signal.name()))
            .collect();
        println!(
            "| {} | {} | {median} | {longest} | {} |",
            call.gpu.index,
            call.name,
            answers.join(", ")
        );
    }
}

#[test]
#[ignore = "needs a GPU: run tests/hardware/run"]
fn the_agent_samples_without_errors_and_its_cost_is_measured() {
    let (agent, _state) = start();
    let before = agent.scrape();
    let seconds = 30.0;
    std::thread::sleep(Duration::from_secs_f64(seconds));
    let after = agent.scrape();
    for counter in [
        "process_cpu_seconds_total",
        "gpuwarden_samples_total",
        r#"gpuwarden_source_seconds_total{source="nvml"}"#,
    ] {
        println!(
            "{counter}: {:.5} a second",
            (after.get(counter).unwrap() - before.get(counter).unwrap()) / seconds
        );
    }
    println!(
        "resident bytes: {}\n{}",
        after.get("process_resident_memory_bytes").unwrap(),
        agent.stderr()
    );
    assert!(after.all("gpu_up").iter().all(|up| up.value == 1.0));
    after.assert(&[
        ("gpuwarden_samples_dropped_total", Some(0.0)),
        ("gpuwarden_readings_discarded_total", Some(0.0)),
    ]);
    let status = agent.get("/api/v1/status").json();
    for gpu in status["gpus"].as_array().unwrap() {
        for (reading, cause) in gpu["unavailable"].as_object().unwrap() {
            assert!(cause == "unsupported" || cause == "denied", "{reading}: {cause}");
        }
    }
}
