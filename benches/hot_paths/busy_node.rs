//! An engine that is kept as busy as on a full node.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden::{BuildInfo, ExpositionFormat, PublishedSnapshot, scrape};
use gpuwarden_config::Config;
use gpuwarden_engine::{DriverRole, Engine, Input, Snapshot};
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_model::job::{JobId, OwnedProcess, Owner, SchedulerKind};
use gpuwarden_sampler::{GpuInfo, Sample};

/// An engine with full windows on 8 GPUs and 16 processes.
pub struct BusyNode {
    engine: Engine,
    gpus: Vec<(GpuKey, Arc<[OwnedProcess]>)>,
    samples: std::iter::Cycle<std::vec::IntoIter<Sample>>,
    now: Duration,
    snapshot: Option<Snapshot>,
}

impl BusyNode {
    /// Every GPU repeats `samples`, which are consecutive ticks at the default interval.
    pub fn new(samples: Vec<Sample>) -> Self {
        let mut engine = Engine::new(Config::default());
        let add_gpu = |index: u32| {
            let uuid = format!("GPU-00000000-0000-4000-8000-{index:012}");
            let info = GpuInfo { index, uuid, ..GpuInfo::default() };
            let process = |pid: u32| {
                let owner = Owner {
                    job: JobId::new(SchedulerKind::Slurm, &pid.to_string()),
                    ..Owner::default()
                };
                OwnedProcess {
                    pid,
                    memory_bytes: Some(1 << 30),
                    utilization: Some(0.5),
                    owner: owner.into(),
                }
            };
            engine.apply(Input::GpuFound(info.clone()));
            (GpuKey::board(&info.uuid), [2 * index, 2 * index + 1].map(process).into())
        };
        let gpus = (0..8).map(add_gpu).collect();
        let samples = samples.into_iter().cycle();
        let mut node = Self { engine, gpus, samples, now: Duration::ZERO, snapshot: None };
        for _ in 0..130 {
            node.step();
        }
        node
    }

    /// Half a second of input, and a snapshot.
    pub fn step(&mut self) {
        for mut sample in self.samples.by_ref().take(5) {
            self.now += Duration::from_millis(100);
            sample.at = self.now;
            for (key, _) in &self.gpus {
                self.engine.apply(Input::Sample { key, role: DriverRole::Main, sample: &sample });
            }
        }
        for (key, processes) in self.gpus.iter().filter(|_| self.now.subsec_millis() == 0) {
            self.engine.apply(Input::Processes { key, at: self.now, processes: processes.clone() });
        }
        self.snapshot = Some(self.engine.step(self.now));
        self.engine.take_flag_changes();
    }

    /// The first scrape of a new snapshot. Returns its length.
    pub fn encode(&self, gzip: bool) -> usize {
        let about = Arc::<BuildInfo>::default();
        let page =
            PublishedSnapshot::new(about, self.snapshot.clone().expect("a step has run"), true);
        scrape(&Arc::new(page), ExpositionFormat::OpenMetrics, gzip).len()
    }
}
