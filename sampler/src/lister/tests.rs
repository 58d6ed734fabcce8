use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::gpu_lists::ROUND;
use super::queue::{CallQueue, Gate};
use super::{Lister, Subscription};
use crate::{
    Feed, ListAnswer, ListKind, ListedProcess, ProcessList, ProcessSource, ProcessUtilization,
    Readings, Signal, TickOutcome, Unknown,
};

/// What the driver would say of one GPU.
#[derive(Default)]
struct Script {
    processes: Vec<(ListKind, ListedProcess)>,
    working: Vec<ProcessUtilization>,
    mps_error: Option<Unknown>,
    /// Of each list, and then of utilization.
    calls: [u32; 4],
}

impl ProcessSource for Arc<Mutex<Script>> {
    fn is_divided(&self) -> bool {
        false
    }

    fn list(&mut self, kind: ListKind, into: &mut Vec<ListedProcess>) -> ListAnswer {
        let mut script = self.lock().unwrap();
        script.calls[kind as usize] += 1;
        let of_kind = script.processes.iter().filter(|(listed_as, _)| *listed_as == kind);
        into.extend(of_kind.map(|&(_, process)| process));
        let error = script.mps_error.filter(|_| kind == ListKind::Mps);
        ListAnswer { calls: 1, result: error.map_or(Ok(()), Err) }
    }

    fn utilization(&mut self, into: &mut Vec<ProcessUtilization>) -> Result<(), Unknown> {
        let mut script = self.lock().unwrap();
        script.calls[3] += 1;
        into.extend(&script.working);
        Ok(())
    }
}

#[derive(Default)]
struct TestGate {
    now: Cell<Duration>,
    is_shut: Cell<bool>,
}

impl Gate for TestGate {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn pass<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        (!self.is_shut.get()).then(call)
    }
}

struct TestGpu {
    script: Arc<Mutex<Script>>,
    subscription: Arc<Subscription>,
    feed: Feed,
    /// Whether its memory use changes in every round, or else in the next.
    is_restless: bool,
    has_changed: bool,
    published: Option<ProcessList>,
}

impl TestGpu {
    fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    fn start_process(&mut self, kind: ListKind, pid: u32) {
        self.script()
            .processes
            .push((kind, ListedProcess { pid, memory_bytes: Some(1), instance: None }));
        self.has_changed = true;
    }

    fn pids(&self) -> Vec<u32> {
        self.published.as_ref().unwrap().processes().iter().map(|process| process.pid).collect()
    }

    fn utilizations(&self) -> Vec<Option<f64>> {
        let processes = self.published.as_ref().unwrap().processes();
        processes.iter().map(|process| process.utilization).collect()
    }
}

struct Rig {
    lister: Lister,
    queue: CallQueue,
    gate: TestGate,
    gpus: Vec<TestGpu>,
}

impl Rig {
    /// Each GPU has run the process 1 for a while.
    fn new(count: u32) -> Self {
        let lister = Lister::default();
        let mut queue = CallQueue::new(count, 0.05);
        let mut gpus = Vec::new();
        for _ in 0..count {
            let script = Arc::<Mutex<Script>>::default();
            let feed = Feed::new(ROUND);
            let subscription = lister.subscribe(Box::new(script.clone()), feed.clone(), Vec::new());
            queue.add(lister.new_gpus.pop().unwrap());
            let mut gpu = TestGpu {
                script,
                subscription,
                feed,
                is_restless: false,
                has_changed: false,
                published: None,
            };
            gpu.start_process(ListKind::Compute, 1);
            gpus.push(gpu);
        }
        let mut rig = Self { lister, queue, gate: TestGate::default(), gpus };
        rig.run_seconds(20);
        rig.take_calls();
        rig
    }

    fn run_round(&mut self) {
        self.gate.now.set(self.gate.now() + ROUND);
        for gpu in &mut self.gpus {
            let memory_has_changed = gpu.has_changed || gpu.is_restless;
            gpu.has_changed = false;
            let outcome =
                TickOutcome { is_alive: true, memory_has_changed, ..TickOutcome::default() };
            self.lister.report(&gpu.subscription, outcome);
        }
        self.queue.serve(&self.gate);
        for gpu in &mut self.gpus {
            if let Some(list) = gpu.feed.take_processes() {
                gpu.published = Some(list);
            }
        }
    }

    fn run_seconds(&mut self, seconds: u32) {
        for _ in 0..2 * seconds {
            self.run_round();
        }
    }

    /// Over all GPUs, since this was last asked.
    fn take_calls(&self) -> [u32; 4] {
        let calls =
            Vec::from_iter(self.gpus.iter().map(|gpu| std::mem::take(&mut gpu.script().calls)));
        [0, 1, 2, 3].map(|call| calls.iter().map(|of_gpu| of_gpu[call]).sum())
    }
}

#[test]
fn a_steady_gpu_takes_the_lock_six_times_in_ten_seconds() {
    let mut rig = Rig::new(1);
    rig.run_seconds(100);
    assert_eq!(rig.take_calls(), [20, 10, 10, 20]);
}

#[test]
fn a_shared_gpu_has_its_utilization_read_every_second() {
    let mut rig = Rig::new(8);
    rig.gpus[0].feed.set_shared(true);
    rig.run_seconds(100);
    assert!((90..=100).contains(&rig.gpus[0].script().calls[3]));
}

#[test]
fn a_new_process_of_any_kind_is_published_in_the_next_round() {
    for kind in ListKind::ALL {
        for count in [1, 8] {
            // At every point of the ten seconds in which the routine calls repeat.
            for seconds in 0..10 {
                let mut rig = Rig::new(count);
                rig.run_seconds(seconds);
                rig.gpus[0].start_process(kind, 2);
                rig.run_round();
                assert_eq!(rig.gpus[0].pids(), [1, 2], "{kind:?} on {count} after {seconds} s");
            }
        }
    }
}

#[test]
fn when_every_gpu_is_shared_and_restless_the_limit_holds_and_new_processes_show_in_time() {
    for count in [1, 8] {
        let mut rig = Rig::new(count);
        for gpu in &mut rig.gpus {
            gpu.is_restless = true;
            gpu.feed.set_shared(true);
        }
        for pid in 2..52 {
            rig.run_round();
            rig.run_seconds(8);
            rig.gpus[0].start_process(ListKind::Compute, pid);
            for _ in 0..3 {
                rig.run_round();
            }
            assert_eq!(rig.gpus[0].pids().last(), Some(&pid));
        }
        // What was saved up before, and what can be borrowed, come on top.
        let calls = rig.take_calls();
        assert!(calls.iter().sum::<u32>() <= count * 500 + 2 * count.max(4), "{calls:?}");
        assert!(!calls.contains(&0));
    }
}

#[test]
fn while_no_call_can_be_made_a_list_stands_only_until_memory_use_changes() {
    let mut rig = Rig::new(2);
    rig.gate.is_shut.set(true);
    rig.gpus[1].start_process(ListKind::Compute, 2);
    rig.run_seconds(60);
    let age = |gpu: &TestGpu| rig.gate.now() - gpu.published.as_ref().unwrap().at();
    assert!(age(&rig.gpus[0]) <= Duration::from_secs(5));
    assert!(age(&rig.gpus[1]) >= Duration::from_secs(60));
    assert_eq!(rig.gpus[0].utilizations(), [None]);
    assert_eq!(rig.take_calls(), [0; 4]);
}

#[test]
fn processes_are_published_only_if_no_list_failed() {
    for (cause, is_published) in [(Unknown::Unsupported, true), (Unknown::Error(999), false)] {
        let mut rig = Rig::new(1);
        rig.gpus[0].script().mps_error = Some(cause);
        rig.run_seconds(10);
        rig.gpus[0].published = None;
        rig.run_seconds(10);
        assert_eq!(rig.gpus[0].published.is_some(), is_published, "{cause}");

        let mut readings = Readings::default();
        rig.gpus[0].feed.take_process_counts(&mut readings);
        assert_eq!(readings.get(Signal::MpsProcesses), Some(Err(cause)));
    }
}

#[test]
fn once_an_mps_client_is_listed_no_process_keeps_its_utilization() {
    let mut rig = Rig::new(1);
    rig.run_seconds(2);
    assert_eq!(rig.gpus[0].utilizations(), [Some(0.0)]);
    rig.gpus[0].start_process(ListKind::Mps, 1);
    rig.run_round();
    assert_eq!(rig.gpus[0].utilizations(), [None]);
}

#[test]
fn work_by_a_process_that_is_not_listed_leaves_every_utilization_unknown() {
    let mut rig = Rig::new(1);
    rig.gpus[0].script().working = vec![ProcessUtilization { pid: 1, ratio: 0.5 }];
    rig.run_seconds(5);
    assert_eq!(rig.gpus[0].utilizations(), [Some(0.5)]);
    rig.gpus[0].script().working.push(ProcessUtilization { pid: 9, ratio: 0.2 });
    rig.run_seconds(5);
    assert_eq!(rig.gpus[0].utilizations(), [None]);
}
