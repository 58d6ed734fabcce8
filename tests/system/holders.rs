//! Who holds a GPU under DRA and under the plugins that share GPUs, on a real kubelet.
//!
//! The DRA plugins are real ones of our own. KAI, HAMi and Volcano are imitated: their device ids are
//! offered by `lab/gpu_plugin.py`, and these tests write their labels and annotations.

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, MIB, ProcessKind};
use serde_json::{Value, json};

use crate::kubernetes::{
    apply, claiming_pod, offer_gpu_through_dra, offer_through_dra, pid, pod, start, uid,
};
use crate::lab::{Lab, assert_billed, wait_for_gpus};

const KUBERNETES_UP: &str = r#"gpuwarden_source_up{source="kubernetes"}"#;

fn limits(resource: &str, count: u32) -> Value {
    json!({"limits": {resource: count}})
}

#[track_caller]
fn wait_for_allocated(agent: &Agent, expected: [u8; 4]) {
    let expected = expected.map(f64::from);
    agent.scrape_until(&format!("{expected:?} held"), |scrape| {
        scrape.values("gpu_allocated") == expected
    });
}

fn delete_pods(lab: &Lab, agent: &Agent) {
    lab.sh("kubectl delete pods --all --all-namespaces --grace-period=1");
    wait_for_allocated(agent, [0; 4]);
}

#[track_caller]
fn assert_pod_billed(lab: &Lab, agent: &Agent, name: &str, expected: f64) {
    assert_billed(agent, &uid(lab, name), expected);
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn in_kubernetes_each_kind_of_holder_holds_and_pays_for_its_part() {
    let lab = Lab::up("kubelet", &[("LAB_SHARING", "1")]);
    let node = FakeNode::new(4);
    let agent = start(&lab, &node, "health.misuse_after = '1s'");
    offer_gpu_through_dra(&lab, &FakeDriverState::uuid(3));

    claims_for_a_nic_hide_no_gpu(&lab, &agent);
    a_monitor_holds_nothing_and_a_claim_of_an_init_container_holds_its_gpu(&lab, &agent);
    a_time_slice_costs_the_same_alone_and_beside_another(&lab, &agent);
    under_kai_the_sharers_hold_and_the_reservation_does_not(&lab, &node, &agent);
    under_hami_and_volcano_the_annotation_names_the_gpu(&lab, &node, &agent);
    a_plugin_that_cannot_be_read_leaves_no_gpu_free(&lab, &node, &agent);
}

fn create_claim(lab: &Lab, name: &str, class: &str, is_admin: bool) {
    let exactly = json!({"deviceClassName": class, "adminAccess": is_admin.then_some(true)});
    let claim = json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "device", "exactly": exactly}]}},
    });
    apply(lab, &claim);
}

fn claims_for_a_nic_hide_no_gpu(lab: &Lab, agent: &Agent) {
    offer_through_dra(lab, "nic", "nic.example.com", json!({"name": "nic-a"}));
    create_claim(lab, "nic", "nic", false);

    // No container names the claim, so the kubelet does not list it.
    let mut trainer = pod("trainer", json!({}), limits("nvidia.com/gpu", 2));
    trainer["spec"]["resourceClaims"] = json!([{"name": "nic", "resourceClaimName": "nic"}]);
    apply(lab, &trainer);
    pid(lab, "trainer");
    wait_for_allocated(agent, [1, 1, 0, 0]);
    agent
        .check_during_samples(4 * 30, |scrape| assert_eq!(scrape.values("gpu_allocated").len(), 4));
    delete_pods(lab, agent);
}

fn a_monitor_holds_nothing_and_a_claim_of_an_init_container_holds_its_gpu(
    lab: &Lab,
    agent: &Agent,
) {
    lab.sh("kubectl label namespace vision resource.kubernetes.io/admin-access=true");
    create_claim(lab, "monitor", "gpu", true);
    apply(lab, &claiming_pod("monitor", "monitor"));
    pid(lab, "monitor");

    create_claim(lab, "work", "gpu", false);
    let mut worker = claiming_pod("worker", "work");
    let mut init = worker["spec"]["containers"][0].clone();
    init["name"] = "init".into();
    init["command"] = json!(["true"]);
    worker["spec"]["initContainers"] = json!([init]);
    worker["spec"]["containers"][0]["resources"] = json!({});
    apply(lab, &worker);
    pid(lab, "worker");

    wait_for_allocated(agent, [0, 0, 0, 1]);
    assert_pod_billed(lab, agent, "worker", 1.0);
    assert!(agent.scrape().all(r#"gpu_job_info{pod_name="monitor"}"#).is_empty());
    delete_pods(lab, agent);
}

fn a_time_slice_costs_the_same_alone_and_beside_another(lab: &Lab, agent: &Agent) {
    apply(lab, &pod("first", json!({}), limits("nvidia.com/gpu.shared", 1)));
    assert_pod_billed(lab, agent, "first", 0.5);
    apply(lab, &pod("second", json!({}), limits("nvidia.com/gpu.shared", 1)));
    assert_pod_billed(lab, agent, "second", 0.5);
    assert_pod_billed(lab, agent, "first", 0.5);
    delete_pods(lab, agent);
}

fn under_kai_the_sharers_hold_and_the_reservation_does_not(
    lab: &Lab,
    node: &FakeNode,
    agent: &Agent,
) {
    let group = json!({"runai-gpu-group": "g1"});
    let reservation = pod("gpu-reservation-1", group.clone(), limits("nvidia.com/gpu", 1));
    lab.sh(&format!(
        "kubectl create namespace kai-resource-reservation
        until kubectl -n kai-resource-reservation create -f - <<<'{reservation}'; do sleep 0.2; done"
    ));

    for (name, team, fraction) in [("half", "red", "0.5"), ("quarter", "blue", "0.25")] {
        let mut sharer = pod(name, group.clone(), json!({}));
        sharer["metadata"]["labels"]["team"] = team.into();
        sharer["metadata"]["annotations"]["gpu-fraction"] = fraction.into();
        apply(lab, &sharer);
    }
    let scrape = agent.scrape_until("both sharers", |scrape| scrape.all("gpu_job_info").len() == 2);
    let gpu: usize = scrape.all("gpu_job_info")[0].labels["gpu"].parse().unwrap();
    let pids = ["half", "quarter"].map(|name| pid(lab, name));
    for pid in pids {
        node.gpus[gpu].add_process(ProcessKind::Compute, pid, MIB);
    }
    assert_pod_billed(lab, agent, "half", 0.5);
    assert_pod_billed(lab, agent, "quarter", 0.25);

    // A tenant cannot lower the bill afterwards.
    lab.sh("kubectl -n vision annotate --overwrite pod half gpu-fraction=0.01");
    agent.check_during_samples(4 * 40, |scrape| scrape.assert(&[("gpu_anomaly", None)]));
    assert_pod_billed(lab, agent, "half", 0.5);

    for pid in pids {
        node.gpus[gpu].remove_process(pid);
    }
    delete_pods(lab, agent);
}

fn under_hami_and_volcano_the_annotation_names_the_gpu(lab: &Lab, node: &FakeNode, agent: &Agent) {
    // The kubelet's ids are all of GPU 0.
    let total_bytes = node.gpus[1].memory_total_bytes.read().unwrap();
    let mut hami = pod("hami", json!({}), limits("nvidia.com/gpu.hami", 1));
    hami["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"] =
        format!("{},NVIDIA,8000,10:;", FakeDriverState::uuid(1)).into();
    let mut volcano = pod("volcano", json!({}), limits("volcano.sh/vgpu-number", 1));
    volcano["metadata"]["annotations"]["volcano.sh/vgpu-ids-new"] =
        format!("{},NVIDIA,2,0:", FakeDriverState::uuid(2)).into();
    apply(lab, &hami);
    apply(lab, &volcano);

    wait_for_allocated(agent, [0, 1, 1, 0]);
    assert_pod_billed(lab, agent, "hami", (8_000 * MIB) as f64 / total_bytes as f64);
    assert_pod_billed(lab, agent, "volcano", 0.25);
}

fn a_plugin_that_cannot_be_read_leaves_no_gpu_free(lab: &Lab, node: &FakeNode, agent: &Agent) {
    apply(lab, &pod("opaque", json!({}), limits("example.com/vgpu", 1)));
    assert_eq!(agent.wait_for(KUBERNETES_UP, 0.0).values("gpu_allocated"), [1.0, 1.0]);
    wait_for_gpus(agent, r#"pod_name="hami""#, &[1]);
    let report = lab.doctor(node);
    assert!(report.contains("a pod has example.com/vgpu from a plugin"), "{report}");

    delete_pods(lab, agent);
    agent.wait_for(KUBERNETES_UP, 1.0);
}
