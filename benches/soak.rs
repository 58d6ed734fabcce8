//! Runs the agent for half an hour at 100 Hz while jobs come and go, and checks that nothing grows.
//! Run it with `benches/run soak`.

use std::collections::VecDeque;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpuwarden_harness::{Agent, FakeDriverState, FakeNode, MIB, ProcessKind, report_targets};

const GPUS: usize = 8;
const MAX_RUNNING_JOBS: usize = 2 * GPUS;
const PERIODS: u64 = 6;
const PERIOD_MINUTES: u64 = 5;

/// The history is full after two periods, so the third is the first that can be compared.
const FIRST_SETTLED_PERIOD: usize = 2;

/// What the agent holds at one time.
struct HeldResources {
    resident_mebibytes: f64,
    threads: f64,
    descriptors: f64,
    database_log_mebibytes: f64,
}

impl HeldResources {
    fn read(agent: &Agent, node: &FakeNode) -> Self {
        let database_log = node.state_folder().join("gpuwarden.db-wal");
        let database_log_bytes = database_log.metadata().map_or(0, |metadata| metadata.len());
        Self {
            resident_mebibytes: agent.memory_mebibytes("Rss"),
            threads: agent.count_proc_entries("task") as f64,
            descriptors: agent.count_proc_entries("fd") as f64,
            database_log_mebibytes: database_log_bytes as f64 / MIB as f64,
        }
    }

    fn medians(readings: &[Self]) -> Self {
        let median = |field: fn(&Self) -> f64| {
            let mut values: Vec<_> = readings.iter().map(field).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        Self {
            resident_mebibytes: median(|reading| reading.resident_mebibytes),
            threads: median(|reading| reading.threads),
            descriptors: median(|reading| reading.descriptors),
            database_log_mebibytes: median(|reading| reading.database_log_mebibytes),
        }
    }
}

/// A Slurm job of one process. Its id is also the process's pid.
struct SoakJob {
    id: u32,
    gpu_index: usize,
}

/// Starts and ends jobs on the node, and makes requests as the agent's users would.
struct JobChurn<'a> {
    node: &'a FakeNode,
    agent: &'a Agent,
    running: VecDeque<SoakJob>,
    jobs_started: u32,
}

impl JobChurn<'_> {
    fn run_for_a_second(&mut self) {
        self.jobs_started += 1;
        let id = self.jobs_started;
        let gpu_index = id as usize % GPUS;
        self.start_job(SoakJob { id, gpu_index });
        if self.running.len() > MAX_RUNNING_JOBS {
            self.end_oldest_job();
        }

        if id.is_multiple_of(10) {
            let message = format!("pid={id}, name=train, MMU Fault");
            self.node.log(&FakeDriverState::xid_line(gpu_index, 31, &message));

            let job_route = format!("/api/v1/jobs/{}", id - 5);
            for route in ["/api/v1/status", "/api/v1/traces", &job_route] {
                assert_eq!(self.agent.get(route).status, 200, "{route}");
            }
        }

        assert_eq!(self.agent.scrape().values("gpu_up"), [1.0; GPUS]);
        std::thread::sleep(Duration::from_secs(1));
    }

    fn start_job(&mut self, job: SoakJob) {
        let cgroup =
            format!("0::/system.slice/slurmstepd.scope/job_{}/step_0/user/task_0\n", job.id);
        let uid = 40_000 + job.id % 50;
        let memory_bytes = (500 + u64::from(job.id)) * MIB;
        self.node.start_process(job.id, 1, uid, &cgroup);
        self.node.gpus[job.gpu_index].add_process(ProcessKind::Compute, job.id, memory_bytes);
        self.running.push_back(job);
    }

    fn end_oldest_job(&mut self) {
        let job = self.running.pop_front().unwrap();
        self.node.gpus[job.gpu_index].remove_process(job.id);
        self.node.end_process(job.id);
    }

    /// Runs for one period, and returns the medians of what the agent held meanwhile.
    fn run_for_a_period(&mut self) -> HeldResources {
        let began = Instant::now();
        let mut readings = Vec::new();
        while began.elapsed() < Duration::from_mins(PERIOD_MINUTES) {
            self.run_for_a_second();
            readings.push(HeldResources::read(self.agent, self.node));
        }
        HeldResources::medians(&readings)
    }
}

fn main() -> ExitCode {
    // Pid 0 adds no process, so this only makes the readings change.
    let node = FakeNode::new(GPUS);
    node.start_busy_processes(&[0; 2 * GPUS]);
    for gpu in &node.gpus[..GPUS] {
        // With nothing set, the memory in use is the sum of what the processes hold.
        gpu.memory_used_bytes.set(0);
    }
    let agent =
        Agent::start(&mut node.run(env!("CARGO_BIN_EXE_gpuwarden"), "sampling.interval = '10ms'"));
    let mut workload =
        JobChurn { node: &node, agent: &agent, running: VecDeque::new(), jobs_started: 0 };

    println!("Medians");
    println!("| Until minute | resident MiB | threads | descriptors | database log, MiB |");
    println!("|---|---|---|---|---|");
    let mut periods = Vec::new();
    for period in 1..=PERIODS {
        let medians = workload.run_for_a_period();
        println!(
            "| {} | {:.1} | {:.1} | {:.1} | {:.1} |",
            PERIOD_MINUTES * period,
            medians.resident_mebibytes,
            medians.threads,
            medians.descriptors,
            medians.database_log_mebibytes
        );
        periods.push(medians);
    }

    let scrape = agent.scrape();
    let samples = scrape.get("gpuwarden_samples_total").unwrap();
    let dropped = scrape.get("gpuwarden_samples_dropped_total").unwrap();
    let jobs = workload.jobs_started;
    println!("{jobs} jobs, {samples} samples, and {} series at the end", scrape.series.len());

    let settled = &periods[FIRST_SETTLED_PERIOD];
    let last = periods.last().unwrap();
    let growth =
        |name, field: fn(&HeldResources) -> f64| (name, field(last) / field(settled), 0.0..=1.05);
    println!("The last five minutes over the third:");
    report_targets(&[
        growth("resident MiB", |medians| medians.resident_mebibytes),
        growth("threads", |medians| medians.threads),
        growth("descriptors", |medians| medians.descriptors),
        growth("database log, MiB", |medians| medians.database_log_mebibytes),
        ("samples dropped", dropped, 0.0..=0.0),
    ])
}
