//! A made-up node of four GPUs and its scheduler, around the real engine.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use gpuwarden_config::Config;
use gpuwarden_engine::{DriverRole, DriverState, Engine, Input};
use gpuwarden_model::allocation::{
    Allocation, AllocationSource, Allocations, Coverage, HeldDevice, JobDetails,
};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_model::job::{JobId, SchedulerKind};
use gpuwarden_model::reaper::{JobReview, LIMIT_COMMENT, ReaperReply, ReaperRequest, ReaperTask};
use gpuwarden_model::time::UnixTime;
use gpuwarden_sampler::{GpuInfo, Pace, Sample, Signal, Unknown};

use super::outcome::Outcome;
use super::workload::Workload;

const TICK: Duration = Duration::from_millis(100);
const SECONDS_PER_TICK: f64 = 0.1;
const TICKS_PER_STEP: u64 = 5;
const TICKS_PER_POLL: u64 = 300;

/// An ending may come this long after its time.
const MAX_LATE_TICKS: u64 = 50;

const GPU_HOUR_PRICE: f64 = 3.5;
const UUIDS: [&str; 4] = ["0", "1", "2", "3"];

/// The GPUs of each slot. A slot runs one job after another.
const SLOTS: [&[usize]; 3] = [&[0], &[1], &[2, 3]];

pub(super) fn ticks(length: Duration) -> u64 {
    (length.as_millis() / TICK.as_millis()) as u64
}

fn watts(utilization: f64) -> f64 {
    70.0 + 600.0 * utilization
}

/// The ticks since a GPU last worked. All of them count as idle once there are enough.
#[derive(Clone, Copy, Default)]
struct Inactivity {
    ticks: u64,
}

impl Inactivity {
    /// Returns the seconds that turn idle.
    fn advance(&mut self, ticks: u64, is_working: bool, limit: u64) -> f64 {
        let was_idle = self.ticks >= limit;
        self.ticks = if is_working { 0 } else { self.ticks + ticks };
        if self.ticks < limit {
            return 0.0;
        }
        let newly_idle = if was_idle { ticks } else { self.ticks };
        SECONDS_PER_TICK * newly_idle as f64
    }
}

struct SimulatedJob {
    allocation: Arc<Allocation>,
    workload: Workload,
    /// In ticks.
    age: u64,
    /// Of each of its GPUs.
    inactivity: [Inactivity; 2],
    /// The same, as a poll every 30 s sees it.
    polled_inactivity: [Inactivity; 2],
    is_ended_by_polling: bool,
}

pub(super) struct SimulatedNode {
    pub(super) engine: Engine,
    pub(super) outcome: Outcome,
    rng: Rng,
    tick: u64,
    limit_ticks: u64,
    grace_ticks: u64,
    slots: [Option<SimulatedJob>; SLOTS.len()],
}

impl SimulatedNode {
    pub(super) fn new(seed: u64, idle_after: Duration) -> Self {
        // An unreadable GPU must not cordon the node, since nobody here would lift the cordon.
        let settings = format!(
            "reaper.mode = 'enforce'
             cost.gpu_hour.H100 = {GPU_HOUR_PRICE}
             health.severity.gpu_unreadable = 'warning'"
        );
        let grace = idle_after / 4;
        let mut config: Config = toml::from_str(&settings).expect("valid settings");
        config.idle.after = idle_after;
        config.reaper.grace = grace;
        config.reaper.max_per_hour *= (3_600 / idle_after.as_secs()).max(1) as usize;

        let mut engine = Engine::new(config);
        engine.apply(Input::Epoch(UnixTime::from_seconds(1.8e9)));
        let driver = DriverState::Up { version: None, gpus: UUIDS.len() as u32 };
        engine.apply(Input::Driver(DriverRole::Main, driver));
        for (index, uuid) in (0..).zip(UUIDS) {
            let model = Some("H100".into());
            engine.apply(Input::GpuFound(GpuInfo {
                index,
                uuid: uuid.into(),
                model,
                ..GpuInfo::default()
            }));
        }

        Self {
            engine,
            outcome: Outcome::default(),
            rng: Rng::with_seed(seed),
            tick: 0,
            limit_ticks: ticks(idle_after),
            grace_ticks: ticks(grace),
            slots: Default::default(),
        }
    }

    pub(super) fn run_tick(&mut self) {
        self.tick += 1;
        let now = TICK * self.tick as u32;
        let mut sample = Sample { at: now, pace: Pace::every(TICK), ..Sample::default() };
        sample.readings.set(Signal::Energy, Err(Unknown::Unsupported));
        for (slot, gpus) in SLOTS.iter().enumerate() {
            let Some(utilizations) = self.run_slot(slot) else { continue };
            for (&gpu, utilization) in gpus.iter().zip(utilizations) {
                sample.readings.set(Signal::Utilization, Ok(utilization));
                sample.readings.set(Signal::Power, Ok(watts(utilization)));
                self.engine.apply(Input::Sample {
                    key: &GpuKey::board(UUIDS[gpu]),
                    role: DriverRole::Main,
                    sample: &sample,
                });
            }
        }

        // The scheduler's news comes at once, together with the engine's step.
        if self.tick.is_multiple_of(TICKS_PER_STEP) {
            self.end_and_start_jobs();
            for request in self.engine.take_reaper_requests() {
                self.carry_out(request);
            }
            self.report_allocations();
            self.engine.step(now);
            // These would pile up over a month.
            self.engine.take_flag_changes();
            self.engine.take_records();
        }
    }

    /// Runs a slot for one tick, and counts the truth. Returns its GPUs' utilization, if they can be read.
    fn run_slot(&mut self, slot: usize) -> Option<[f64; 2]> {
        let gpu_count = SLOTS[slot].len();
        let outcome = &mut self.outcome;
        let Some(job) = &mut self.slots[slot] else {
            outcome.truth.unallocated += gpu_count as f64 * SECONDS_PER_TICK;
            return Some([0.0; 2]);
        };
        let utilizations = job.workload.utilization(job.age, &mut self.rng);
        let is_readable = job.workload.is_readable(job.age);
        job.age += 1;

        for (gpu, &utilization) in utilizations[..gpu_count].iter().enumerate() {
            let is_working = utilization > 0.0;
            let truth = &mut outcome.truth;
            truth.held += SECONDS_PER_TICK;
            truth.cost += SECONDS_PER_TICK * GPU_HOUR_PRICE / 3_600.0;
            truth.idle += job.inactivity[gpu].advance(1, is_working, self.limit_ticks);
            // The ledger is not expected to know what no agent could have read.
            if is_readable {
                truth.busy += SECONDS_PER_TICK * utilization;
                truth.joules += SECONDS_PER_TICK * watts(utilization);
            }
            if self.tick.is_multiple_of(TICKS_PER_POLL) {
                outcome.sampler_idle += job.polled_inactivity[gpu].advance(
                    TICKS_PER_POLL,
                    is_working,
                    self.limit_ticks,
                );
            }
        }

        let due = job.workload.limit() + self.grace_ticks;
        let inactive_ticks = job.inactivity[0].ticks;
        if inactive_ticks == due + MAX_LATE_TICKS {
            outcome.missed += 1;
        }
        if job.polled_inactivity[0].ticks >= due && !job.is_ended_by_polling {
            job.is_ended_by_polling = true;
            // Polling is not blamed for ending a job within one poll of its time.
            if inactive_ticks + TICKS_PER_POLL < due {
                *outcome.sampler_wrongly_ended.entry(job.workload.kind).or_default() += 1;
            }
        }
        is_readable.then_some(utilizations)
    }

    fn end_and_start_jobs(&mut self) {
        for slot in 0..SLOTS.len() {
            if let Some(job) = &self.slots[slot] {
                if job.age >= job.workload.length {
                    self.slots[slot] = None;
                }
                continue;
            }
            let has_job_arrived = self.rng.u64(..self.limit_ticks / 50) == 0;
            if has_job_arrived {
                self.start_job(slot);
            }
        }
    }

    fn start_job(&mut self, slot: usize) {
        let workload = Workload::random(&mut self.rng, self.limit_ticks);
        *self.outcome.jobs.entry(workload.kind).or_default() += 1;

        let asks_for_limit = workload.limit() != self.limit_ticks;
        let comment = asks_for_limit.then(|| format!("{LIMIT_COMMENT}{}s", workload.limit() / 10));
        let devices = SLOTS[slot].iter().map(|&gpu| DeviceRef::Uuid(UUIDS[gpu].into()));
        let allocation = Allocation {
            job: JobId::new(SchedulerKind::Slurm, &self.outcome.job_count().to_string()),
            devices: devices.map(HeldDevice::whole).collect(),
            details: JobDetails { comment, ..JobDetails::default() }.into(),
            ..Allocation::default()
        };
        self.slots[slot] = Some(SimulatedJob {
            allocation: allocation.into(),
            workload,
            age: 0,
            inactivity: Default::default(),
            polled_inactivity: Default::default(),
            is_ended_by_polling: false,
        });
    }

    fn report_allocations(&mut self) {
        self.engine.apply(Input::Allocations(Allocations {
            source: Some(AllocationSource::Slurm),
            coverage: Coverage::Complete,
            jobs: self.slots.iter().flatten().map(|job| job.allocation.clone()).collect(),
            ..Allocations::default()
        }));
    }

    fn carry_out(&mut self, request: ReaperRequest) {
        let is_meant = |job: &SimulatedJob| job.allocation.job == request.job;
        let reply = match request.task {
            ReaperTask::Withdraw(_) => {
                self.outcome.woke_in_grace += 1;
                return;
            }
            ReaperTask::Review => {
                let job = self.slots.iter().flatten().find(|job| is_meant(job));
                ReaperReply::Reviewed(Box::new(JobReview {
                    details: JobDetails::clone(&request.details),
                    running_for: job.map(|job| TICK * job.age as u32),
                    ..JobReview::default()
                }))
            }
            ReaperTask::Warn(_) => ReaperReply::Done,
            ReaperTask::End { .. } => {
                for slot in &mut self.slots {
                    let Some(job) = slot.take_if(|job| is_meant(job)) else { continue };
                    self.outcome.ended += 1;
                    if job.inactivity[0].ticks < job.workload.limit() + self.grace_ticks {
                        self.outcome.wrongly_ended += 1;
                    }
                }
                ReaperReply::Done
            }
        };
        self.engine.apply(Input::ReaperReply(request.job, reply));
    }
}
