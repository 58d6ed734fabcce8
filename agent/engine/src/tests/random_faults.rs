//! Any mix of errors, hangs, old values and GPUs that come, go or swap, from fixed seeds.

use fastrand::Rng;

use super::*;

const SEEDS: u64 = 60;
const TURNS: u32 = 80;
const STEP: Duration = Duration::from_millis(500);
const UUIDS: [&str; 5] = ["0", "1", "2", "3", "4"];

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Answers,
    /// Its samples hold only errors.
    Errs,
    Hangs,
    /// The sampler has reported it, and sends nothing.
    Fails(Unknown),
    /// DCGM repeats its last values, and NVML has reported it.
    RepeatsOldValues,
    WillNotOpen,
}

const BEHAVIOURS: [Behaviour; 11] = [
    Behaviour::Answers,
    Behaviour::Answers,
    Behaviour::Answers,
    Behaviour::Errs,
    Behaviour::Hangs,
    Behaviour::Fails(Unknown::Lost),
    Behaviour::Fails(Unknown::ResetRequired),
    Behaviour::Fails(Unknown::Denied),
    Behaviour::Fails(Unknown::Error(999)),
    Behaviour::RepeatsOldValues,
    Behaviour::WillNotOpen,
];

struct RandomNode {
    rig: Rig,
    rng: Rng,
    /// By index.
    gpus: Vec<(&'static str, Behaviour)>,
    has_driver: bool,
    /// By UUID: the last true answer, unless the GPU has been reported as failed since.
    answered_at: BTreeMap<&'static str, Duration>,
    idle_gpus_seen: u32,
}

impl RandomNode {
    fn new(seed: u64) -> Self {
        let mut rig = Rig::new();
        rig.engine.config.idle.after = Duration::from_secs(2);
        rig.engine.config.health.unreadable_after = Duration::from_secs(15);
        let gpus = UUIDS[..3].iter().map(|&uuid| (uuid, Behaviour::Answers)).collect();
        let mut node = Self {
            rig,
            rng: Rng::with_seed(seed),
            gpus,
            has_driver: true,
            answered_at: BTreeMap::new(),
            idle_gpus_seen: 0,
        };
        node.load_driver();
        node
    }

    fn load_driver(&mut self) {
        self.has_driver = true;
        let driver = DriverState::Up { version: None, gpus: self.gpus.len() as u32 };
        self.rig.apply(Input::Driver(DriverRole::Main, driver));
        let mut indexes: Vec<_> = (0..self.gpus.len()).collect();
        self.rng.shuffle(&mut indexes);
        for index in indexes {
            let (uuid, behaviour) = self.gpus[index];
            if behaviour != Behaviour::WillNotOpen {
                self.rig.apply(Input::GpuFound(board(index as u32, uuid)));
            }
            self.report(index);
            if self.rng.bool() {
                self.step();
            }
        }
    }

    fn unload_driver(&mut self, driver: DriverState) {
        self.has_driver = false;
        self.answered_at.clear();
        self.rig.apply(Input::Driver(DriverRole::Supplement, driver.clone()));
        self.rig.apply(Input::Driver(DriverRole::Main, driver));
    }

    fn report(&mut self, index: usize) {
        let (uuid, behaviour) = self.gpus[index];
        let (role, named, cause) = match behaviour {
            Behaviour::Answers | Behaviour::Errs | Behaviour::Hangs => return,
            Behaviour::Fails(cause) => (DriverRole::Main, Some(uuid), cause),
            Behaviour::RepeatsOldValues => {
                (DriverRole::Supplement, Some(uuid), Unknown::ResetRequired)
            }
            Behaviour::WillNotOpen => (DriverRole::Main, None, Unknown::Error(999)),
        };
        if named.is_some() {
            self.answered_at.remove(uuid);
        }
        self.rig.apply(Input::GpuFailed { role, index: index as u32, uuid: named, cause });
    }

    fn rearrange(&mut self) {
        let mut uuids = UUIDS;
        self.rng.shuffle(&mut uuids);
        let count = self.rng.usize(..=uuids.len());
        self.gpus = uuids[..count].iter().map(|&uuid| (uuid, Behaviour::Answers)).collect();
    }

    fn take_a_turn(&mut self) {
        let index = self.rng.usize(..self.gpus.len().max(1));
        let has_gpu = self.has_driver && index < self.gpus.len();
        match self.rng.u32(..16) {
            0..=3 if has_gpu => {
                let had_opened = self.gpus[index].1 != Behaviour::WillNotOpen;
                self.gpus[index].1 = self.rng.choice(BEHAVIOURS).unwrap();
                if had_opened && self.gpus[index].1 != Behaviour::WillNotOpen {
                    self.report(index);
                } else {
                    self.load_driver();
                }
            }
            4 => {
                self.rearrange();
                self.load_driver();
            }
            5 => self.unload_driver(DriverState::Paused),
            6 => self.unload_driver(DriverState::Down { reason: "unloaded".into() }),
            7 => {
                self.rig.restart_before_discovery(1.0, self.rng.choice(["boot", "next"]).unwrap());
                self.answered_at.clear();
                self.load_driver();
            }
            8 => self.rig.engine.apply(Input::Uncordon { accept: self.rng.bool() }),
            9 => {
                let code = self.rng.choice([31, 48, 74, 79, 154]).unwrap();
                self.rig.xid(XidOrigin::GpuLog(address(self.rng.u32(..6))), code, 1);
            }
            10 => self.rig.engine.apply(Input::FailedStart(address(self.rng.u32(..6)))),
            11 => self.rig.now += Duration::from_secs(self.rng.u64(..600)),
            12 => {
                self.rig.allocate(&[("a", &[0]), ("b", &[self.rng.usize(..5)])]);
            }
            13 if has_gpu => {
                let instance = MigInfo { id: 1, ..MigInfo::default() };
                let instances = vec![instance; self.rng.usize(..2)];
                self.rig.apply(Input::MigLayout { uuid: self.gpus[index].0, instances });
            }
            _ => self.load_driver(),
        }
        for _ in 0..self.rng.choice([0, 1, 6, 30]).unwrap() {
            self.rig.now += STEP;
            self.sample();
            self.step();
        }
    }

    fn sample(&mut self) {
        let at = self.rig.now;
        let mut stuck = Vec::new();
        for (index, &(uuid, behaviour)) in (0..).zip(self.gpus.iter().filter(|_| self.has_driver)) {
            let key = &GpuKey::board(uuid);
            let reading = match behaviour {
                Behaviour::Answers | Behaviour::RepeatsOldValues => Ok(0.0),
                Behaviour::Errs => Err(Unknown::Error(999)),
                Behaviour::Hangs => {
                    stuck.push(StuckCall { call: "nvmlCall", gpu: Some(index), duration: STEP });
                    continue;
                }
                Behaviour::Fails(_) | Behaviour::WillNotOpen => continue,
            };
            let mut sample = Sample { at, pace: Pace::every(STEP), ..Sample::default() };
            sample.readings.set(Signal::ComputeProcesses, reading);
            if behaviour == Behaviour::Answers {
                self.answered_at.insert(uuid, at);
                self.rig.apply(Input::Sample {
                    key,
                    role: DriverRole::Supplement,
                    sample: &sample,
                });
                self.rig.apply(Input::Processes {
                    key,
                    at,
                    processes: [process(uuid, None)].into(),
                });
            }
            sample.readings.set(Signal::Utilization, reading);
            self.rig.apply(Input::Sample { key, role: DriverRole::Main, sample: &sample });
        }
        self.rig.apply(Input::StuckCalls(DriverRole::Main, stuck));
    }

    fn step(&mut self) {
        let now = self.rig.now;
        let fresh_for = STEP + self.rig.engine.config.sampling.stale_after;
        let is_fresh =
            |uuid: &str| self.answered_at.get(uuid).is_some_and(|&at| now <= at + fresh_for);
        let snapshot = self.rig.engine.step(now);
        for gpu in &snapshot.gpus {
            self.idle_gpus_seen += u32::from(gpu.idleness.is_some_and(|idleness| idleness.idle));
            if !is_fresh(&gpu.info.uuid) {
                assert!(!gpu.up, "{}", gpu.info.uuid);
                assert_ne!(gpu.health(), Some(0));
                assert_eq!(gpu.idleness, None);
                assert_eq!(gpu.readings.iter().count(), 0);
            }
        }
        for job in
            snapshot.jobs.iter().filter(|job| job.idleness.is_some_and(|idleness| idleness.idle))
        {
            assert!(job.gpus.iter().all(|gpu| is_fresh(&gpu.info.uuid)), "{}", job.totals.job);
        }
    }
}

#[test]
fn a_gpu_with_no_fresh_answer_is_never_up_good_or_idle() {
    let mut idle_gpus_seen = 0;
    for seed in 0..SEEDS {
        // It is shown only if the test fails.
        println!("seed {seed}");
        let mut node = RandomNode::new(seed);
        for _ in 0..TURNS {
            node.take_a_turn();
        }
        idle_gpus_seen += node.idle_gpus_seen;
    }
    assert!(idle_gpus_seen > 1_000, "too few idle GPUs were seen for the test to mean much");
}
