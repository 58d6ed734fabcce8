//! promtool and Prometheus.

use std::fs::File;
use std::net::SocketAddr;
use std::process::Command;

use gpuwarden_harness::{Agent, Authority, Child, FakeNode, ProcessKind, free_address, get, poll};
use serde_json::{Value, json};

use crate::BINARY;
use crate::artefacts::checkout;

const GOLDEN: &str = include_str!("../fixtures/scrape.snap");

/// These are not in it. The tests of the reaper lint them.
pub const NEED_SLURM: [&str; 8] = [
    "gpu_job_nodes",
    "gpu_job_node_inactive_duration_seconds",
    "gpu_job_finding",
    "gpu_job_likely_oom",
    "gpu_job_phase_inactive_seconds_total",
    "gpu_job_finding_stake_seconds",
    "gpu_job_idle_limit_seconds",
    "gpu_job_reap_deadline_timestamp_seconds",
];

/// promtool's complaints, if it has any.
pub fn promtool(arguments: &[&str], input: &str) -> Result<(), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let mut promtool = Command::new("promtool");
    let output = promtool.args(arguments).stdin(File::open(&file).unwrap()).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

pub fn lint(text: &str) -> Result<(), String> {
    promtool(&["check", "metrics"], text)
}

/// A server with our rules, which scrapes and evaluates every second.
pub struct Prometheus {
    _child: Child,
    _folder: tempfile::TempDir,
    pub address: SocketAddr,
}

impl Prometheus {
    /// `job` has any further settings of the scrape.
    pub fn start(targets: &[SocketAddr], job: Value) -> Self {
        Self::start_at(free_address(), targets, job)
    }

    pub fn start_at(address: SocketAddr, targets: &[SocketAddr], mut job: Value) -> Self {
        job["job_name"] = "gpuwarden".into();
        job["static_configs"] = json!([{"targets": targets}]);
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [checkout().join("packaging/prometheus/*.rules.yml")],
            "scrape_configs": [job],
        });
        Self::launch(address, tempfile::tempdir().unwrap(), &config, &json!({}))
    }

    /// One that scrapes nothing, and has these samples in OpenMetrics' format. `web` is its web config.
    pub fn with_past(samples: &str, web: &Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [past, tsdb] =
            ["past", "tsdb"].map(|name| folder.path().join(name).display().to_string());
        std::fs::write(&past, samples).unwrap();
        promtool(
            &[
                "tsdb",
                "create-blocks-from",
                "--max-block-duration=999h",
                "openmetrics",
                &past,
                &tsdb,
            ],
            "",
        )
        .unwrap();
        Self::launch(free_address(), folder, &json!({}), web)
    }

    fn launch(address: SocketAddr, folder: tempfile::TempDir, config: &Value, web: &Value) -> Self {
        for (name, content) in [("prometheus.yml", config), ("web.yml", web)] {
            std::fs::write(folder.path().join(name), content.to_string()).unwrap();
        }
        let mut command = Command::new("prometheus");
        command.args([
            "--web.config.file=web.yml",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
        ]);
        let child = Child::spawn(
            command.arg(format!("--web.listen-address={address}")).current_dir(&folder),
        );
        child.wait_for_log("Server is ready");
        Self { _child: child, _folder: folder, address }
    }

    /// Waits for a series whose value is a number, and returns it.
    #[track_caller]
    pub fn ask(&self, query: &str) -> Value {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let first = || {
            let reply = get(self.address, &format!("/api/v1/query?query={encoded}"), &[]).ok()?;
            assert!(![400, 422].contains(&reply.status), "{query}: {}", reply.text());
            let first = (reply.status == 200).then(|| reply.json()["data"]["result"][0].clone());
            first.filter(|own| own["value"][1].as_str().is_some_and(|value| value != "NaN"))
        };
        poll(first).unwrap_or_else(|| panic!("no answer to {query}"))
    }
}

#[test]
#[ignore = "needs promtool: run tests/system/run"]
fn promtool_accepts_the_golden_scrape_which_has_every_metric() {
    let scrape = GOLDEN.rsplit("---\n").next().unwrap();
    assert_eq!(lint(scrape), Ok(()));
    assert!(lint(&scrape.replace("_seconds", "_minutes")).is_err(), "promtool lints nothing");

    let reference = include_str!("../../docs/reference/metrics.md");
    for name in reference.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()) {
        assert!(
            NEED_SLURM.contains(&name) || scrape.contains(&format!("# TYPE {name} ")),
            "{name} is not in the golden scrape"
        );
    }
}

#[test]
#[ignore = "needs Prometheus: run tests/system/run"]
fn prometheus_scrapes_over_tls_and_answers_the_manuals_queries() {
    let node = FakeNode::new(3);
    node.gpus[0].utilization_percent.set(50);
    node.gpus[0].instant_milliwatts.set(700_000);
    node.start_process(7, 1, 0, "0::/system.slice/a\"b\\x2dc.service\n");
    node.gpus[1].add_process(ProcessKind::Compute, 7, 1 << 30);
    let authority = Authority::new("lab");
    let reader = authority.issue("prometheus");
    let web = json!({
        "tls_server_config": authority.server_config(),
        "basic_auth_users": {"prometheus": bcrypt::hash("secret", 4).unwrap()},
    });
    node.write("web.yml", &web.to_string());
    let agent =
        Agent::start(&mut node.run(BINARY, "idle.after = '1s'\nserver.web_config = 'web.yml'"));
    node.gpus[2].ecc_corrected.rise(2_000);

    let job = json!({
        "scheme": "https",
        "basic_auth": {"username": "prometheus", "password": "secret"},
        "tls_config": {
            "ca_file": node.write("ca.crt", &authority.certificate()),
            "cert_file": node.write("reader.crt", &reader.certificate),
            "key_file": node.write("reader.key", &reader.key),
        },
    });
    let prometheus = Prometheus::start(&[agent.address], job);
    let ask = |query: &str| prometheus.ask(query);

    assert_eq!(ask(r#"max(gpu_power_window_watts{stat="max"})"#)["value"][1], "700");
    assert_eq!(ask("gpu_job_idle == 1")["metric"]["job_id"], "a\"b\\x2dc.service");
    assert_eq!(ask("abs(irate(gpu_busy_seconds_total[1m]) - 0.5) < 0.05")["metric"]["gpu"], "0");

    let manual = concat!(
        include_str!("../../docs/guides/monitoring.md"),
        include_str!("../../docs/reference/accounting.md")
    );
    let queries: String =
        manual.split("```promql\n").skip(1).flat_map(|rest| rest.split("```").next()).collect();
    let queries: Vec<_> =
        queries.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    assert!(queries.len() >= 6);
    queries.into_iter().for_each(|query| drop(ask(query)));
}
