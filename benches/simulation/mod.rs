//! Seeded, mixed jobs through the real engine and the real report, beside the truth and beside a
//! reaper that looks every 30 s. The GPUs and the scheduler are made up.

mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use gpuwarden_config::Config;
use gpuwarden_engine::{DriverRole, DriverState, Engine, Input};
use gpuwarden_model::allocation::{
    Allocation, AllocationSource, Allocations, Coverage, JobDetails,
};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::{JobId, SchedulerKind};
use gpuwarden_model::reaper::{JobReview, LIMIT_COMMENT, ReaperReply, ReaperRequest, ReaperTask};
use gpuwarden_reports::report::{Grouping, ReportBuilder};
use gpuwarden_sampler::{GpuInfo, Pace, Sample, Signal, Unknown};

use self::workload::{Kind, Workload};

const TICK: Duration = Duration::from_millis(100);
const SECONDS: f64 = 0.1;
const TICKS_PER_STEP: u64 = 5;
const TICKS_PER_LOOK: u64 = 300;

/// An ending may come this much after its time.
const LATE: u64 = 50;

const PRICE: f64 = 3.5;
const KEYS: [&str; 4] = ["0", "1", "2", "3"];

/// Each runs one job after another.
const LANES: [&[usize]; 3] = [&[0], &[1], &[2, 3]];

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub held: f64,
    pub idle: f64,
    pub busy: f64,
    pub unallocated: f64,
    pub joules: f64,
    pub cost: f64,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub jobs: BTreeMap<Kind, u32>,
    pub ended: u32,
    pub woke_in_grace: u32,
    pub wrongly_ended: u32,
    pub missed: u32,
    pub truth: Totals,
    pub ledger: Totals,
    pub jobs_in_ledger: usize,
    /// By the reaper that looks every 30 s.
    pub sampler_wrongly_ended: BTreeMap<Kind, u32>,
    pub sampler_idle: f64,
}

impl Outcome {
    /// The ledger's, as a share of the truth.
    pub fn errors(&self) -> [(&'static str, f64); 6] {
        let error = |of: fn(&Totals) -> f64| (of(&self.ledger) / of(&self.truth) - 1.0).abs();
        [
            ("held time", error(|own| own.held)),
            ("idle time", error(|own| own.idle)),
            ("busy time", error(|own| own.busy)),
            ("unallocated time", error(|own| own.unallocated)),
            ("energy", error(|own| own.joules)),
            ("cost", error(|own| own.cost)),
        ]
    }
}

/// Ticks without work, which count whole as idle once there are enough.
#[derive(Clone, Copy, Default)]
struct Rest(u64);

impl Rest {
    /// Returns the seconds that turn idle.
    fn pass(&mut self, ticks: u64, works: bool, limit: u64) -> f64 {
        let before = self.0;
        self.0 = if works { 0 } else { before + ticks };
        SECONDS
            * if self.0 < limit {
                0
            } else if before < limit {
                self.0
            } else {
                ticks
            } as f64
    }
}

struct Job {
    allocation: Arc<Allocation>,
    workload: Workload,
    age: u64,
    rests: [Rest; 2],
    /// As seen every 30 s.
    looks: [Rest; 2],
    is_sampler_done: bool,
}

struct Simulation {
    engine: Engine,
    rng: Rng,
    tick: u64,
    limit: u64,
    grace: u64,
    lanes: [Option<Job>; LANES.len()],
    outcome: Outcome,
}

fn ticks(span: Duration) -> u64 {
    (span.as_millis() / TICK.as_millis()) as u64
}

impl Simulation {
    fn start_job(&mut self, lane: usize) -> Job {
        let workload = Workload::draw(&mut self.rng, self.limit);
        *self.outcome.jobs.entry(workload.kind).or_default() += 1;
        let comment = (workload.limit() != self.limit)
            .then(|| format!("{LIMIT_COMMENT}{}s", workload.limit() / 10));
        let allocation = Allocation {
            job: JobId::new(
                SchedulerKind::Slurm,
                &self.outcome.jobs.values().sum::<u32>().to_string(),
            ),
            devices: Some(
                LANES[lane].iter().map(|&gpu| DeviceRef::Uuid(KEYS[gpu].into())).collect(),
            ),
            details: JobDetails { comment, ..JobDetails::default() }.into(),
            ..Allocation::default()
        };
        let (age, rests, looks, is_sampler_done) = Default::default();
        Job { allocation: allocation.into(), workload, age, rests, looks, is_sampler_done }
    }

    fn allocate(&mut self) {
        let jobs = self.lanes.iter().flatten().map(|job| job.allocation.clone()).collect();
        let (source, coverage) = (Some(AllocationSource::Slurm), Coverage::Complete);
        self.engine.apply(Input::Allocations(Allocations {
            source,
            coverage,
            jobs,
            ..Allocations::default()
        }));
    }

    /// Returns the utilization of the lane's GPUs, if they can be read.
    fn work(&mut self, lane: usize) -> Option<[f64; 2]> {
        let (Outcome { truth, missed, sampler_idle, sampler_wrongly_ended, .. }, gpus) =
            (&mut self.outcome, LANES[lane].len());
        let Some(job) = &mut self.lanes[lane] else {
            truth.unallocated += gpus as f64 * SECONDS;
            return Some([0.0; 2]);
        };
        let (loads, is_readable) =
            (job.workload.load(job.age, &mut self.rng), job.workload.is_readable(job.age));
        job.age += 1;
        for (gpu, &load) in loads.iter().enumerate().take(gpus) {
            truth.held += SECONDS;
            truth.cost += SECONDS * PRICE / 3_600.0;
            truth.idle += job.rests[gpu].pass(1, load > 0.0, self.limit);
            // What no agent could read, none is asked to know.
            truth.busy += f64::from(is_readable) * SECONDS * load;
            truth.joules += f64::from(is_readable) * SECONDS * watts(load);
            if self.tick.is_multiple_of(TICKS_PER_LOOK) {
                *sampler_idle += job.looks[gpu].pass(TICKS_PER_LOOK, load > 0.0, self.limit);
            }
        }
        let due = job.workload.limit() + self.grace;
        *missed += u32::from(job.rests[0].0 == due + LATE);
        // It is not blamed for ending a job within one look of its time.
        if job.looks[0].0 >= due
            && !std::mem::replace(&mut job.is_sampler_done, true)
            && job.rests[0].0 + TICKS_PER_LOOK < due
        {
            *sampler_wrongly_ended.entry(job.workload.kind).or_default() += 1;
        }
        is_readable.then_some(loads)
    }

    fn obey(&mut self, ReaperRequest { job: id, details, task }: ReaperRequest) {
        let place = self
            .lanes
            .iter_mut()
            .find(|own| own.as_ref().is_some_and(|job| job.allocation.job == id));
        let answer = match (task, place) {
            (ReaperTask::Withdraw(_), _) => return self.outcome.woke_in_grace += 1,
            (ReaperTask::Review, place) => {
                let running_for =
                    place.and_then(|own| own.as_ref()).map(|job| TICK * job.age as u32);
                ReaperReply::Reviewed(
                    JobReview { details: (*details).clone(), running_for, ..JobReview::default() }
                        .into(),
                )
            }
            (ReaperTask::Warn(_), _) => ReaperReply::Done,
            (ReaperTask::End { .. }, place) => {
                if let Some(job) = place.and_then(Option::take) {
                    self.outcome.ended += 1;
                    self.outcome.wrongly_ended +=
                        u32::from(job.rests[0].0 < job.workload.limit() + self.grace);
                }
                ReaperReply::Done
            }
        };
        self.engine.apply(Input::ReaperReply(id, answer));
    }

    fn pass_tick(&mut self) {
        self.tick += 1;
        let mut sample = Sample::default();
        (sample.at, sample.pace) = (TICK * self.tick as u32, Pace::every(TICK));
        sample.readings.set(Signal::Energy, Err(Unknown::Unsupported));
        for (lane, gpus) in LANES.iter().enumerate() {
            for (&gpu, load) in gpus.iter().zip(self.work(lane).into_iter().flatten()) {
                sample.readings.set(Signal::Utilization, Ok(load));
                sample.readings.set(Signal::Power, Ok(watts(load)));
                self.engine.apply(Input::Sample {
                    key: KEYS[gpu],
                    role: DriverRole::Main,
                    sample: &sample,
                });
            }
        }
        if self.tick.is_multiple_of(TICKS_PER_STEP) {
            // The scheduler's news comes at once, and with the engine's step.
            for lane in 0..LANES.len() {
                let has_ended =
                    self.lanes[lane].take_if(|job| job.age >= job.workload.length).is_some();
                if !has_ended && self.lanes[lane].is_none() && self.rng.u64(..self.limit / 50) == 0
                {
                    self.lanes[lane] = Some(self.start_job(lane));
                }
            }
            self.engine.take_reaper_requests().into_iter().for_each(|intent| self.obey(intent));
            self.allocate();
            self.engine.step(sample.at);
            drop((self.engine.take_flag_changes(), self.engine.take_records()));
        }
    }
}

fn watts(load: f64) -> f64 {
    70.0 + 600.0 * load
}

/// The grace is a quarter of `idle_after`, as it is by default.
pub fn simulate(seed: u64, span: Duration, idle_after: Duration) -> Outcome {
    // Nobody here would put the node back after a GPU has been unreadable for a while.
    let health = "health.severity.gpu_unreadable = 'warning'";
    let settings = format!("reaper.mode = 'enforce'\ncost.gpu_hour.H100 = {PRICE}\n{health}");
    let mut config: Config = toml::from_str(&settings).expect("valid settings");
    (config.idle.after, config.reaper.grace) = (idle_after, idle_after / 4);
    config.reaper.max_per_hour *= (3_600 / idle_after.as_secs()).max(1) as usize;
    let (limit, grace) = (ticks(idle_after), ticks(idle_after / 4));
    let mut engine = Engine::new(config);
    engine.apply(Input::Epoch(1.8e9));
    engine.apply(Input::Driver(
        DriverRole::Main,
        DriverState::Up { version: None, gpus: KEYS.len() as u32 },
    ));
    for (index, key) in (0..).zip(KEYS) {
        let mut info = GpuInfo::default();
        (info.index, info.uuid, info.model) = (index, key.into(), Some("H100".into()));
        engine.apply(Input::GpuFound(info));
    }
    let (lanes, outcome) = Default::default();
    let mut simulation =
        Simulation { engine, rng: Rng::with_seed(seed), tick: 0, limit, grace, lanes, outcome };
    let mut tally = ReportBuilder::default();
    for _ in 0..ticks(span) {
        simulation.pass_tick();
        if simulation.engine.has_new_rows() {
            simulation
                .engine
                .take_ledger_update()
                .closed
                .into_iter()
                .for_each(|entry| tally.add(entry));
        }
    }
    simulation.engine.take_ledger_update().open.into_iter().for_each(|entry| tally.add(entry));

    let report = tally.finish(Grouping::Job, 0.3);
    let (held, unheld) = (report.total.held.amounts, report.total.unheld.amounts);
    let ledger = Totals {
        held: held.seconds(),
        idle: held.idle_seconds,
        busy: held.busy_seconds.unwrap_or(0.0),
        unallocated: unheld.unallocated_seconds,
        joules: held.energy_joules.unwrap_or(0.0),
        cost: report.total.held.cost.unwrap_or(0.0),
    };
    Outcome {
        ledger,
        jobs_in_ledger: report.jobs.iter().filter(|job| job.id != "unknown").count(),
        ..simulation.outcome
    }
}
