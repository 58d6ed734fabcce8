//! The reaper, enforced, in a real Slurm and on a real kubelet.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use gpuwarden_harness::{Agent, FakeNode, ProcessKind, Scrape, free_address, poll, wait_until};
use serde_json::{Value, json};

use crate::BINARY;
use crate::kubernetes::{self, apply, deployment, pod};
use crate::lab::{Lab, as_user};
use crate::prometheus::{NEED_SLURM, Prometheus, assert_valid_metrics};

const SETTINGS: &str = "\
idle.after = '6s'
reaper.mode = 'enforce'
reaper.grace = '9s'
reaper.max_per_hour = 99
findings.after = '2s'";

/// The history of a job that stays idle.
const ENDED: [&str; 2] = ["warn done", "end done"];
/// The history of a job that starts to work, or asks for more time, before it is ended.
const SAVED: [&str; 2] = ["warn done", "withdraw done"];

/// A running job or pod with one GPU on each of its nodes.
struct PlacedJob {
    /// What `actions --job` takes: Slurm's id, or the pod's name.
    id: String,
    /// NVML's index.
    gpu: usize,
}

fn actions(node: &FakeNode, job: &str) -> Vec<Value> {
    let output = node.command(BINARY, "actions").args(["--json", "--job", job]).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

/// The kind and the outcome of an action, as in `warn done`.
fn summary(action: &Value) -> String {
    format!("{} {}", action["action"].as_str().unwrap(), action["outcome"].as_str().unwrap())
}

fn history(node: &FakeNode, job: &str) -> Vec<String> {
    actions(node, job).iter().map(summary).collect()
}

/// Waits until an action with that summary has been recorded for the job, and returns the first.
#[track_caller]
fn wait_for_action(node: &FakeNode, job: &str, expected: &str) -> Value {
    let found = poll(|| actions(node, job).into_iter().find(|action| summary(action) == expected));
    found.unwrap_or_else(|| panic!("no {expected} of {job} in {:#?}", actions(node, job)))
}

#[track_caller]
fn assert_detail_has(action: &Value, text: &str) {
    assert!(action["detail"].as_str().unwrap().contains(text), "{action}");
}

fn unix_seconds(action: &Value) -> f64 {
    action["at"].as_f64().unwrap()
}

/// The command that the warning gives for extending the limit.
fn extension_command(warning: &Value) -> &str {
    let (_, command) = warning["detail"].as_str().unwrap().split_once("run: ").unwrap();
    command
}

fn work_in_bursts(node: &FakeNode, gpu: usize) {
    let burst = Duration::from_millis(300);
    let period = Duration::from_secs(3);
    node.gpus[gpu].utilization_percent.pulse(100, burst, period);
}

/// Lets an idle limit and a grace period pass, as measured by the agent's count of samples.
fn outlast_limit_and_grace(agent: &Agent, readable_gpus: u32) -> Scrape {
    agent.check_during_samples(readable_gpus * 170, |_| {})
}

/// Submits a job as an ordinary user, and waits until it runs.
fn sbatch(lab: &Lab, node: &FakeNode, options: &str) -> PlacedJob {
    let id = lab.sh(&format!(
        "mkdir -p -m 777 jobs
        sbatch --parsable --uid=nobody --chdir=jobs --time=120 --gres=gpu:1 \
          --wrap 'echo $SLURM_JOB_GPUS >$SLURM_JOB_ID.gpu; sleep 999' {options}"
    ));
    let minor: usize = lab.wait_for_number(&format!("jobs/{id}.gpu"));
    PlacedJob { id, gpu: node.gpu_count.get() as usize - 1 - minor }
}

/// Has a process of the job fill its GPU's memory and then go away.
fn run_out_of_memory(lab: &Lab, node: &FakeNode, agent: &Agent, job: &PlacedJob) {
    let cgroup = format!("/sys/fs/cgroup/freezer/slurm*/uid_*/job_{}/step_batch", job.id);
    let pid = lab.sh(&format!("cat {cgroup}/cgroup.procs | tail -1")).parse().unwrap();
    let gpu = &node.gpus[job.gpu];
    let bytes = gpu.memory_total_bytes.read().unwrap() / 100 * 98;

    gpu.add_process(ProcessKind::Compute, pid, bytes);
    gpu.memory_used_bytes.set(bytes);
    agent.wait_for(&format!(r#"gpu_job_near_oom_total{{job_id="{}"}}"#, job.id), 1.0);

    gpu.remove_process(pid);
    gpu.memory_used_bytes.set(0);
}

fn squeue_field(lab: &Lab, job: &str, name: &str) -> String {
    lab.sh(&format!("squeue -h --states=all -O JobID:0' ',{name}:0 | sed -n 's/^{job} //p'"))
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn in_slurm_one_idle_task_of_an_array_is_ended_and_every_other_job_lives() {
    let lab = Lab::slurm_nodes("1", 8);
    let node = FakeNode::new(8);

    // The last task has the id of the whole array. The first has the next id, and the first GPU.
    let idle = sbatch(&lab, &node, r"--array=1-2 --job-name=$'\n   SuspendTime=99999999999 '");
    node.gpus[7].utilization_percent.set(90);
    lab.sh(&format!("scontrol update JobId={}_2 AdminComment=earlier", idle.id));

    let bursty = sbatch(&lab, &node, "");
    let long_limit = sbatch(&lab, &node, "--comment=gpuwarden:idle-after=3h");
    let extending = sbatch(&lab, &node, "");
    let suspended = sbatch(&lab, &node, "");
    let unreadable = sbatch(&lab, &node, "");
    let waking = sbatch(&lab, &node, "");
    work_in_bursts(&node, bursty.gpu);
    lab.sh(&format!("scontrol suspend {}", suspended.id));

    let socket = lab.path().join("job.sock");
    let settings = format!("{SETTINGS}\nserver.job_socket = {socket:?}");
    let agent = Agent::start(&mut lab.gpuwarden(&node, "run", &settings));
    node.gpus[unreadable.gpu].hung.set(1);

    start_work_once_warned(&node, &waking);
    let warning = wait_for_action(&node, &extending.id, "warn done");
    lab.sh(&format!("{} {}", as_user("nobody"), extension_command(&warning)));
    an_idle_task_is_warned_and_ended_after_the_grace(&lab, &node, &idle.id);
    time_spent_suspended_is_not_idle_time(&lab, &node, &suspended.id);

    outlast_limit_and_grace(&agent, 7);
    assert_eq!(lab.sh("squeue -ho %T | sort | uniq -c | xargs"), "6 RUNNING 1 SUSPENDED");
    assert_eq!(squeue_field(&lab, &idle.id, "State"), "CANCELLED");
    assert_eq!(history(&node, &idle.id), ENDED);
    for job in [extending, waking] {
        assert_eq!(history(&node, &job.id), SAVED, "job {}", job.id);
    }
    for job in [bursty, long_limit, unreadable] {
        assert_eq!(history(&node, &job.id), [""; 0], "job {}", job.id);
    }

    each_user_gets_a_report_of_only_their_jobs(&lab, &socket);
}

fn start_work_once_warned(node: &FakeNode, job: &PlacedJob) {
    wait_for_action(node, &job.id, "warn done");
    node.gpus[job.gpu].utilization_percent.set(50);
}

fn an_idle_task_is_warned_and_ended_after_the_grace(lab: &Lab, node: &FakeNode, job: &str) {
    let warning = wait_for_action(node, job, "warn done");
    let ending = wait_for_action(node, job, "end done");
    assert!(unix_seconds(&ending) - unix_seconds(&warning) >= 9.0);
    assert!((1.9..2.0).contains(&ending["recovered_gpu_hours"].as_f64().unwrap()), "{ending}");

    assert!(lab.sh(&format!("cat jobs/slurm-{job}_2.out")).contains("will be ended at"));
    let comment = squeue_field(lab, job, "admin_comment");
    assert!(comment.starts_with("earlier; gpuwarden: ended after"), "{comment}");
}

fn time_spent_suspended_is_not_idle_time(lab: &Lab, node: &FakeNode, job: &str) {
    lab.sh(&format!("scontrol resume {job}"));
    let resumed_at = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let warning = wait_for_action(node, job, "warn done");
    assert!(unix_seconds(&warning) - resumed_at > 4.5);
    lab.sh(&format!("scontrol suspend {job}"));
}

fn each_user_gets_a_report_of_only_their_jobs(lab: &Lab, socket: &Path) {
    // Users can read neither the database nor the build's folder.
    lab.sh(&format!("cp {BINARY} gpuwarden; echo 'server.job_socket = {socket:?}' >users.toml"));
    let report_of =
        |user: &str| lab.sh(&format!("{} ./gpuwarden report --config users.toml", as_user(user)));

    let report = report_of("nobody");
    for part in ["nobody", "Idle jobs ended: 1", "3h (1), 12h (1)", "no_gpu_use"] {
        assert!(report.contains(part), "{report}");
    }
    assert!(report_of("daemon").contains("nothing of that time"));
}

fn start_in_fleet(lab: &Lab, node: &FakeNode, node_name: &str, prometheus: SocketAddr) -> Agent {
    let settings = format!(
        "{SETTINGS}\n\
         host.node_name = '{node_name}'\n\
         fleet.prometheus = 'http://{prometheus}'\n\
         fleet.selector = 'job=\"gpuwarden\"'\n\
         fleet.stale_after = '3s'"
    );
    Agent::start(&mut lab.gpuwarden(node, "run", &settings))
}

#[test]
#[ignore = "needs root, Slurm and Prometheus: run tests/system/run"]
fn a_job_on_two_nodes_is_ended_only_while_prometheus_shows_the_other_to_be_idle() {
    let lab = Lab::slurm_nodes("2", 6);
    let node1 = FakeNode::new(6);
    let node2 = FakeNode::new(6);
    let prometheus_address = free_address();

    let idle = sbatch(&lab, &node1, "--nodes=2");
    let busy = sbatch(&lab, &node1, "--nodes=2");
    let unreadable = sbatch(&lab, &node1, "--nodes=2");
    let long_limit = sbatch(&lab, &node1, "--nodes=2");
    let heterogeneous = lab.sh("sbatch --parsable --output=/dev/null \
        -w node1 --gres=gpu:1 : -w node2 --gres=gpu:1 --wrap 'sleep 999'");
    lab.sh(&format!("scontrol update JobId={} Comment=gpuwarden:idle-after=1h", long_limit.id));
    lab.sh("salloc --no-shell --job-name=bare -w node1 --gres=gpu:1");
    work_in_bursts(&node2, busy.gpu);

    let agent1 = start_in_fleet(&lab, &node1, "node1", prometheus_address);
    let agent2 = start_in_fleet(&lab, &node2, "node2", prometheus_address);
    node2.gpus[unreadable.gpu].hung.set(1);
    assert_detail_has(&wait_for_action(&node1, &idle.id, "warn blocked"), "cannot ask Prometheus");
    run_out_of_memory(&lab, &node1, &agent1, &long_limit);

    let targets = [agent1.address, agent2.address];
    let _prometheus = Prometheus::start_at(prometheus_address, &targets, json!({}));
    the_metrics_that_need_slurm_are_valid(&agent1);
    assert_eq!(wait_for_action(&node1, &idle.id, "end done")["gpus"], 2.0);
    heterogeneous_jobs_and_bare_allocations_are_not_warned(&lab, &node1, &heterogeneous);
    assert!(history(&node1, &busy.id).contains(&"warn skipped".into()));

    node2.gpus[busy.gpu].utilization_percent.set(0);
    a_warned_job_is_not_ended_once_its_other_node_is_silent(&lab, &node1, &busy.id);

    outlast_limit_and_grace(&agent1, 6);
    assert_eq!(lab.sh("squeue -ho %T | uniq -c | xargs"), "6 RUNNING");
    for job in [idle, busy, unreadable] {
        assert_eq!(history(&node2, &job.id), [""; 0], "node2 acted on job {}", job.id);
    }
}

fn the_metrics_that_need_slurm_are_valid(agent: &Agent) {
    let scrape = agent.scrape_until("every series", |scrape| {
        NEED_SLURM.iter().all(|name| !scrape.all(name).is_empty())
    });
    assert_valid_metrics(&scrape.text);
}

fn heterogeneous_jobs_and_bare_allocations_are_not_warned(
    lab: &Lab,
    node: &FakeNode,
    heterogeneous: &str,
) {
    assert_detail_has(&wait_for_action(node, heterogeneous, "warn skipped"), "heterogeneous");

    let bare = lab.sh("squeue -hn bare -o %i");
    assert_detail_has(&wait_for_action(node, &bare, "warn blocked"), "no shell");
}

fn a_warned_job_is_not_ended_once_its_other_node_is_silent(lab: &Lab, node1: &FakeNode, job: &str) {
    wait_for_action(node1, job, "warn done");
    // The newest agent in the lab is node2's.
    lab.sh(&format!("kill -STOP $(pgrep -nf '^{BINARY} run')"));
    assert_detail_has(&wait_for_action(node1, job, "end blocked"), "from node2");
}

fn grant_the_manuals_rights(lab: &Lab, node: &FakeNode) {
    let rights = include_str!("../../docs/guides/reaper.md")
        .split("```yaml\n")
        .find(|block| block.starts_with("rules:"));
    let rights = rights.unwrap().split("```").next().unwrap();
    let role = format!(
        "apiVersion: rbac.authorization.k8s.io/v1\nkind: ClusterRole\nmetadata: {{name: reaper}}\n{rights}"
    );
    lab.sh(&format!(
        "kubectl create -f {:?}
        kubectl create clusterrolebinding reaper --clusterrole=reaper --serviceaccount=default:warden
        kubectl create clusterrole nodes --verb=get --resource=nodes
        kubectl create clusterrolebinding nodes --clusterrole=nodes --serviceaccount=default:warden",
        node.write("role.yaml", &role)
    ));
}

/// A pod with one GPU and no idle limit of its choice.
fn gpu_pod(name: &str) -> Value {
    let mut pod = pod(name, json!({"name": name}), json!({"limits": {"nvidia.com/gpu.more": 1}}));
    pod["metadata"]["annotations"] = json!({});
    pod
}

fn annotated_gpu_pod(name: &str, annotations: Value) -> Value {
    let mut pod = gpu_pod(name);
    pod["metadata"]["annotations"] = annotations;
    pod
}

fn batch_job(name: &str, parallelism: u32) -> Value {
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {
            "parallelism": parallelism,
            "backoffLimit": 0,
            "template": {"spec": gpu_pod(name)["spec"]},
        },
    })
}

/// Objects that come to twelve pods.
fn workloads() -> Value {
    let disruption_budget = json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "budget"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"name": "budget"}}},
    });
    let web_spec = json!({"hostNetwork": true, "containers": gpu_pod("web")["spec"]["containers"]});
    let items = [
        gpu_pod("idle"),
        gpu_pod("bursty"),
        annotated_gpu_pod("patient", json!({"gpuwarden/idle-after": "3h"})),
        gpu_pod("late"),
        gpu_pod("unreadable"),
        gpu_pod("waking"),
        gpu_pod("budget"),
        annotated_gpu_pod("gang", json!({"scheduling.k8s.io/group-name": "g"})),
        batch_job("single", 1),
        batch_job("pair", 2),
        disruption_budget,
        deployment("web", 1, &web_spec),
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// One pod of each workload, by the workload's name.
fn pods_by_workload(scrape: &Scrape) -> BTreeMap<String, PlacedJob> {
    let mut pods = BTreeMap::new();
    for series in scrape.all("gpu_job_info") {
        let name = &series.labels["pod_name"];
        let workload = name.split('-').next().unwrap();
        let gpu = series.labels["gpu"].parse().unwrap();
        pods.insert(workload.to_owned(), PlacedJob { id: name.clone(), gpu });
    }
    pods
}

fn set_every_utilization(node: &FakeNode, percent: u64) {
    for gpu in &node.gpus {
        gpu.utilization_percent.set(percent);
    }
}

/// The workload's name for each pod that is left, in one line.
fn remaining_pods(lab: &Lab) -> String {
    lab.sh("kubectl -n vision get pods -o name | cut -c5- | cut -d- -f1 | xargs")
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn in_kubernetes_a_lone_idle_pod_is_evicted_and_every_other_lives() {
    let lab = Lab::up("kubelet", &[]);
    let node = FakeNode::new(16);
    grant_the_manuals_rights(&lab, &node);
    lab.sh("kubectl label node node1 spot=true");

    // Every GPU works until all the pods are running.
    set_every_utilization(&node, 50);
    let cost = "cost = { gpu_hour.H100 = 7200, factor.'label:spot=true' = 0.5 }";
    let agent = kubernetes::start(&lab, &node, &format!("{SETTINGS}\n{cost}"));
    apply(&lab, &workloads());
    let scrape = agent.scrape_until("every pod", |scrape| scrape.all("gpu_job_info").len() == 12);
    lab.sh("kubectl -n vision wait --for=condition=Ready pods --all --timeout=1m");

    let pods = pods_by_workload(&scrape);
    set_every_utilization(&node, 0);
    work_in_bursts(&node, pods["bursty"].gpu);
    node.gpus[pods["unreadable"].gpu].hung.set(1);

    start_work_once_warned(&node, &pods["waking"]);
    lab.sh(extension_command(&wait_for_action(&node, "late", "warn done")));
    assert_detail_has(&wait_for_action(&node, "budget", "end blocked"), "disruption budget");

    let scrape = outlast_limit_and_grace(&agent, 15);
    only_lone_idle_pods_were_evicted(&lab, &node, &pods);
    the_warning_and_the_eviction_are_events_of_the_pod(&lab);
    a_label_of_the_node_scales_the_cost(&scrape);
    a_pod_is_evicted_once_its_disruption_budget_is_gone(&lab);
}

fn only_lone_idle_pods_were_evicted(
    lab: &Lab,
    node: &FakeNode,
    pods: &BTreeMap<String, PlacedJob>,
) {
    for workload in ["idle", "single"] {
        assert_eq!(history(node, &pods[workload].id), ENDED, "{workload}");
    }
    for workload in ["late", "waking"] {
        assert_eq!(history(node, &pods[workload].id), SAVED, "{workload}");
    }
    for workload in ["gang", "pair", "web"] {
        assert_eq!(history(node, &pods[workload].id), ["warn skipped"], "{workload}");
    }
    assert_eq!(
        remaining_pods(lab),
        "budget bursty gang late pair pair patient unreadable waking web"
    );
}

fn the_warning_and_the_eviction_are_events_of_the_pod(lab: &Lab) {
    let events = lab.sh("kubectl -n vision get events --field-selector involvedObject.name=idle");
    assert!(events.contains("will be ended at"), "{events}");
    assert!(events.contains("GPUIdleEvicted"), "{events}");
}

/// Half of 7,200 an hour is one a second.
fn a_label_of_the_node_scales_the_cost(scrape: &Scrape) {
    let cost: f64 = scrape.values("gpu_team_cost_total").iter().sum();
    let held_seconds: f64 = scrape.values("gpu_team_seconds_total").iter().sum();
    assert!((cost / held_seconds - 1.0).abs() < 1e-6, "{cost} for {held_seconds}");
}

fn a_pod_is_evicted_once_its_disruption_budget_is_gone(lab: &Lab) {
    lab.sh("kubectl -n vision delete poddisruptionbudget budget");
    wait_until("it is evicted after all", || !remaining_pods(lab).contains("budget"));
}
