//! Runs one program under measurement. Each gets a fake node with two real processes for each GPU.

use std::fs::{self, File};
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use gpuwarden_harness::{
    FakeNode, HttpClient, PROMETHEUS_HEADERS, Scrape, TestProcess, free_address, wait_until,
};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::settings::{PeerProgram, PeersSettings};

pub const AGENT_BINARY: &str = env!("CARGO_BIN_EXE_gpuwarden");
const NVITOP_SCRIPT: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/peers/start_nvitop.py");
const PROCESSES_PER_GPU: usize = 2;

/// What the fake driver's calls cost.
#[derive(Clone, Copy)]
pub enum CallCosts {
    /// They cost nothing, so that only the program's work is measured.
    Free,
    /// They take as much CPU time as they do with the driver of this major version.
    OfDriver(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// The agent on 8 GPUs, with which the others are compared.
    Agent,
    Peer(PeerProgram),
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Agent => "gpuwarden, 10 Hz",
            Self::Peer(PeerProgram::Nvitop) => "nvitop-exporter, 1 Hz",
            Self::Peer(PeerProgram::AllSmi) => "all-smi, 1 Hz",
            Self::Peer(PeerProgram::BareLoop) => "A bare C loop on a thread per GPU, 10 Hz",
            Self::Peer(PeerProgram::LargeAgent) => "gpuwarden, 80 GPUs",
        }
    }

    pub fn is_agent(self) -> bool {
        matches!(self, Self::Agent | Self::Peer(PeerProgram::LargeAgent))
    }

    fn gpus(self) -> usize {
        if self == Self::Peer(PeerProgram::LargeAgent) { 80 } else { 8 }
    }

    fn serves_metrics(self) -> bool {
        self != Self::Peer(PeerProgram::BareLoop)
    }

    fn command(self, node: &FakeNode, address: SocketAddr) -> Command {
        match self {
            Self::Agent | Self::Peer(PeerProgram::LargeAgent) => agent_command(node, address),
            Self::Peer(PeerProgram::Nvitop) => nvitop_command(address),
            Self::Peer(PeerProgram::AllSmi) => all_smi_command(node, address),
            Self::Peer(PeerProgram::BareLoop) => Command::new(tool_path("PEERS_BARE_LOOP")),
        }
    }
}

fn tool_path(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set: run this through benches/run"))
}

pub fn all_smi_binary() -> String {
    tool_path("PEERS_ALL_SMI")
}

fn agent_command(node: &FakeNode, address: SocketAddr) -> Command {
    // The agent polls a regular file, but sleeps on a pipe as it does on /dev/kmsg. The pipe is
    // left open, so that it always has a writer.
    let kernel_log = node.kernel_log();
    fs::remove_file(&kernel_log).unwrap();
    mkfifo(&kernel_log, Mode::S_IRWXU).unwrap();
    let writer = File::options().read(true).write(true).open(&kernel_log).unwrap();
    std::mem::forget(writer);

    let mut command = node.run(AGENT_BINARY, "host.proc = '/proc'");
    command.args(["--listen", &address.to_string()]);
    command
}

fn nvitop_command(address: SocketAddr) -> Command {
    let mut command = Command::new(tool_path("PEERS_PYTHON"));
    command.args([NVITOP_SCRIPT, "--interval", "1", "--port", &address.port().to_string()]);
    command
}

/// all-smi listens on every interface, so `benches/run` puts the benchmark in a network namespace.
fn all_smi_command(node: &FakeNode, address: SocketAddr) -> Command {
    // all-smi loads NVML only if `nvidia-smi -L` names a GPU.
    let nvidia_smi = node.write("nvidia-smi", "#!/bin/sh\n[ \"$1\" = -L ] && echo 'GPU 0: fake'\n");
    fs::set_permissions(nvidia_smi, PermissionsExt::from_mode(0o755)).unwrap();

    let mut command = Command::new(all_smi_binary());
    command.env("PATH", format!("{}:/usr/bin:/bin", node.path().display()));
    command.env("HOME", node.path());
    command.env("AWS_METADATA_CHECK_ENABLED", "0");
    command.args(["api", "--processes", "--interval=1", "--port", &address.port().to_string()]);
    command
}

/// A running program and its fake node.
pub struct Contender {
    pub program: Program,
    pub process: TestProcess,
    pub node: FakeNode,
    pub address: SocketAddr,
    /// This is `None` for a program that serves nothing.
    client: Option<HttpClient>,
    /// The processes that the fake GPUs list. They end when the contender is dropped.
    _workers: Vec<TestProcess>,
}

impl Contender {
    /// Starts the agent, and after it those of `peers` that the settings ask for.
    pub fn start_agent_and(
        peers: &[PeerProgram],
        settings: &PeersSettings,
        costs: CallCosts,
    ) -> Vec<Self> {
        let mut contenders = vec![Self::start(Program::Agent, costs)];
        for &peer in peers {
            if settings.has_peer(peer) {
                contenders.push(Self::start(Program::Peer(peer), costs));
            }
        }
        contenders
    }

    /// Starts the program, and waits until it has called the driver and serves its metrics.
    fn start(program: Program, costs: CallCosts) -> Self {
        let workers: Vec<_> = (0..PROCESSES_PER_GPU * program.gpus())
            .map(|_| TestProcess::spawn(Command::new("sleep").arg("3600")))
            .collect();
        let pids: Vec<_> = workers.iter().map(TestProcess::pid).collect();

        let node = FakeNode::new(program.gpus());
        if let CallCosts::OfDriver(major) = costs {
            node.set_driver_version([major, 129, 3]);
            node.costs.burn_cpu.set(1);
        }
        node.start_busy_processes(&pids);

        let address = free_address();
        let mut command = program.command(&node, address);
        let process = TestProcess::spawn(command.env("LD_LIBRARY_PATH", node.library_folder()));

        let client = program.serves_metrics().then(|| HttpClient::plain(address));
        wait_until(program.name(), || node.calls.get() > 0);
        if let Some(client) = &client {
            wait_until(program.name(), || client.get("/metrics", &[]).is_ok());
        }
        Self { program, process, node, address, client, _workers: workers }
    }

    pub fn gpus(&self) -> usize {
        self.program.gpus()
    }

    /// How long one scrape takes, or `None` if the program serves nothing.
    pub fn time_scrape(&self) -> Option<Duration> {
        let client = self.client.as_ref()?;
        let began = Instant::now();
        let reply = client.get("/metrics", PROMETHEUS_HEADERS).unwrap();
        assert_eq!(reply.status, 200);
        Some(began.elapsed())
    }

    pub fn json(&self, route: &str) -> serde_json::Value {
        self.client.as_ref().unwrap().get(route, &[]).unwrap().json()
    }

    /// The program's metrics, or `None` if it serves nothing.
    pub fn scrape(&self) -> Option<Scrape> {
        let reply = self.client.as_ref()?.get("/metrics", PROMETHEUS_HEADERS).unwrap();

        let mut text = String::new();
        if reply.headers.get("content-encoding").is_some_and(|encoding| encoding == "gzip") {
            GzDecoder::new(&reply.body[..]).read_to_string(&mut text).unwrap();
        } else {
            text += reply.text();
        }

        // all-smi writes a space after each comma, and the parser takes no empty lines.
        Some(Scrape::parse(&text.replace("\", ", "\",").replace("\n\n", "\n")))
    }

    /// Fails unless the program reports the power of every GPU, and every process. A measurement
    /// means nothing if the program is not doing the work.
    pub fn assert_reports_everything(&self) {
        let Some(scrape) = self.scrape() else { return };
        let count_positive =
            |metric| scrape.values(metric).into_iter().filter(|&value| value > 0.0).count();

        let (gpus, processes) = match self.program {
            // The workers share a cgroup, so the agent's metrics show them as a single job.
            Program::Agent | Program::Peer(PeerProgram::LargeAgent) => {
                (count_positive("gpu_power_watts"), self.count_processes_in_status())
            }
            Program::Peer(PeerProgram::Nvitop) => {
                (count_positive("gpu_power_usage_W"), count_positive("process_gpu_memory_MiB"))
            }
            Program::Peer(PeerProgram::AllSmi) => (
                count_positive("all_smi_gpu_power_consumption_watts"),
                count_positive("all_smi_process_memory_used_bytes"),
            ),
            Program::Peer(PeerProgram::BareLoop) => unreachable!("the bare loop serves no metrics"),
        };

        let name = self.program.name();
        assert_eq!(gpus, self.gpus(), "the GPUs of {name}");
        assert_eq!(processes, PROCESSES_PER_GPU * self.gpus(), "the processes of {name}");
    }

    fn count_processes_in_status(&self) -> usize {
        let status = self.json("/api/v1/status");
        let gpus = status["gpus"].as_array().unwrap();
        gpus.iter().map(|gpu| gpu["processes"].as_array().unwrap().len()).sum()
    }
}
