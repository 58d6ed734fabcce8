//! The agent takes dcgm-exporter's place, for a real Prometheus and on a real kubelet.

use std::process::Command;

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, MIB, ProcessKind, Scrape, command};
use serde_json::{Value, json};

use crate::BINARY;
use crate::artefacts::checkout;
use crate::kubernetes::{apply, claim, pid, pod, prepare, uid};
use crate::lab::Lab;
use crate::prometheus::Prometheus;

/// What the driver reports for the two GPUs, by metric.
const READINGS: [(&str, [f64; 2]); 6] = [
    ("DCGM_FI_DEV_GPU_TEMP", [61.0, 64.0]),
    ("DCGM_FI_DEV_POWER_USAGE", [420.5, 650.0]),
    ("DCGM_FI_DEV_SM_CLOCK", [1_410.0, 1_755.0]),
    ("DCGM_FI_DEV_GPU_UTIL", [29.0, 97.0]),
    ("DCGM_FI_DEV_FB_USED", [1_234.0, 70_000.0]),
    ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", [0.25, 0.5]),
];

/// Two GPUs that report `READINGS`.
fn node_with_readings() -> FakeNode {
    let node = FakeNode::new(2);
    for (index, gpu) in node.gpus[..2].iter().enumerate() {
        // Each reading has the factor from the metric's unit to the driver's.
        let driver_readings = [
            (&gpu.celsius, 1),
            (&gpu.instant_milliwatts, 1_000),
            (&gpu.sm_megahertz, 1),
            (&gpu.utilization_percent, 1),
            (&gpu.memory_used_bytes, MIB),
            (&gpu.engines.tensor, 100),
        ];
        for ((reading, factor), (_, values)) in driver_readings.into_iter().zip(READINGS) {
            reading.set((values[index] * factor as f64) as u64);
        }
    }
    node
}

fn start_exporter(node: &FakeNode, flags: &[&str]) -> Agent {
    let mut exporter = command(BINARY);
    exporter.args(["dcgm-exporter", "-a", "127.0.0.1:0"]).args(flags);
    exporter.env("GPUWARDEN_CONFIG", node.configure(""));
    exporter.env("LD_LIBRARY_PATH", node.library_folder());
    Agent::spawn(&mut exporter)
}

/// Returns once Prometheus has the profiling metrics of both GPUs.
fn start_prometheus(exporter: &Agent) -> Prometheus {
    let prometheus = Prometheus::start(&[exporter.address], json!({}));
    prometheus.wait_for("count(DCGM_FI_PROF_PIPE_TENSOR_ACTIVE) == 2");
    prometheus
}

#[test]
#[ignore = "needs Prometheus: run tests/system/run"]
fn prometheus_keeps_the_names_of_its_counters() {
    let node = node_with_readings();
    let exporter = start_exporter(&node, &[]);
    let prometheus = start_prometheus(&exporter);
    prometheus.wait_for("count(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION == 5e9) == 2");
}

#[test]
#[ignore = "needs Prometheus and ../shared/data: run tests/system/run"]
fn real_data_every_query_of_its_dashboard_returns_what_the_driver_says() {
    let data = checkout().join("../shared/data/dcgm-exporter");
    let counters = data.join("default-counters.csv");
    let node = node_with_readings();
    let exporter = start_exporter(&node, &["-f", counters.to_str().unwrap()]);
    let prometheus = start_prometheus(&exporter);

    let instance = exporter.address.to_string();
    let text = std::fs::read_to_string(data.join("dcgm-exporter-dashboard.json")).unwrap();
    let text = text.replace("$instance", &instance).replace("$gpu", "0|1");
    let dashboard: Value = serde_json::from_str(&text).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets: Vec<_> =
        panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()).collect();
    assert_eq!(targets.len(), 8);
    for target in targets {
        assert_query_returns_the_readings(&prometheus, target["expr"].as_str().unwrap());
    }

    // The dashboard fills its variables from the labels of this metric.
    assert_eq!(prometheus.wait_for("DCGM_FI_DEV_GPU_TEMP")["metric"]["instance"], instance);
}

fn assert_query_returns_the_readings(prometheus: &Prometheus, query: &str) {
    let (_, [first, second]) =
        READINGS.into_iter().find(|(metric, _)| query.contains(metric)).expect(query);
    let assert_returns = |value: f64, gpu: Option<&str>| {
        let series = prometheus.wait_for(&format!("({query}) == {value}"));
        assert_eq!(series["metric"]["gpu"].as_str(), gpu, "{query}");
    };

    if query.starts_with("avg(") {
        assert_returns((first + second) / 2.0, None);
    } else if query.starts_with("sum(") {
        assert_returns(first + second, None);
    } else {
        let scale = if query.ends_with("* 1000000") { 1e6 } else { 1.0 };
        assert_returns(first * scale, Some("0"));
        assert_returns(second * scale, Some("1"));
    }
}

/// The text of each series after its label `Hostname`, which is where the pod's labels go.
fn line_endings(scrape: &Scrape) -> Vec<&str> {
    let halves = scrape.text.lines().filter_map(|line| line.split_once(r#"Hostname="node1""#));
    halves.map(|(_, ending)| ending).collect()
}

fn pod_labels(pod: &str) -> String {
    format!(r#",container="main",namespace="vision",pod="{pod}""#)
}

fn exporter_in_lab(lab: &Lab, node: &FakeNode, flags: &[&str]) -> Command {
    let mut exporter = lab.command(BINARY);
    exporter.args(["dcgm-exporter", "-a", "127.0.0.1:0"]).args(flags);
    exporter.env("LD_LIBRARY_PATH", node.library_folder()).env("NODE_NAME", "node1");
    exporter
}

/// The pod `whole` gets GPUs 0 and 1, `a` and `b` share GPU 2, and `claimant` claims GPU 3.
fn start_pods(lab: &Lab, node: &FakeNode) {
    let labels = json!({"app.kubernetes.io/name": "llm", "other": "x"});
    apply(lab, &pod("whole", labels, json!({"limits": {"nvidia.com/gpu": 2}})));

    for (name, mebibytes) in [("a", 5), ("b", 7)] {
        apply(lab, &pod(name, json!({}), json!({"limits": {"nvidia.com/gpu.shared": 1}})));
        node.gpus[2].add_process(ProcessKind::Compute, pid(lab, name), mebibytes * MIB);
    }
    node.gpus[2].memory_used_bytes.set(13 * MIB);

    claim(lab, &FakeDriverState::uuid(3));
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn pods_are_named_as_it_names_them() {
    let lab = Lab::up("kubelet", &[]);
    let node = FakeNode::new(4);
    prepare(&lab);
    lab.sh("echo 'DCGM_FI_DEV_FB_USED, gauge, Used.' >list.csv
        kubectl create configmap list --from-file=metrics=list.csv");
    start_pods(&lab, &node);

    let mut command = exporter_in_lab(&lab, &node, &["-k", "-f", "list.csv"]);
    let without_api = Agent::spawn(command.env_remove("KUBECONFIG").env("HOME", lab.path()));
    the_kubelet_alone_names_the_first_pod_of_each_gpu(&without_api);

    let flags = [
        "-k",
        "-m",
        "default:list",
        "--kubernetes-virtual-gpus",
        "--kubernetes-enable-dra",
        "--kubernetes-enable-pod-labels",
        "--kubernetes-pod-label-allowlist-regex",
        "^app",
    ];
    let with_api = Agent::spawn(&mut exporter_in_lab(&lab, &node, &flags));
    flags_add_shared_gpus_claims_and_pod_labels(&lab, &with_api);
    a_deleted_pod_leaves_the_labels(&lab, &with_api);
}

fn the_kubelet_alone_names_the_first_pod_of_each_gpu(exporter: &Agent) {
    let whole = pod_labels("whole") + "} 0";
    let shared = pod_labels("a") + "} 13";
    let expected = [&whole, &whole, &shared, "} 0"];
    exporter.scrape_until("the pods", |scrape| line_endings(scrape) == expected);
    assert!(!exporter.stderr().contains("pods"), "{}", exporter.stderr());
}

fn flags_add_shared_gpus_claims_and_pod_labels(lab: &Lab, exporter: &Agent) {
    let claimant = concat!(
        r#"{gpu="3",pod="claimant",dra_claim_name="gpu",dra_driver_name="gpu.nvidia.com","#,
        r#"dra_pool_name="node1",dra_device_name="gpu-a"}"#,
    );
    let scrape = exporter.wait_for_all(&[
        (r#"{gpu="2",pod="a"}"#, 5.0),
        (r#"{gpu="2",pod="b"}"#, 7.0),
        (claimant, 0.0),
    ]);

    let whole = format!(
        r#",app_kubernetes_io_name="llm"{},pod_uid="{}"}} 0"#,
        pod_labels("whole"),
        uid(lab, "whole")
    );
    assert_eq!(line_endings(&scrape)[..5], ["} 0", &whole, "} 0", &whole, "} 13"]);
    assert_ne!(
        scrape.all(r#"{pod="a"}"#)[0].labels["vgpu"],
        scrape.all(r#"{pod="b"}"#)[0].labels["vgpu"]
    );
}

fn a_deleted_pod_leaves_the_labels(lab: &Lab, exporter: &Agent) {
    lab.sh("kubectl -n vision delete pod whole");
    exporter.scrape_until("free GPUs", |scrape| {
        line_endings(scrape).starts_with(&["} 0", "} 0", "} 13"])
    });
}
