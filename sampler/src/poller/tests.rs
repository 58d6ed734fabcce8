use std::sync::{Arc, Mutex};

use super::*;

const INTERVAL: Duration = Duration::from_millis(100);

/// Answers query `n` with `answers[n]`, after `delays[n]` on its own clock.
#[derive(Default)]
struct Script {
    now: Duration,
    answers: Vec<(Signal, Result<f64, Unknown>)>,
    delays: [Duration; 4],
    calls: [u32; 4],
}

impl Gpu for Arc<Mutex<Script>> {
    fn queries(&self) -> Vec<Query> {
        let query =
            |&(signal, _): &(Signal, _)| Query { name: "", signals: SignalSet::of(&[signal]) };
        self.lock().unwrap().answers.iter().map(query).collect()
    }

    fn read(&mut self, query: usize, _: SignalSet, into: &mut Harvest) {
        let script = &mut *self.lock().unwrap();
        script.calls[query] += 1;
        script.now += script.delays[query];
        into.readings.set(script.answers[query].0, script.answers[query].1);
    }
}

struct Rig(Arc<Mutex<Script>>, Poller, Feed);

impl Rig {
    fn new(answers: &[(Signal, Result<f64, Unknown>)]) -> Self {
        let script = Arc::new(Mutex::new(Script { answers: answers.into(), ..Script::default() }));
        Self(
            script.clone(),
            Poller::new(Box::new(script), SignalSet::ALL, INTERVAL),
            Feed::new(INTERVAL),
        )
    }

    fn run(&mut self, ticks: u32) -> Result<Vec<Sample>, Unknown> {
        let mut samples = Vec::new();
        for _ in 0..ticks {
            self.1.tick(|| self.0.lock().unwrap().now, &self.2)?;
            samples.extend(std::iter::from_fn(|| self.2.take_sample()));
            self.1.fit(self.1.load(), 0.05);
            let now = &mut self.0.lock().unwrap().now;
            *now = Clock::next_deadline(*now, INTERVAL);
        }
        Ok(samples)
    }

    fn calls(&self) -> [u32; 4] {
        self.0.lock().unwrap().calls
    }
}

#[test]
fn each_tier_is_read_at_its_own_rate() {
    let signals = [Signal::Power, Signal::EccCorrected, Signal::Temperature, Signal::PowerLimit];
    let mut rig = Rig::new(&signals.map(|signal| (signal, Ok(1.0))));
    rig.run(200).unwrap();
    assert_eq!(rig.calls(), [200, 40, 20, 2]);
}

#[test]
fn an_unsupported_query_falls_back_and_is_probed_only_with_the_slowest_tier() {
    let mut rig =
        Rig::new(&[(Signal::Power, Err(Unknown::Unsupported)), (Signal::Power, Ok(70.0))]);
    let samples = rig.run(100).unwrap();
    assert!(samples.iter().all(|sample| sample.readings.value(Signal::Power) == Some(70.0)));
    assert_eq!(rig.calls(), [1, 100, 0, 0]);

    rig.0.lock().unwrap().answers[0].1 = Ok(80.0);
    assert_eq!(rig.run(1).unwrap()[0].readings.value(Signal::Power), Some(80.0));
    assert_eq!(rig.calls(), [2, 100, 0, 0]);
}

#[test]
fn a_failing_query_is_unknown_and_does_not_fall_back() {
    let mut rig = Rig::new(&[(Signal::Power, Err(Unknown::Error(999))), (Signal::Power, Ok(70.0))]);
    assert_eq!(rig.run(2).unwrap()[1].readings.get(Signal::Power), Some(Err(Unknown::Error(999))));
    assert_eq!(rig.calls(), [2, 0, 0, 0]);
}

#[test]
fn readings_on_either_side_of_a_stall_keep_their_own_times() {
    let mut rig = Rig::new(&[(Signal::Power, Ok(70.0)), (Signal::EccCorrected, Ok(5.0))]);
    rig.0.lock().unwrap().delays[1] = Duration::from_secs(45);
    let samples = rig.run(1).unwrap();
    let seen: Vec<_> = samples
        .iter()
        .flat_map(|sample| sample.readings.iter().map(|(signal, _)| (sample.at.as_secs(), signal)))
        .collect();
    assert_eq!(seen, [(0, Signal::Power), (45, Signal::EccCorrected)]);
    assert_eq!(samples[1].driver_time, Duration::from_secs(45));
}

#[test]
fn a_lost_gpu_is_not_called_again_in_that_tick() {
    let mut rig = Rig::new(&[(Signal::Power, Err(Unknown::Lost)), (Signal::Energy, Ok(1.0))]);
    assert_eq!(rig.run(1), Err(Unknown::Lost));
    assert_eq!(rig.calls(), [1, 0, 0, 0]);
}

#[test]
fn processes_are_published_only_if_no_list_failed() {
    for (cause, published) in
        [(Unknown::Unsupported, true), (Unknown::OutOfRange, false), (Unknown::Error(999), false)]
    {
        let mut rig =
            Rig::new(&[(Signal::ComputeProcesses, Ok(1.0)), (Signal::MpsProcesses, Err(cause))]);
        rig.run(1).unwrap();
        assert_eq!(rig.2.take_processes().is_some(), published, "{cause}");
    }
}

#[test]
fn a_slow_driver_stretches_all_but_ecc_until_it_recovers() {
    let signals = [Signal::Utilization, Signal::Power, Signal::EccCorrected, Signal::Temperature];
    let mut rig = Rig::new(&signals.map(|signal| (signal, Ok(1.0))));
    rig.0.lock().unwrap().delays = [Duration::from_millis(5); 4];
    rig.run(100).unwrap();
    rig.0.lock().unwrap().calls = [0; 4];
    let samples = rig.run(600).unwrap();
    assert_eq!(rig.calls(), [200, 200, 120, 20]);
    assert_eq!(samples[0].pace.period(Signal::Power), 3 * INTERVAL);

    rig.0.lock().unwrap().delays = [Duration::ZERO; 4];
    assert_eq!(rig.run(10).unwrap().last().unwrap().pace, Pace::every(INTERVAL));
}

#[test]
fn one_long_call_slows_nothing() {
    let mut rig = Rig::new(&[(Signal::Power, Ok(70.0))]);
    rig.0.lock().unwrap().delays[0] = Duration::from_secs(45);
    rig.run(1).unwrap();
    rig.0.lock().unwrap().delays[0] = Duration::ZERO;
    assert_eq!(rig.run(10).unwrap().len(), 10);
}

#[test]
fn a_flood_of_rechecks_reads_the_slowest_tier_every_two_seconds() {
    let mut rig = Rig::new(&[(Signal::RemapFailed, Ok(0.0))]);
    for _ in 0..99 {
        rig.2.recheck();
        rig.run(1).unwrap();
    }
    assert_eq!(rig.calls()[0], 5);
}
