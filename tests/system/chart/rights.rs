//! What the chart lets an agent read and stop, on a real API server. The agent's node is `n0`.

use gpuwarden_harness::poll;
use serde_json::{Value, json};

use super::{WRONG_NODE, install_from_checkout};
use crate::kubernetes::apply;
use crate::lab::Lab;

/// Not the default name, to show that the roles and the policies follow the value.
const ACCOUNT: &str = "ours";

const SCALED: [&str; 3] = ["Deployment", "StatefulSet", "ReplicaSet"];
const STOP_ANNOTATION: &str = "kubeflow-resource-stopped";

#[test]
#[ignore = "needs root, Kubernetes and Helm: run tests/system/run"]
fn an_agent_can_stop_the_listed_owners_on_its_node_and_change_nothing_else() {
    let lab = Lab::api_server(2);
    create_namespaces_and_the_notebook_kind(&lab);
    for kind in SCALED.into_iter().chain(["Job", "Notebook"]) {
        create_owner_with_a_pod(&lab, kind, "here", "n0");
        create_owner_with_a_pod(&lab, kind, "there", "n1");
    }
    create_a_job_of_a_cron_job(&lab);

    // The kinds are read without regard to case.
    install(&lab, "enforce", "Deployment,statefulset,REPLICASET,Job,Notebook");
    create_the_agents_token(&lab);
    owners_with_a_pod_on_another_node_cannot_be_stopped(&lab);
    nothing_but_the_stop_is_allowed(&lab);
    a_pod_with_a_controller_is_evicted_only_in_a_dry_run(&lab);
    owners_on_its_own_node_can_be_stopped(&lab);
    a_pod_that_has_ended_elsewhere_does_not_protect_its_job(&lab);
    it_can_read_owners_and_use_openshifts_privileged_constraint(&lab);

    install(&lab, "enforce", "CronJob");
    only_the_jobs_of_cron_jobs_can_be_stopped(&lab);

    install(&lab, "dry_run", "CronJob");
    wait_for_refusal(|| stop(&lab, "Job", "nightly"), "cannot patch resource");
}

fn install(lab: &Lab, mode: &str, kinds: &str) {
    let ray_jobs = json!([{"apiGroups": ["ray.io"], "resources": ["rayjobs"], "verbs": ["get"]}]);
    let flags = format!(
        "--set serviceAccount.name={ACCOUNT},config.reaper.mode={mode} \
        --set 'config.reaper.owner_kinds={{{kinds}}}' --set-json 'rbac.extraRules={ray_jobs}'"
    );
    install_from_checkout(lab, &flags);
}

fn create_namespaces_and_the_notebook_kind(lab: &Lab) {
    lab.sh("for name in warden vision; do kubectl create namespace $name; done
        kubectl -n vision create serviceaccount default");

    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": anything}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "notebooks.kubeflow.org"},
        "spec": {
            "group": "kubeflow.org",
            "scope": "Namespaced",
            "names": {"kind": "Notebook", "plural": "notebooks"},
            "versions": [version],
        },
    });
    apply(lab, &definition);
    lab.sh("timeout 60 sh -c 'until kubectl get notebooks; do sleep 0.2; done'");
}

fn api_version(kind: &str) -> &'static str {
    match kind {
        "Job" | "CronJob" => "batch/v1",
        "Notebook" => "kubeflow.org/v1",
        _ => "apps/v1",
    }
}

fn pod_spec() -> Value {
    json!({"containers": [{"name": "main", "image": "none"}]})
}

fn owner(kind: &str, name: &str) -> Value {
    let labels = json!({"app": name});
    let mut spec = json!({"template": {"metadata": {"labels": labels}, "spec": pod_spec()}});
    if SCALED.contains(&kind) {
        spec["selector"] = json!({"matchLabels": labels});
    } else {
        spec["template"]["spec"]["restartPolicy"] = "Never".into();
    }
    json!({"apiVersion": api_version(kind), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn controlled_by(kind: &str, name: &str, uid: &str) -> Value {
    json!([{"apiVersion": api_version(kind), "kind": kind, "name": name, "uid": uid, "controller": true}])
}

/// The lab runs no controller, so the pod gets the marks that its controllers would give it.
fn create_owner_with_a_pod(lab: &Lab, kind: &str, name: &str, node: &str) {
    apply(lab, &owner(kind, name));
    let resource = kind.to_lowercase();
    let uid =
        lab.sh(&format!("kubectl -n vision get {resource} {name} -o jsonpath={{.metadata.uid}}"));

    let mut metadata = match kind {
        "Deployment" => json!({
            "labels": {"pod-template-hash": "5d8f"},
            "ownerReferences": controlled_by("ReplicaSet", &format!("{name}-5d8f"), "another"),
        }),
        "Notebook" => json!({
            "labels": {"notebook-name": name},
            "ownerReferences": controlled_by("StatefulSet", name, "another"),
        }),
        _ => json!({"ownerReferences": controlled_by(kind, name, &uid)}),
    };
    metadata["name"] = format!("{resource}-{name}").into();
    let mut spec = pod_spec();
    spec["nodeName"] = node.into();
    apply(lab, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
}

fn create_a_job_of_a_cron_job(lab: &Lab) {
    let mut job = owner("Job", "nightly");
    job["metadata"]["ownerReferences"] = controlled_by("CronJob", "nightly", "another");
    apply(lab, &job);
}

/// A token that is bound to a pod names the pod's node.
fn create_the_agents_token(lab: &Lab) {
    let overrides = json!({"spec": {"nodeName": "n0", "serviceAccountName": ACCOUNT}});
    lab.sh(&format!(
        "kubectl -n warden run agent --image none --overrides '{overrides}'
        kubectl -n warden create token {ACCOUNT} --bound-object-kind Pod --bound-object-name agent >token"
    ));
}

/// Returns the API server's answer, and then its status code.
fn as_agent(lab: &Lab, method: &str, path: &str, body: &Value) -> String {
    let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
    lab.sh(&format!(
        "server=$(kubectl config view -o 'jsonpath={{.clusters[0].cluster.server}}')
        curl -sS --noproxy '*' --cacert api/ca.crt -H \"Authorization: Bearer $(cat token)\" -X {method} \
          -H 'Content-Type: application/{kind}' -d '{body}' -w '%{{http_code}}' \"$server/{path}\""
    ))
}

/// A dry run meets the same checks, and can be repeated until a new role or policy is in force.
fn patch(lab: &Lab, kind: &str, name: &str, change: &Value) -> String {
    let subresource = if SCALED.contains(&kind) { "/scale" } else { "" };
    let collection =
        format!("apis/{}/namespaces/vision/{}s", api_version(kind), kind.to_lowercase());
    as_agent(lab, "PATCH", &format!("{collection}/{name}{subresource}?dryRun=All"), change)
}

fn stop(lab: &Lab, kind: &str, name: &str) -> String {
    let change = match kind {
        "Job" => json!({"spec": {"suspend": true}}),
        "Notebook" => json!({"metadata": {"annotations": {STOP_ANNOTATION: "now"}}}),
        _ => json!({"spec": {"replicas": 0}}),
    };
    patch(lab, kind, name, &change)
}

#[track_caller]
fn wait_for_answer(request: impl Fn() -> String, is_expected: impl Fn(&str) -> bool) {
    let answer = poll(|| Some(request()).filter(|answer| is_expected(answer)));
    assert!(answer.is_some(), "{}", request());
}

#[track_caller]
fn wait_for_refusal(request: impl Fn() -> String, reason: &str) {
    wait_for_answer(request, |answer| answer.ends_with("403") && answer.contains(reason));
}

#[track_caller]
fn wait_for_success(request: impl Fn() -> String) {
    wait_for_answer(request, |answer| answer.ends_with("200") || answer.ends_with("201"));
}

fn owners_with_a_pod_on_another_node_cannot_be_stopped(lab: &Lab) {
    for kind in SCALED.into_iter().chain(["Job", "Notebook"]) {
        wait_for_refusal(|| stop(lab, kind, "there"), WRONG_NODE);
    }
}

fn nothing_but_the_stop_is_allowed(lab: &Lab) {
    let stopped = json!({STOP_ANNOTATION: "now"});
    let suspended = json!({"suspend": true});
    for (kind, change) in [
        ("Deployment", json!({"spec": {"replicas": 2}})),
        ("Job", json!({"spec": {"suspend": false}})),
        ("Job", json!({"spec": {"suspend": true, "parallelism": 2}})),
        ("Job", json!({"spec": suspended, "metadata": {"labels": {"team": "red"}}})),
        ("Notebook", json!({"metadata": {"annotations": {STOP_ANNOTATION: null}}})),
        (
            "Notebook",
            json!({"metadata": {"annotations": {STOP_ANNOTATION: "now", "note": "mine"}}}),
        ),
        ("Notebook", json!({"metadata": {"annotations": stopped, "labels": {"team": "red"}}})),
        ("Notebook", json!({"metadata": {"annotations": stopped}, "spec": {"template": null}})),
    ] {
        wait_for_refusal(|| patch(lab, kind, "here", &change), "may only stop");
    }
    wait_for_refusal(|| stop(lab, "Job", "nightly"), "reaper.owner_kinds");
}

fn a_pod_with_a_controller_is_evicted_only_in_a_dry_run(lab: &Lab) {
    let evict = |name: &str, query: &str, options: Value| {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": options,
        });
        let path = format!("api/v1/namespaces/vision/pods/{name}/eviction{query}");
        as_agent(lab, "POST", &path, &eviction)
    };
    wait_for_refusal(|| evict("job-there", "?dryRun=All", json!({})), WRONG_NODE);
    wait_for_refusal(|| evict("job-here", "", json!({})), "no controller");
    wait_for_success(|| evict("job-here", "?dryRun=All", json!({})));
    wait_for_success(|| evict("job-here", "", json!({"dryRun": ["All"]})));
}

fn owners_on_its_own_node_can_be_stopped(lab: &Lab) {
    for kind in SCALED.into_iter().chain(["Job", "Notebook"]) {
        wait_for_success(|| stop(lab, kind, "here"));
    }
}

fn a_pod_that_has_ended_elsewhere_does_not_protect_its_job(lab: &Lab) {
    let failed = json!({"status": {"phase": "Failed"}});
    lab.sh(&format!("kubectl -n vision patch pod job-there --subresource status -p '{failed}'"));
    wait_for_success(|| stop(lab, "Job", "there"));
}

fn it_can_read_owners_and_use_openshifts_privileged_constraint(lab: &Lab) {
    // Unlike `kubectl auth can-i`, a review works for a kind that is not installed.
    let is_allowed = |attributes: Value| {
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        });
        let path = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        let answer = as_agent(lab, "POST", path, &review);
        let answer: Value =
            serde_json::from_str(answer.strip_suffix("201").expect(&answer)).unwrap();
        answer["status"]["allowed"] == true
    };

    for (group, resource) in [
        ("", "namespaces"),
        ("resource.k8s.io", "resourceclaims"),
        ("apps", "daemonsets"),
        ("batch", "cronjobs"),
        ("jobset.x-k8s.io", "jobsets"),
        ("ray.io", "rayclusters"),
        ("ray.io", "rayjobs"),
    ] {
        let may =
            |verb: &str| is_allowed(json!({"verb": verb, "group": group, "resource": resource}));
        assert!(may("get") && !may("patch"), "{resource}");
    }
    assert!(is_allowed(json!({
        "verb": "use",
        "group": "security.openshift.io",
        "resource": "securitycontextconstraints",
        "name": "privileged",
        "namespace": "warden",
    })));
}

fn only_the_jobs_of_cron_jobs_can_be_stopped(lab: &Lab) {
    wait_for_refusal(|| stop(lab, "Job", "here"), "reaper.owner_kinds");
    wait_for_success(|| stop(lab, "Job", "nightly"));
    for kind in SCALED.into_iter().chain(["Notebook"]) {
        wait_for_refusal(|| stop(lab, kind, "here"), "cannot patch resource");
    }
}
