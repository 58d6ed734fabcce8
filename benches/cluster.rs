//! Measures the load that one node, with a job on each of 8 GPUs, puts on a real Kubernetes, a real
//! Slurm and Prometheus. Run it with `benches/run cluster`.

#[allow(dead_code, unused_imports)]
#[path = "../tests/system/kubernetes.rs"]
mod kubernetes;
#[allow(dead_code)]
#[path = "../tests/system/lab.rs"]
mod lab;
#[allow(dead_code)]
#[path = "../tests/system/relay.rs"]
mod relay;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpuwarden_harness::{Agent, FakeNode, MIB, PROMETHEUS_HEADERS, get, wait_until};
use serde_json::json;

use self::lab::Lab;
use self::relay::{Fate, Relay};

const BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");
const SETTINGS: &str = "idle.after = '1h'\ncordon.mode = 'enforce'\ncost.gpu_hour.H100 = 3.5";

const GPUS: usize = 8;
const SCRAPE_INTERVAL: Duration = Duration::from_secs(5);

/// These take long enough to fill the history, and for the agent to renew its watch of the pods.
const STEADY_STATE_SCRAPES: u32 = 124;

/// Prints the number of each kind of request that reads from slurmctld, one to a line.
const COUNT_SLURM_REQUESTS: &str =
    r"sdiag | sed -nE 's/.*REQUEST_(JOB|NODE|BUILD|PARTITION)_INFO.* count:([0-9]+).*/\2/p'";

/// Each job writes its pid twice, as `FakeNode::work` takes it, to a file named after its GPU.
const SUBMIT_SLURM_JOBS: &str = "
    mkdir jobs
    for n in {1..8}; do
        sbatch --account=team$((n % 2)) --gres=gpu:1 \
            --wrap 'echo $$ $$ >jobs/$SLURM_JOB_GPUS; sleep 999'
    done";

/// The resource that each pod asks for.
const POD_RESOURCES: [&str; GPUS] = [
    "nvidia.com/gpu",
    "nvidia.com/gpu",
    "nvidia.com/gpu.shared",
    "nvidia.com/gpu.shared",
    "nvidia.com/gpu.more",
    "nvidia.com/gpu.more",
    "nvidia.com/gpu.more",
    "nvidia.com/gpu.more",
];

/// Scrapes the agents as Prometheus would, while nothing else happens.
fn scrape_regularly(agents: &[&Agent], scrapes: u32) {
    for _ in 0..scrapes {
        std::thread::sleep(SCRAPE_INTERVAL);
        for agent in agents {
            get(agent.address, "/metrics", PROMETHEUS_HEADERS).unwrap();
        }
    }
}

fn wait_for_jobs(agent: &Agent) {
    agent.scrape_until("every job", |scrape| scrape.all("gpu_job_info").len() == GPUS);
}

/// Counts the requests that slurmctld has served.
struct SlurmRequestCounter<'a> {
    lab: &'a Lab,
    printed: u32,
}

impl SlurmRequestCounter<'_> {
    /// Prints how many requests came since the last call.
    fn print_new(&mut self, when: &str) {
        let counts = self.lab.sh(COUNT_SLURM_REQUESTS);
        let total: u32 = counts.lines().map(|count| count.parse::<u32>().unwrap()).sum();
        println!("Requests to slurmctld {when}: {}", total - self.printed);
        self.printed = total;
    }
}

/// Starts a job on each GPU, and returns the pids for `FakeNode::work`.
fn start_slurm_jobs(lab: &Lab) -> Vec<u32> {
    lab.sh(SUBMIT_SLURM_JOBS);
    wait_until("the jobs run", || lab.sh("cat jobs/* 2>/dev/null | wc -l") == GPUS.to_string());

    // Slurm numbers GPUs by their minors, which on the fake node run opposite to the indexes.
    let pids = lab.sh("tac <(cat jobs/*)");
    pids.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn print_scrape_size(agent: &Agent, series_without_jobs: usize) {
    let scrape = agent.scrape();
    let series = scrape.series.len();
    let series_of_one_job = scrape.all(r#"{job_id="1"}"#).len();
    let bytes = scrape.text.len();
    let gzipped_bytes = get(agent.address, "/metrics", PROMETHEUS_HEADERS).unwrap().body.len();
    println!(
        "Series: {series_without_jobs} with no job, {series} with 8, and {series_of_one_job} of \
         one job. A scrape is {bytes} bytes, or {gzipped_bytes} gzipped"
    );
}

fn measure_slurm() {
    let lab = Lab::slurm_nodes("1", GPUS);
    let node = FakeNode::new(GPUS);
    let mut requests = SlurmRequestCounter { lab: &lab, printed: 0 };
    requests.print_new("before the agent's start");

    let agent = Agent::start(&mut lab.gpuwarden(&node, "run", SETTINGS));
    scrape_regularly(&[&agent], 1);
    requests.print_new("at its start");
    let series_without_jobs = agent.scrape().series.len();

    node.start_busy_processes(&start_slurm_jobs(&lab));
    wait_for_jobs(&agent);
    scrape_regularly(&[&agent], 2);
    requests.print_new("for 8 jobs");

    scrape_regularly(&[&agent], 12);
    requests.print_new("in a minute at rest");
    print_scrape_size(&agent, series_without_jobs);
}

/// The paths of the requests that have passed through a relay to the API server.
struct ApiRequestLog(Arc<Mutex<Vec<String>>>);

impl ApiRequestLog {
    fn attach(relay: &Relay) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = Self(requests.clone());
        relay.on_request(move |request_line| {
            let path = request_line.split(['?', ' ']).nth(1).unwrap_or_default();
            let prefix = if request_line.contains("watch=true") { "watch " } else { "" };
            requests.lock().unwrap().push(format!("{prefix}{path}"));
            Fate::Pass
        });
        log
    }

    /// Prints the requests that came since the last call.
    fn print_new(&self, when: &str) {
        let mut requests = self.0.lock().unwrap();
        println!("Requests to the API server {when}: {requests:?}");
        requests.clear();
    }
}

/// Starts a pod for each GPU, and returns the pids for `FakeNode::work`.
fn start_pods(lab: &Lab) -> Vec<u32> {
    let mut pids = Vec::new();
    for (number, resource) in POD_RESOURCES.into_iter().enumerate() {
        let name = format!("p{number}");
        let pod = kubernetes::pod(&name, json!({}), json!({"limits": {resource: 1}}));
        kubernetes::apply(lab, &pod);
        let pid = kubernetes::pid(lab, &name);
        pids.extend([pid, pid]);
    }
    pids
}

fn print_memory_and_cpu(description: &str, agent: &Agent) {
    let scrape = agent.scrape();
    let mebibytes = scrape.get("process_resident_memory_bytes").unwrap() / MIB as f64;
    let cpu_seconds = scrape.get("process_cpu_seconds_total").unwrap();
    println!("The agent {description}: {mebibytes:.1} MiB, and {cpu_seconds} s of CPU");
}

/// Runs three agents. The requests of the first are logged, the second runs as it would in a pod,
/// and the third has no scheduler, which shows what Kubernetes adds to the second.
fn measure_kubernetes() {
    let lab = Lab::up("kubelet", &[("LAB_GPUS", "8")]);
    let relayed_node = FakeNode::new(GPUS);
    let pod_node = FakeNode::new(GPUS);
    let standalone_node = FakeNode::new(GPUS);
    let relay = Relay::new(&lab);
    let requests = ApiRequestLog::attach(&relay);

    let mut relayed_command = lab.gpuwarden(&relayed_node, "run", SETTINGS);
    let relayed_agent = Agent::start(relayed_command.env("KUBECONFIG", &relay.kubeconfig));
    let pod_agent = kubernetes::start(&lab, &pod_node, SETTINGS);

    // The second config file replaces the lab's, and turns the scheduler off.
    let mut standalone_command = lab.gpuwarden(&standalone_node, "run", "");
    standalone_node.configure("server.listen = '127.0.0.1:0'\nhost.proc = '/proc'");
    let standalone_agent = Agent::start(&mut standalone_command);
    requests.print_new("at the agent's start");

    let pids = start_pods(&lab);
    wait_for_jobs(&relayed_agent);
    for node in [&relayed_node, &pod_node, &standalone_node] {
        node.start_busy_processes(&pids);
    }
    requests.print_new("for 8 pods");

    scrape_regularly(&[&relayed_agent, &pod_agent, &standalone_agent], STEADY_STATE_SCRAPES);
    requests.print_new(&format!("in {:?} at rest", SCRAPE_INTERVAL * STEADY_STATE_SCRAPES));
    print_memory_and_cpu("with Kubernetes", &pod_agent);
    print_memory_and_cpu("with no scheduler", &standalone_agent);
}

fn main() {
    // A lab moves the thread that starts it into a new network namespace, so each needs a thread.
    for measure in [measure_slurm, measure_kubernetes] {
        std::thread::spawn(measure).join().unwrap();
    }
}
