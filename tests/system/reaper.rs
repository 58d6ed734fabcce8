//! The reaper, enforced, in a real Slurm and on a real kubelet.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_harness::{Agent, FakeNode, ProcessKind, Scrape, free_address, poll, wait_until};
use serde_json::{Value, json};

use crate::BINARY;
use crate::kubernetes::{self, apply, pod};
use crate::lab::Lab;
use crate::prometheus::{NEED_SLURM, Prometheus, lint};

const SETTINGS: &str = "idle.after = '6s'\nreaper.mode = 'enforce'\nreaper.grace = '9s'\nreaper.max_per_hour = 99\nfindings.after = '2s'";

/// What becomes of a job that is left as it is, and of one that works or asks for more in time.
const ENDED: [&str; 2] = ["warn done", "end done"];
const SAVED: [&str; 2] = ["warn done", "withdraw done"];

fn actions(node: &FakeNode, job: &str) -> Vec<Value> {
    let output = node.command(BINARY, "actions").args(["--json", "--job", job]).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

fn history(node: &FakeNode, job: &str) -> Vec<String> {
    let word = |own: &Value| format!("{} {}", own["action"], own["outcome"]).replace('"', "");
    actions(node, job).iter().map(word).collect()
}

/// Waits until that has been recorded of the job, and returns the record.
#[track_caller]
fn wait_for(node: &FakeNode, job: &str, what: &str) -> Value {
    let found = poll(|| history(node, job).iter().position(|own| own == what));
    let place = found.unwrap_or_else(|| panic!("no {what} of {job} in {:#?}", actions(node, job)));
    actions(node, job).swap_remove(place)
}

/// The command with which the warning says that the limit is extended.
fn advice(warning: &Value) -> &str {
    warning["detail"].as_str().unwrap().split_once("run: ").unwrap().1
}

fn work_in_bursts(node: &FakeNode, gpu: usize) {
    node.gpus[gpu].utilization_percent.pulse(
        100,
        Duration::from_millis(300),
        Duration::from_secs(3),
    );
}

/// Lets a limit and a grace pass, by the agent's own count of samples of that many GPUs.
fn outlast(agent: &Agent, gpus: u32) -> Scrape {
    agent.watch(gpus * 170, |_| {})
}

/// Submits a job of an ordinary user's. Returns its id, and NVML's index of its GPU once it runs.
fn sbatch(lab: &Lab, node: &FakeNode, options: &str) -> (String, usize) {
    let id = lab.sh(&format!(
        "mkdir -p -m 777 jobs
        sbatch --parsable --uid=nobody --chdir=jobs --time=120 --gres=gpu:1 --wrap 'echo $SLURM_JOB_GPUS >$SLURM_JOB_ID.gpu; sleep 999' {options}"
    ));
    let minor = poll(|| {
        std::fs::read_to_string(lab.path().join(format!("jobs/{id}.gpu")))
            .ok()?
            .trim()
            .parse::<usize>()
            .ok()
    });
    (id, node.gpu_count.get() as usize - 1 - minor.expect(options))
}

/// A process of the job fills its GPU, and is gone.
fn run_out_of_memory(lab: &Lab, node: &FakeNode, agent: &Agent, (job, gpu): &(String, usize)) {
    let pid = lab
        .sh(&format!(
            "cat /sys/fs/cgroup/freezer/slurm*/uid_*/job_{job}/step_batch/cgroup.procs | tail -1"
        ))
        .parse()
        .unwrap();
    let gpu = &node.gpus[*gpu];
    let bytes = gpu.memory_total_bytes.read().unwrap() / 100 * 98;
    gpu.add_process(ProcessKind::Compute, pid, bytes);
    gpu.memory_used_bytes.set(bytes);
    agent.wait_for(&format!(r#"gpu_job_near_oom_total{{job_id="{job}"}}"#), 1.0);
    gpu.remove_process(pid);
    gpu.memory_used_bytes.set(0);
}

fn field(lab: &Lab, job: &str, name: &str) -> String {
    lab.sh(&format!("squeue -h --states=all -O JobID:0' ',{name}:0 | sed -n 's/^{job} //p'"))
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn in_slurm_one_idle_task_of_an_array_is_ended_and_every_other_job_lives() {
    let (lab, node) = (Lab::slurm_nodes("1", 8), FakeNode::new(8));
    // The last task has the id of the whole array. The first has the next id, and the first GPU.
    let (idle, _) = sbatch(&lab, &node, r"--array=1-2 --job-name=$'\n   SuspendTime=99999999999 '");
    node.gpus[7].utilization_percent.set(90);
    lab.sh(&format!("scontrol update JobId={idle}_2 AdminComment=earlier"));
    let options = ["", "--comment=gpuwarden:idle-after=3h", "", "", "", ""];
    let [bursty, patient, late, suspended, unreadable, waking] =
        options.map(|own| sbatch(&lab, &node, own));
    work_in_bursts(&node, bursty.1);
    lab.sh(&format!("scontrol suspend {}", suspended.0));
    let socket = lab.path().join("job.sock");
    let agent = Agent::start(&mut lab.gpuwarden(
        &node,
        "run",
        &format!("{SETTINGS}\nserver.job_socket = {socket:?}"),
    ));
    node.gpus[unreadable.1].hung.set(1);

    wait_for(&node, &waking.0, "warn done");
    node.gpus[waking.1].utilization_percent.set(50);
    let as_user = "setpriv --reuid=nobody --regid=nogroup --clear-groups";
    lab.sh(&format!("{as_user} {}", advice(&wait_for(&node, &late.0, "warn done"))));

    let (warning, ending) =
        (wait_for(&node, &idle, "warn done"), wait_for(&node, &idle, "end done"));
    assert!(ending["at"].as_f64().unwrap() - warning["at"].as_f64().unwrap() >= 9.0);
    assert!((1.9..2.0).contains(&ending["recovered_gpu_hours"].as_f64().unwrap()), "{ending}");
    assert!(lab.sh(&format!("cat jobs/slurm-{idle}_2.out")).contains("will be ended at"));
    assert!(field(&lab, &idle, "admin_comment").starts_with("earlier; gpuwarden: ended after"));

    lab.sh(&format!("scontrol resume {}", suspended.0));
    let resumed_at = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    assert!(wait_for(&node, &suspended.0, "warn done")["at"].as_f64().unwrap() - resumed_at > 4.5);
    lab.sh(&format!("scontrol suspend {}", suspended.0));
    outlast(&agent, 7);
    assert_eq!(lab.sh("squeue -ho %T | sort | uniq -c | xargs"), "6 RUNNING 1 SUSPENDED");
    assert_eq!(
        (field(&lab, &idle, "State"), history(&node, &idle)),
        ("CANCELLED".into(), ENDED.map(String::from).into())
    );
    assert_eq!([late, waking].map(|job| history(&node, &job.0)), [SAVED; 2]);
    assert!([bursty, patient, unreadable].iter().all(|job| history(&node, &job.0).is_empty()));

    // Neither the database nor the build's folder is open to them.
    lab.sh(&format!("cp {BINARY} gpuwarden; echo 'server.job_socket = {socket:?}' >users.toml"));
    let report = |user: &str| {
        lab.sh(&format!(
            "{} ./gpuwarden report --config users.toml",
            as_user.replace("nobody", user)
        ))
    };
    let own = report("nobody");
    for part in ["nobody", "Idle jobs ended: 1", "3h (1), 12h (1)", "no_gpu_use"] {
        assert!(own.contains(part), "{own}");
    }
    assert!(report("daemon").contains("nothing of that time"));
}

#[test]
#[ignore = "needs root, Slurm and Prometheus: run tests/system/run"]
fn a_job_on_two_nodes_is_ended_only_while_prometheus_shows_the_other_to_be_idle() {
    let (lab, nodes, address) =
        (Lab::slurm_nodes("2", 6), [FakeNode::new(6), FakeNode::new(6)], free_address());
    let [idle, busy, unreadable, patient] = [(); 4].map(|()| sbatch(&lab, &nodes[0], "--nodes=2"));
    let parts = lab.sh("sbatch --parsable --output=/dev/null -w node1 --gres=gpu:1 : -w node2 --gres=gpu:1 --wrap 'sleep 999'");
    lab.sh(&format!("scontrol update JobId={} Comment=gpuwarden:idle-after=1h", patient.0));
    lab.sh("salloc --no-shell --job-name=bare -w node1 --gres=gpu:1");
    work_in_bursts(&nodes[1], busy.1);
    let agents = [0, 1].map(|n| {
        let fleet = format!("fleet = {{ prometheus = 'http://{address}', selector = 'job=\"gpuwarden\"', stale_after = '3s' }}");
        Agent::start(&mut lab.gpuwarden(&nodes[n], "run", &format!("{SETTINGS}\nhost.node_name = 'node{}'\n{fleet}", n + 1)))
    });
    nodes[1].gpus[unreadable.1].hung.set(1);
    let blocked = wait_for(&nodes[0], &idle.0, "warn blocked");
    assert!(blocked["detail"].as_str().unwrap().contains("cannot ask Prometheus"));
    run_out_of_memory(&lab, &nodes[0], &agents[0], &patient);

    let _prometheus =
        Prometheus::start_at(address, &agents.each_ref().map(|own| own.address), json!({}));
    let scrape = agents[0].scrape_until("every series", |own| {
        NEED_SLURM.iter().all(|name| !own.all(name).is_empty())
    });
    assert_eq!(lint(&scrape.text), Ok(()));
    assert_eq!(wait_for(&nodes[0], &idle.0, "end done")["gpus"], 2.0);
    assert!(
        wait_for(&nodes[0], &parts, "warn skipped")["detail"]
            .as_str()
            .unwrap()
            .contains("heterogeneous")
    );
    let bare = wait_for(&nodes[0], &lab.sh("squeue -hn bare -o %i"), "warn blocked");
    assert!(bare["detail"].as_str().unwrap().contains("no shell"));
    assert!(history(&nodes[0], &busy.0).contains(&"warn skipped".into()));

    // The busy one stops, and its other node falls silent once it has been warned.
    nodes[1].gpus[busy.1].utilization_percent.set(0);
    wait_for(&nodes[0], &busy.0, "warn done");
    lab.sh(&format!("kill -STOP $(pgrep -nf '^{BINARY} run')"));
    assert!(
        wait_for(&nodes[0], &busy.0, "end blocked")["detail"]
            .as_str()
            .unwrap()
            .contains("from node2")
    );
    outlast(&agents[0], 6);
    assert_eq!(lab.sh("squeue -ho %T | uniq -c | xargs"), "6 RUNNING");
    assert!([idle, busy, unreadable].iter().all(|job| history(&nodes[1], &job.0).is_empty()));
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn in_kubernetes_a_lone_idle_pod_is_evicted_and_every_other_lives() {
    let (lab, node) = (Lab::up("kubelet", &[]), FakeNode::new(16));
    let rights = include_str!("../../docs/guides/reaper.md")
        .split("```yaml\n")
        .find(|own| own.starts_with("rules:"));
    let rights = rights.unwrap().split("```").next().unwrap();
    let role = format!(
        "apiVersion: rbac.authorization.k8s.io/v1\nkind: ClusterRole\nmetadata: {{name: reaper}}\n{rights}"
    );
    lab.sh(&format!(
        "kubectl create -f {:?}
        kubectl create clusterrolebinding reaper --clusterrole=reaper --serviceaccount=default:warden
        kubectl create clusterrole nodes --verb=get --resource=nodes
        kubectl create clusterrolebinding nodes --clusterrole=nodes --serviceaccount=default:warden
        kubectl label node node1 spot=true",
        node.write("role.yaml", &role)
    ));
    // Every GPU works until the pods have their places.
    node.gpus.iter().for_each(|gpu| gpu.utilization_percent.set(50));
    let cost = "cost = { gpu_hour.H100 = 7200, factor.'label:spot=true' = 0.5 }";
    let agent = kubernetes::start(&lab, &node, &format!("{SETTINGS}\n{cost}"));

    let plain = |name: &str| {
        let mut pod =
            pod(name, json!({"name": name}), json!({"limits": {"nvidia.com/gpu.more": 1}}));
        match name {
            "patient" => {}
            "gang" => pod["metadata"]["annotations"] = json!({"scheduling.k8s.io/group-name": "g"}),
            _ => pod["metadata"]["annotations"] = json!({}),
        }
        pod
    };
    let job = |name: &str, parallelism: u32| {
        let spec = json!({"parallelism": parallelism, "backoffLimit": 0, "template": {"spec": plain(name)["spec"]}});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
    };
    let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "budget"}, "spec": {"minAvailable": 1, "selector": {"matchLabels": {"name": "budget"}}}});
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"hostNetwork": true, "containers": plain("web")["spec"]["containers"]}});
    let web = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template}});
    let pods =
        ["idle", "bursty", "patient", "late", "unreadable", "waking", "budget", "gang"].map(plain);
    let items = [&pods[..], &[job("single", 1), job("pair", 2), budget, web]].concat();
    apply(&lab, &json!({"apiVersion": "v1", "kind": "List", "items": items}));
    let scrape = agent.scrape_until("every pod", |own| own.all("gpu_job_info").len() == 12);
    lab.sh("kubectl -n vision wait --for=condition=Ready pods --all --timeout=1m");
    let place = |own: &&gpuwarden_harness::Series| {
        let name = own.labels["pod_name"].clone();
        (
            name.split('-').next().unwrap().to_owned(),
            (name, own.labels["gpu"].parse::<usize>().unwrap()),
        )
    };
    let pods: BTreeMap<_, _> = scrape.all("gpu_job_info").iter().map(place).collect();
    node.gpus.iter().for_each(|gpu| gpu.utilization_percent.set(0));
    work_in_bursts(&node, pods["bursty"].1);
    node.gpus[pods["unreadable"].1].hung.set(1);

    wait_for(&node, "waking", "warn done");
    node.gpus[pods["waking"].1].utilization_percent.set(50);
    lab.sh(advice(&wait_for(&node, "late", "warn done")));
    assert!(
        wait_for(&node, "budget", "end blocked")["detail"]
            .as_str()
            .unwrap()
            .contains("disruption budget")
    );
    let scrape = outlast(&agent, 15);
    assert_eq!(["idle", "single"].map(|name| history(&node, &pods[name].0)), [ENDED; 2]);
    assert_eq!(["late", "waking"].map(|name| history(&node, name)), [SAVED; 2]);
    assert_eq!(
        ["gang", "pair", "web"].map(|name| history(&node, &pods[name].0)),
        [["warn skipped"]; 3]
    );
    let left = || lab.sh("kubectl -n vision get pods -o name | cut -c5- | cut -d- -f1 | xargs");
    assert_eq!(left(), "budget bursty gang late pair pair patient unreadable waking web");
    let events = lab.sh("kubectl -n vision get events --field-selector involvedObject.name=idle");
    assert!(events.contains("will be ended at") && events.contains("GPUIdleEvicted"), "{events}");

    let [cost, held] = ["gpu_team_cost_total", "gpu_team_seconds_total"]
        .map(|own| scrape.values(own).iter().sum::<f64>());
    assert!((cost / held - 1.0).abs() < 1e-6, "{cost} for {held}");
    lab.sh("kubectl -n vision delete poddisruptionbudget budget");
    wait_until("it is evicted after all", || !left().contains("budget"));
}
