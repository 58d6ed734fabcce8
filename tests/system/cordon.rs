//! Cordons, against a real API server. No kubelet runs, so none of this needs its socket.

use std::sync::{Arc, Mutex, mpsc};

use gpuwarden_harness::{Agent, FakeNode, Signal, wait_until};
use serde_json::{Value, json};

use crate::enforcing::{CORDONED, INCIDENT, brake_holds, fail, is_open_in_store, uncordon};
use crate::lab::Lab;
use crate::relay::{Fate, Relay};

/// Whether the node is cordoned, has our annotation, has our condition, and holds a Lease.
fn marks(lab: &Lab, name: &str) -> [bool; 4] {
    let all: Value = serde_json::from_str(&lab.sh("kubectl get nodes,leases -o json")).unwrap();
    let items = all["items"].as_array().unwrap();
    let node = items.iter().find(|own| own["metadata"]["name"] == name).unwrap();
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    [
        node["spec"]["unschedulable"] == true,
        node["metadata"]["annotations"]["gpuwarden/cordon"].is_string(),
        conditions.any(|own| own["type"] == "GPUUnhealthy" && own["status"] == "True"),
        items.iter().any(|own| {
            own["spec"]["holderIdentity"] == name
                && own["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"]
        }),
    ]
}

#[track_caller]
fn wait_for_marks(lab: &Lab, expected: [bool; 4]) {
    wait_until(&format!("the marks are {expected:?}"), || marks(lab, "n0") == expected);
}

fn annotation(lab: &Lab) -> String {
    lab.sh("kubectl get node n0 -o 'jsonpath={.metadata.annotations.gpuwarden/cordon}'")
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn a_persons_uncordon_stands_unless_the_fault_is_still_there() {
    let (lab, node) = (Lab::api_server(1), FakeNode::new(2));
    let agent = Agent::start(&mut lab.enforcer(&node, "n0", ""));
    node.gpus[1].ecc_corrected.rise(17_700);
    wait_for_marks(&lab, [true; 4]);
    assert_eq!(annotation(&lab), "gpuwarden: GPU 1 ecc_rate (incident 1)");
    assert!(lab.sh("kubectl get events").contains("GPU 1 ecc_rate"));
    node.gpus[1].ecc_corrected.set(0);
    agent.wait_for(CORDONED, 1.0);
    lab.sh("kubectl uncordon n0");
    wait_for_marks(&lab, [false; 4]);
    agent.watch(2 * 30, |scrape| scrape.assert(&[(CORDONED, Some(0.0)), (INCIDENT, None)]));

    node.gpus[0].remap_failed.set(1);
    wait_for_marks(&lab, [true; 4]);
    lab.sh("kubectl uncordon n0");
    wait_until("it is out again", || {
        annotation(&lab) == "gpuwarden: GPU 0 row_remap_failed (incident 3)"
    });
    assert_eq!((uncordon(&node, &[]), marks(&lab, "n0")), (None, [true; 4]));
    assert!(uncordon(&node, &["--accept"]).unwrap().contains("our cordon is lifted"));
    agent.watch(2 * 20, |_| {});
    assert_eq!(marks(&lab, "n0"), [false; 4]);
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn what_is_someone_elses_is_never_touched() {
    let (lab, node) = (Lab::api_server(1), FakeNode::new(1));
    let mut agent = Agent::start(&mut lab.enforcer(&node, "n0", "cordon.recover_after = '1s'"));
    lab.sh("kubectl cordon n0; kubectl taint node n0 repair=yes:NoSchedule; kubectl label node n0 gpuwarden/cordon=never");
    fail(&node);
    wait_for_marks(&lab, [true, false, true, false]);
    lab.sh("kubectl uncordon n0");
    agent.wait_for_log("labelled gpuwarden/cordon=never");
    assert_eq!(marks(&lab, "n0"), [false, false, true, false]);
    lab.sh("kubectl label node n0 gpuwarden/cordon-");
    wait_for_marks(&lab, [true; 4]);

    // A node that registers anew has not been repaired.
    lab.sh("kubectl delete -f nodes.json; kubectl create -f nodes.json; kubectl taint node n0 repair=yes:NoSchedule");
    wait_until("it is out again", || marks(&lab, "n0")[..3] == [true; 3]);
    agent.wait_for(CORDONED, 1.0);

    lab.sh("kubectl annotate node n0 gpuwarden/cordon-");
    wait_for_marks(&lab, [true, false, true, false]);
    agent.wait_for(CORDONED, 0.0);
    agent.stop(Signal::SIGTERM);
    node.boot("second");
    let agent = Agent::start(&mut lab.enforcer(&node, "n0", "cordon.recover_after = '1s'"));
    agent.wait_for_log("incident 1 is recovered");
    wait_for_marks(&lab, [true, false, false, false]);
    assert!(lab.sh("kubectl get node n0 -o json").contains("repair"));
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn of_twenty_nodes_that_fail_at_once_three_go_out() {
    let lab = Lab::api_server(39);
    lab.sh(r#"echo '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "no-gpu"}}' | kubectl create -f -"#);
    let out = || {
        let names = lab.sh("kubectl get nodes --field-selector spec.unschedulable=true -o 'jsonpath={.items[*].metadata.name}'");
        let names: Vec<_> = names.split_whitespace().map(String::from).collect();
        assert!(names.len() <= 3, "{names:?}");
        names
    };
    for max_nodes in ["3", "'10%'"] {
        brake_holds(&lab, max_nodes, out, |name| drop(lab.sh(&format!("kubectl uncordon {name}"))));
        lab.sh("kubectl delete leases --all; kubectl delete -f nodes.json --wait=false; kubectl create -f nodes.json");
    }
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn a_kill_at_any_request_of_a_cordon_or_an_uncordon_is_made_good() {
    let lab = Lab::api_server(1);
    let (relay, node) = (Relay::new(&lab), FakeNode::new(1));
    let start = || {
        let agent =
            Agent::start(lab.enforcer(&node, "n0", "").env("KUBECONFIG", &relay.kubeconfig));
        agent.watch(5, |_| {});
        agent
    };
    let (mut agent, mut kills) = (start(), [0, 0]);
    // The request at which it dies has either reached the server, or has not.
    for (fatal, is_delivered) in (0..7).flat_map(|n| [(n, false), (n, true)]) {
        for is_out in [true, false] {
            let ((reached, waiting), mut seen) = (mpsc::channel(), 0);
            relay.on_request(move |head| {
                if head.contains("/pods") || head.contains("watch=true") {
                    return Fate::Pass;
                }
                seen += 1;
                match seen - 1 {
                    n if n < fatal => return Fate::Pass,
                    n if n == fatal => reached.send(()).unwrap(),
                    _ => return Fate::Refuse,
                }
                if is_delivered { Fate::LoseAnswer } else { Fate::Refuse }
            });
            std::thread::scope(|scope| {
                scope.spawn(|| if is_out { fail(&node) } else { drop(uncordon(&node, &[])) });
                kills[usize::from(is_out)] +=
                    u32::from(waiting.recv_timeout(std::time::Duration::from_secs(2)).is_ok());
                agent.stop(Signal::SIGKILL);
            });
            relay.on_request(|_| Fate::Pass);
            agent = start();
            wait_for_marks(&lab, [is_out; 4]);
            assert_eq!(agent.wait_for(CORDONED, f64::from(is_out)).get(INCIDENT).is_some(), is_out);
            wait_until("the store agrees", || is_open_in_store(&node) == is_out);
        }
    }
    assert!(kills.iter().all(|&count| count >= 10), "{kills:?}");
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn a_cordon_outlasts_an_outage_and_a_conflict_and_a_node_at_rest_asks_nothing() {
    let lab = Lab::api_server(1);
    let (relay, node) = (Relay::new(&lab), FakeNode::new(1));
    let agent = Agent::start(lab.enforcer(&node, "n0", "").env("KUBECONFIG", &relay.kubeconfig));
    agent.watch(30, |_| {});
    let asked = Arc::new(Mutex::new(Vec::new()));
    let log = asked.clone();
    relay.on_request(move |head| {
        log.lock().unwrap().push(head.to_owned());
        Fate::Refuse
    });
    agent.watch(120, |_| {});
    assert_eq!(*asked.lock().unwrap(), [""; 0]);

    fail(&node);
    agent.wait_for(
        r#"gpuwarden_actions_total{action="cordon",mode="enforce",outcome="failed"}"#,
        1.0,
    );
    // Between the agent's look and its write, a person cordons the node.
    let mut cordon = Some(lab.command("kubectl"));
    relay.on_request(move |head| {
        if let Some(mut kubectl) = cordon.take_if(|_| head.starts_with("PATCH")) {
            assert!(kubectl.args(["cordon", "n0"]).output().unwrap().status.success());
        }
        Fate::Pass
    });
    agent.wait_for_log("someone else has the node out");
    assert_eq!(marks(&lab, "n0"), [true, false, true, false]);
    lab.sh("kubectl uncordon n0");
    wait_for_marks(&lab, [true; 4]);
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn the_manuals_rights_are_enough_and_a_rotated_token_is_picked_up() {
    let (lab, node) = (Lab::api_server(2), FakeNode::new(1));
    let rules = include_str!("../../docs/guides/cordon.md")
        .split("```yaml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let role = format!(
        "apiVersion: rbac.authorization.k8s.io/v1\nkind: ClusterRole\nmetadata: {{name: warden}}\n{rules}"
    );
    let cluster = json!({"server": "https://127.0.0.1:16443", "certificate-authority": lab.path().join("api/ca.crt")});
    let config = json!({
        "current-context": "own", "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"tokenFile": lab.path().join("token")}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own", "namespace": "warden"}}],
    });
    for (name, text) in [("role.yaml", role), ("own.kubeconfig", config.to_string())] {
        std::fs::write(lab.path().join(name), text).unwrap();
    }
    let new_token = "kubectl -n warden create serviceaccount agent; kubectl -n warden create token agent | tr -d '\\n' >token";
    lab.sh(&format!("kubectl create namespace warden; {new_token}; kubectl create -f role.yaml
        kubectl create clusterrole reader --verb=get --resource=nodes
        kubectl create clusterrolebinding reader --clusterrole=reader --serviceaccount=warden:agent"));
    let mut run = lab.enforcer(&node, "n0", "");
    let doctor = || {
        let output = node
            .command(crate::BINARY, "doctor")
            .env("KUBECONFIG", lab.path().join("own.kubeconfig"))
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert!(doctor().contains("may not list nodes, watch nodes, patch nodes, patch nodes/status"));
    lab.sh("kubectl delete clusterrolebinding reader; kubectl create clusterrolebinding warden --clusterrole=warden --serviceaccount=warden:agent");
    assert!(doctor().contains("the agent can cordon n0, with Leases in warden"));

    let agent = Agent::start(run.env("KUBECONFIG", lab.path().join("own.kubeconfig")));
    lab.sh("kubectl -n warden delete serviceaccount agent; while kubectl --kubeconfig own.kubeconfig get nodes; do sleep 1; done");
    fail(&node);
    agent.wait_for_log("cordon failed");
    lab.sh(new_token);
    agent.wait_for(CORDONED, 1.0);
    assert!(
        lab.sh("kubectl -n warden get leases").contains("n0")
            && lab.sh("kubectl get events").contains("xid:95")
    );
    assert!(uncordon(&node, &[]).is_some());
    assert_eq!(
        (marks(&lab, "n0"), lab.sh("kubectl -n warden get leases -o name")),
        ([false; 4], String::new())
    );
}
