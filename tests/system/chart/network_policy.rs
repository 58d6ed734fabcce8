//! The chart's NetworkPolicy, on a real API server.

use serde_json::{Value, json};

use super::install_from_checkout;
use crate::lab::Lab;

fn installed_spec(lab: &Lab, kind: &str) -> Value {
    let json = lab.sh(&format!("kubectl -n warden get {kind} gpuwarden -o json"));
    let object: Value = serde_json::from_str(&json).unwrap();
    object["spec"].clone()
}

/// The lab has no pod network, so the API server evaluates the policy's selectors in its place.
#[test]
#[ignore = "needs root, Kubernetes and Helm: run tests/system/run"]
fn the_network_policy_selects_the_agents_and_admits_only_monitoring_namespaces() {
    let lab = Lab::api_server(1);
    lab.sh("for name in warden monitoring vision; do kubectl create namespace $name; done");

    by_default_the_policy_admits_monitoring_namespaces_to_the_port(&lab);
    other_peers_can_replace_the_namespaces(&lab);
    the_policy_can_be_turned_off(&lab);
}

fn by_default_the_policy_admits_monitoring_namespaces_to_the_port(lab: &Lab) {
    install_from_checkout(lab, "--set port=9500");
    let policy = installed_spec(lab, "networkpolicy");
    let daemonset = installed_spec(lab, "daemonset");
    assert_eq!(policy["podSelector"], daemonset["selector"]);
    assert_eq!(policy["policyTypes"], json!(["Ingress"]));

    let [rule] = &policy["ingress"].as_array().unwrap()[..] else { panic!("{policy}") };
    assert_eq!(rule["ports"], json!([{"protocol": "TCP", "port": 9500}]));
    let [same_namespace, other_namespaces] = &rule["from"].as_array().unwrap()[..] else {
        panic!("{policy}")
    };
    assert_eq!(*same_namespace, json!({"podSelector": {}}));

    let term = &other_namespaces["namespaceSelector"]["matchExpressions"][0];
    let names: Vec<String> = serde_json::from_value(term["values"].clone()).unwrap();
    let selector = format!("{} in ({})", term["key"].as_str().unwrap(), names.join(","));
    let admitted = lab.sh(&format!("kubectl get namespaces -o name -l '{selector}'"));
    assert_eq!(admitted, "namespace/kube-system\nnamespace/monitoring");
}

fn other_peers_can_replace_the_namespaces(lab: &Lab) {
    let block = json!({"ipBlock": {"cidr": "192.0.2.0/24"}});
    let values = json!({"namespaces": [], "extraFrom": [block]});
    install_from_checkout(lab, &format!("--set-json 'networkPolicy={values}'"));

    let policy = installed_spec(lab, "networkpolicy");
    assert_eq!(policy["ingress"][0]["from"], json!([{"podSelector": {}}, block]));
}

fn the_policy_can_be_turned_off(lab: &Lab) {
    install_from_checkout(lab, "--set networkPolicy.enabled=false");
    assert_eq!(lab.sh("kubectl -n warden get networkpolicies -o name"), "");
}
