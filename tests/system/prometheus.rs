//! promtool and Prometheus.

use std::fs::File;
use std::process::Command;

use gpuwarden_harness::{Agent, Child, FakeNode, ProcessKind, free_address, get, poll};

use crate::BINARY;

const GOLDEN: &str = include_str!("../fixtures/scrape.snap");

/// promtool's complaints, if it has any.
pub fn lint(text: &str) -> Result<(), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let mut promtool = Command::new("promtool");
    let output =
        promtool.args(["check", "metrics"]).stdin(File::open(&file).unwrap()).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

#[test]
#[ignore = "needs promtool: run tests/system/run"]
fn promtool_accepts_the_golden_scrape_which_has_every_metric() {
    let scrape = GOLDEN.rsplit("---\n").next().unwrap();
    assert_eq!(lint(scrape), Ok(()));
    assert!(lint(&scrape.replace("_seconds", "_minutes")).is_err(), "promtool lints nothing");

    let reference = include_str!("../../docs/metrics.md");
    for name in reference.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()) {
        // Only a real Slurm gives the exception, and its test lints it.
        assert!(
            name == "gpu_job_nodes" || scrape.contains(&format!("# TYPE {name} ")),
            "{name} is not in the golden scrape"
        );
    }
}

#[test]
#[ignore = "needs Prometheus: run tests/system/run"]
fn prometheus_scrapes_the_agent_and_answers_the_manuals_queries() {
    let node = FakeNode::new(3);
    node.gpus[0].utilization_percent.set(50);
    node.gpus[0].instant_milliwatts.set(700_000);
    node.start_process(7, 1, 0, "0::/system.slice/a\"b\\x2dc.service\n");
    node.gpus[1].add_process(ProcessKind::Compute, 7, 1 << 30);
    let agent = Agent::start(&mut node.run(BINARY, "idle.after = '1s'"));
    node.gpus[2].ecc_corrected.rise(2_000);

    let (address, config) = (free_address(), node.path().join("prometheus.yml"));
    let job =
        format!("{{job_name: gpuwarden, static_configs: [{{targets: ['{}']}}]}}", agent.address);
    std::fs::write(&config, format!("global: {{scrape_interval: 1s}}\nscrape_configs: [{job}]\n"))
        .unwrap();
    let _prometheus = Child::spawn(
        Command::new("prometheus")
            .arg(format!("--config.file={}", config.display()))
            .arg(format!("--storage.tsdb.path={}", node.path().join("tsdb").display()))
            .arg(format!("--web.listen-address={address}")),
    );
    let ask = |query: &str| {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let first = || {
            let reply = get(address, &format!("/api/v1/query?query={encoded}"), &[]).ok()?;
            (reply.status == 200).then(|| reply.json()["data"]["result"].get(0).cloned())?
        };
        poll(first).unwrap_or_else(|| panic!("no answer to {query}"))
    };

    assert_eq!(ask(r#"max(gpu_power_window_watts{stat="max"})"#)["value"][1], "700");
    assert_eq!(ask("gpu_job_idle == 1")["metric"]["job_id"], "a\"b\\x2dc.service");
    assert_eq!(ask("abs(irate(gpu_busy_seconds_total[1m]) - 0.5) < 0.05")["metric"]["gpu"], "0");

    let manual =
        concat!(include_str!("../../docs/running.md"), include_str!("../../docs/accounting.md"));
    let queries: String =
        manual.split("```promql\n").skip(1).flat_map(|rest| rest.split("```").next()).collect();
    let queries: Vec<_> =
        queries.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    assert!(queries.len() >= 6);
    queries.into_iter().for_each(|query| drop(ask(query)));
}
