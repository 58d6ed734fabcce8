//! The whole process beside nvitop-exporter and a bare sampling loop. Run it with `benches/run`.
//!
//! All three run at once, so they share whatever else the machine is doing. Each has a fake node
//! of its own with 8 GPUs, on which the same 16 real processes are listed.

use std::io::Read;
use std::net::SocketAddr;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use gpuwarden_harness::{
    Child, FakeNode, MIB, PROMETHEUS_HEADERS, ProcessKind, Scrape, free_address, get,
    report_targets, wait_until,
};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

const GPUS: usize = 8;
const SCRAPE_INTERVAL: Duration = Duration::from_secs(5);
/// Long enough to fill the agent's windows.
const WARM_UP_SCRAPES: u32 = 13;
const MEASURED_SCRAPES: u32 = 24;

struct Contender {
    name: &'static str,
    process: Child,
    node: FakeNode,
    address: Option<SocketAddr>,
    scrape_times: Vec<Duration>,
}

/// Totals since the start, or rates once `since` has been applied.
#[derive(Clone, Copy)]
struct Usage {
    cpu_milliseconds: f64,
    calls_per_gpu: f64,
    resident_mebibytes: f64,
}

fn busy_node(workers: &[Child]) -> FakeNode {
    let node = FakeNode::new(GPUS);
    for (gpu, workers) in node.gpus.iter().zip(workers.chunks(2)) {
        let (length, period) = (Duration::from_millis(300), Duration::from_millis(1_700));
        gpu.utilization_percent.set(97);
        gpu.utilization_percent.pulse(20, length, period);
        gpu.instant_milliwatts.set(400_000);
        gpu.instant_milliwatts.rise(1_237);
        gpu.energy_millijoules.rise(500_000);
        gpu.memory_used_bytes.set(60_000 * MIB);
        workers
            .iter()
            .for_each(|worker| gpu.add_process(ProcessKind::Compute, worker.pid(), 30_000 * MIB));
    }
    node
}

impl Contender {
    fn start(
        name: &'static str,
        node: FakeNode,
        address: Option<SocketAddr>,
        command: &mut Command,
    ) -> Self {
        let process = Child::spawn(command.env("LD_LIBRARY_PATH", node.library_folder()));
        wait_until(name, || {
            node.calls.get() > 0 && address.is_none_or(|at| get(at, "/metrics", &[]).is_ok())
        });
        Self { name, process, node, address, scrape_times: Vec::new() }
    }

    fn scrape(&mut self) -> Option<Vec<u8>> {
        let began = Instant::now();
        let reply = get(self.address?, "/metrics", PROMETHEUS_HEADERS).unwrap();
        self.scrape_times.push(began.elapsed());
        Some(reply.body)
    }

    /// A figure means nothing unless the program is doing the work.
    fn check(&mut self, per_gpu: &str, per_process: &str, processes: usize) -> Scrape {
        let mut text = String::new();
        flate2::read::GzDecoder::new(&self.scrape().unwrap()[..])
            .read_to_string(&mut text)
            .unwrap();
        let scrape = Scrape::parse(&text);
        let positive = |name| scrape.all(name).iter().filter(|series| series.value > 0.0).count();
        assert_eq!((positive(per_gpu), positive(per_process)), (GPUS, processes), "{}", self.name);
        scrape
    }

    fn usage(&self) -> Usage {
        let pid = self.process.pid();
        let cpu =
            clock_getcpuclockid(Pid::from_raw(pid as i32)).and_then(|clock| clock.now()).unwrap();
        let memory = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        let kibibytes = memory.split_whitespace().skip_while(|&word| word != "Rss:").nth(1);
        Usage {
            cpu_milliseconds: Duration::from(cpu).as_secs_f64() * 1e3,
            calls_per_gpu: self.node.calls.get() as f64 / GPUS as f64,
            resident_mebibytes: kibibytes.unwrap().parse::<f64>().unwrap() / 1024.0,
        }
    }
}

impl Usage {
    fn since(self, before: Self, seconds: f64) -> Self {
        Self {
            cpu_milliseconds: (self.cpu_milliseconds - before.cpu_milliseconds) / seconds,
            calls_per_gpu: (self.calls_per_gpu - before.calls_per_gpu) / seconds,
            ..self
        }
    }
}

fn start_all(workers: &[Child]) -> [Contender; 3] {
    let tool = |name| Command::new(std::env::var(name).expect("run this through benches/run"));
    let [ours, theirs] = [free_address(), free_address()];
    let node = busy_node(workers);
    let mut agent = node.run(env!("CARGO_BIN_EXE_gpuwarden"), "host.proc = '/proc'");
    let mut nvitop = tool("PEERS_PYTHON");
    nvitop.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/start_nvitop.py"));
    nvitop.args(["--interval", "1", "--port", &theirs.port().to_string()]);
    [
        Contender::start(
            "gpuwarden, 10 Hz",
            node,
            Some(ours),
            agent.args(["--listen", &ours.to_string()]),
        ),
        Contender::start("nvitop-exporter, 1 Hz", busy_node(workers), Some(theirs), &mut nvitop),
        Contender::start(
            "Bare loop, 10 Hz",
            busy_node(workers),
            None,
            &mut tool("PEERS_BARE_LOOP"),
        ),
    ]
}

fn scrape_all(contenders: &mut [Contender], rounds: u32) {
    for _ in 0..rounds {
        std::thread::sleep(SCRAPE_INTERVAL);
        contenders.iter_mut().for_each(|contender| drop(contender.scrape()));
    }
}

fn main() -> ExitCode {
    let workers: Vec<_> =
        (0..2 * GPUS).map(|_| Child::spawn(Command::new("sleep").arg("900"))).collect();
    let mut contenders = start_all(&workers);
    eprintln!(
        "warming up and measuring for {:?}",
        SCRAPE_INTERVAL * (WARM_UP_SCRAPES + MEASURED_SCRAPES)
    );
    scrape_all(&mut contenders, WARM_UP_SCRAPES);

    // The workers share a cgroup, so to the agent they are one job on every GPU.
    let samples = |agent: &mut Contender| {
        agent
            .check("gpu_power_watts", "gpu_job_memory_used_bytes", GPUS)
            .get("gpuwarden_samples_total")
            .unwrap()
    };
    let samples_before = samples(&mut contenders[0]);
    let (began, before) = (Instant::now(), contenders.each_ref().map(Contender::usage));
    contenders.iter_mut().for_each(|contender| contender.scrape_times.clear());
    scrape_all(&mut contenders, MEASURED_SCRAPES);
    let seconds = began.elapsed().as_secs_f64();
    let usage: [Usage; 3] =
        std::array::from_fn(|n| contenders[n].usage().since(before[n], seconds));
    let hertz = (samples(&mut contenders[0]) - samples_before) / seconds / GPUS as f64;
    contenders[1].check("gpu_power_usage_W", "process_gpu_memory_MiB", workers.len());

    println!(
        "| | CPU ms/s | Resident MiB | Calls per GPU-second | Median scrape ms |\n|---|---|---|---|---|"
    );
    for (Contender { name, scrape_times: times, .. }, usage) in contenders.iter_mut().zip(usage) {
        times.sort();
        let scrape =
            times.get(times.len() / 2).map(|time| format!("{:.1}", time.as_secs_f64() * 1e3));
        let Usage { cpu_milliseconds: cpu, resident_mebibytes: memory, calls_per_gpu: calls } =
            usage;
        println!(
            "| {name} | {cpu:.2} | {memory:.1} | {calls:.1} | {} |",
            scrape.unwrap_or_default()
        );
    }
    println!();
    let [ours, theirs, _] = usage;
    let targets = [
        ("CPU over nvitop-exporter's", ours.cpu_milliseconds / theirs.cpu_milliseconds, 0.0..=0.2),
        (
            "memory over nvitop-exporter's",
            ours.resident_mebibytes / theirs.resident_mebibytes,
            0.0..=0.5,
        ),
        ("driver calls per GPU-second", ours.calls_per_gpu, 0.0..=45.0),
        ("samples per GPU-second", hertz, 9.9..=10.1),
    ];
    report_targets(&targets)
}
