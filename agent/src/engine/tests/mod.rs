//! The engine's rules, on a scripted clock.

mod ecc;
mod idle;
mod jobs;
mod readings;

use gpuwarden_sampler::Signal;

use super::*;
use crate::owners::{JobId, Owner, Scheduler};

const TICK: Duration = Duration::from_millis(100);

/// Two GPUs that give each signal at its real rate. A signal's reading holds until it is set again.
struct Rig {
    engine: Engine,
    now: Duration,
    readings: [BTreeMap<Signal, Result<f64, Unknown>>; 2],
    jobs: [Vec<&'static str>; 2],
    hung: [bool; 2],
    events: Vec<Event>,
}

impl Rig {
    /// Both GPUs rest at 100 W, and are idle after a minute.
    fn new() -> Self {
        let mut config = Config::default();
        config.idle.after = Duration::from_mins(1);
        let mut engine = Engine::new(config);
        engine.apply(Input::Driver(Driver::Up { version: None, gpus: 2 }));
        for index in 0..2 {
            let mut info = GpuInfo::default();
            (info.index, info.uuid) = (index, index.to_string());
            engine.apply(Input::GpuFound(info));
        }
        let resting =
            [(Signal::Utilization, 0.0), (Signal::Power, 100.0), (Signal::ComputeProcesses, 0.0)];
        let resting = BTreeMap::from(resting.map(|(signal, value)| (signal, Ok(value))));
        let (jobs, hung, events) = Default::default();
        Self {
            engine,
            now: Duration::ZERO,
            readings: [resting.clone(), resting],
            jobs,
            hung,
            events,
        }
    }

    fn set(&mut self, gpu: usize, signal: Signal, value: f64) -> &mut Self {
        self.readings[gpu].insert(signal, Ok(value));
        self
    }

    fn fail(&mut self, gpu: usize, signal: Signal, cause: Unknown) -> &mut Self {
        self.readings[gpu].insert(signal, Err(cause));
        self
    }

    /// Returns the node as it is after that long.
    fn run(&mut self, seconds: f64) -> Snapshot {
        for _ in 0..(seconds * 10.0).round() as u32 {
            self.now += TICK;
            for gpu in (0..2).filter(|&gpu| !self.hung[gpu]) {
                let due = |signal: Signal| {
                    self.now.as_millis().is_multiple_of(signal.period(TICK).as_millis())
                };
                let (uuid, mut sample) = (&gpu.to_string(), Sample::default());
                sample.at = self.now;
                for (&signal, &reading) in
                    self.readings[gpu].iter().filter(|&(&signal, _)| due(signal))
                {
                    sample.readings.set(signal, reading);
                }
                self.engine.apply(Input::Sample { uuid, sample: &sample });
                if due(Signal::ComputeProcesses) {
                    let processes = self.jobs[gpu].iter().map(|id| process(id)).collect();
                    self.engine.apply(Input::Processes { uuid, at: self.now, processes });
                }
            }
        }
        let snapshot = self.engine.step(self.now);
        self.events.extend(self.engine.take_events());
        snapshot
    }

    /// The first GPU, after that long.
    fn gpu_after(&mut self, seconds: f64) -> GpuSnapshot {
        self.run(seconds).gpus.swap_remove(0)
    }
}

fn process(job: &str) -> OwnedProcess {
    let owner = Owner { job: JobId::new(Scheduler::Slurm, job), ..Owner::default() };
    OwnedProcess { pid: 1, memory_bytes: Some(1_000), owner: owner.into() }
}

/// Whether idle, and the tenths of a second without activity.
fn tenths(idleness: Option<Idleness>) -> Option<(bool, u128)> {
    idleness.map(|idleness| (idleness.idle, idleness.inactive_for.as_millis() / 100))
}
