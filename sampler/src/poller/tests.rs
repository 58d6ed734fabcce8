use std::sync::{Arc, Mutex, MutexGuard};

use super::*;
use crate::Clock;
use crate::driver::Query;

const INTERVAL: Duration = Duration::from_millis(100);
const FAILURE: Result<f64, Unknown> = Err(Unknown::Error(999));

/// One query of the scripted GPU.
struct Call {
    signal: Signal,
    answer: Result<f64, Unknown>,
    /// The answer rises by this much in a second.
    per_second: f64,
    delay: Duration,
    count: u32,
}

/// A GPU with a clock of its own.
#[derive(Default)]
struct Script {
    now: Duration,
    calls: Vec<Call>,
}

impl Device for Arc<Mutex<Script>> {
    fn queries(&self) -> Vec<Query> {
        let query = |call: &Call| Query::new("", SignalSet::of(&[call.signal]));
        self.lock().unwrap().calls.iter().map(query).collect()
    }

    fn read(&mut self, query: usize, _: SignalSet, into: &mut TickOutput) {
        let script = &mut *self.lock().unwrap();
        let call = &mut script.calls[query];
        call.count += 1;
        script.now += call.delay;
        call.answer = call.answer.map(|value| value + call.per_second * call.delay.as_secs_f64());
        into.readings.set(call.signal, call.answer);
    }
}

struct Rig {
    script: Arc<Mutex<Script>>,
    poller: Poller,
    feed: Feed,
    allowed: Allowed,
    outcome: TickOutcome,
}

impl Rig {
    fn new(answers: &[(Signal, Result<f64, Unknown>)]) -> Self {
        Self::at_place(answers, 0)
    }

    fn at_place(answers: &[(Signal, Result<f64, Unknown>)], place: u32) -> Self {
        let call = |&(signal, answer): &_| Call {
            signal,
            answer,
            per_second: 0.0,
            delay: Duration::ZERO,
            count: 0,
        };
        let script = Script { calls: answers.iter().map(call).collect(), ..Script::default() };
        let script = Arc::new(Mutex::new(script));
        Self {
            poller: Poller::new(Box::new(script.clone()), SignalScope::ALL, INTERVAL, place),
            script,
            feed: Feed::new(INTERVAL),
            allowed: Allowed::All,
            outcome: TickOutcome::default(),
        }
    }

    fn working(signals: &[Signal]) -> Self {
        Self::new(&Vec::from_iter(signals.iter().map(|&signal| (signal, Ok(1.0)))))
    }

    fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    fn run(&mut self, ticks: u32) -> Result<Vec<Sample>, Unknown> {
        let mut samples = Vec::new();
        for _ in 0..ticks {
            let now = || self.script.lock().unwrap().now;
            self.outcome = self.poller.tick(now, self.allowed, &self.feed)?;
            samples.extend(std::iter::from_fn(|| self.feed.take_sample()));
            self.poller.slow_down(Pressure::to_fit(self.poller.demands(), 0.05));
            let now = &mut self.script().now;
            *now = Clock::next_deadline(*now, INTERVAL);
        }
        Ok(samples)
    }

    fn set_delays(&self, delay: Duration) {
        for call in &mut self.script().calls {
            call.delay = delay;
        }
    }

    /// How often each query has been made since this was last asked.
    fn take_counts(&self) -> Vec<u32> {
        self.script().calls.iter_mut().map(|call| std::mem::take(&mut call.count)).collect()
    }
}

/// ECC, memory use and twenty others.
fn many_signals() -> Vec<Signal> {
    let others = SignalSet::ALL - Tier::Ecc.signals() - Tier::Memory.signals();
    [Signal::EccCorrected, Signal::MemoryUsed].into_iter().chain(others.iter().take(20)).collect()
}

fn has_value(samples: &[Sample]) -> bool {
    samples.iter().any(|sample| sample.readings.iter().any(|(_, reading)| reading.is_ok()))
}

#[test]
fn each_tier_is_read_at_its_own_rate() {
    use Signal::*;
    let mut rig = Rig::working(&[Power, EccCorrected, MemoryUsed, Energy, PowerLimit]);
    rig.run(200).unwrap();
    assert_eq!(rig.take_counts(), [200, 40, 40, 20, 2]);
}

#[test]
fn eight_gpus_make_their_slow_queries_at_eight_times() {
    let second_reading = |place| {
        let samples = Rig::at_place(&[(Signal::Energy, Ok(1.0))], place).run(20).unwrap();
        samples[1].at
    };
    assert_eq!(std::collections::BTreeSet::from_iter((0..8).map(second_reading)).len(), 8);
}

#[test]
fn an_unsupported_query_falls_back_and_is_probed_only_every_ten_seconds() {
    let mut rig =
        Rig::new(&[(Signal::Power, Err(Unknown::Unsupported)), (Signal::Power, Ok(70.0))]);
    let samples = rig.run(100).unwrap();
    assert!(samples.iter().all(|sample| sample.readings.value(Signal::Power) == Some(70.0)));
    assert_eq!(rig.take_counts(), [1, 100]);

    rig.script().calls[0].answer = Ok(80.0);
    assert_eq!(rig.run(1).unwrap()[0].readings.value(Signal::Power), Some(80.0));
    assert_eq!(rig.take_counts(), [1, 0]);
}

#[test]
fn a_failing_query_is_unknown_and_does_not_fall_back() {
    let mut rig = Rig::new(&[(Signal::Power, FAILURE), (Signal::Power, Ok(70.0))]);
    assert_eq!(rig.run(2).unwrap()[1].readings.get(Signal::Power), Some(FAILURE));
    assert_eq!(rig.take_counts(), [2, 0]);
}

#[test]
fn readings_on_either_side_of_a_stall_keep_their_own_times() {
    let mut rig = Rig::working(&[Signal::Power, Signal::Energy]);
    rig.script().calls[1].delay = Duration::from_secs(45);
    let samples = rig.run(1).unwrap();
    let seen: Vec<_> = samples
        .iter()
        .flat_map(|sample| sample.readings.iter().map(|(signal, _)| (sample.at.as_secs(), signal)))
        .collect();
    assert_eq!(seen, [(0, Signal::Power), (45, Signal::Energy)]);
    assert_eq!(samples[1].driver_time, Duration::from_secs(45));
}

#[test]
fn a_lost_gpu_is_not_called_again_in_that_tick() {
    let mut rig = Rig::new(&[(Signal::Power, Err(Unknown::Lost)), (Signal::Energy, Ok(1.0))]);
    assert_eq!(rig.run(1), Err(Unknown::Lost));
    assert_eq!(rig.take_counts(), [1, 0]);
}

#[test]
fn the_pages_values_are_withdrawn_when_the_kernel_stops_answering() {
    let mut rig = Rig::working(&[Signal::MemoryUsed, Signal::Power]);
    rig.run(5).unwrap();
    rig.script().calls[0].answer = FAILURE;
    let samples = rig.run(50).unwrap();
    assert!(!has_value(&samples));
    assert_eq!(samples[0].readings.get(Signal::Power), Some(FAILURE));
    assert_eq!(rig.outcome.failure, Some((Unknown::Error(999), 5 * INTERVAL)));

    rig.script().calls[0].answer = Ok(1.0);
    assert_eq!(rig.run(5).unwrap().last().unwrap().readings.value(Signal::Power), Some(1.0));
}

#[test]
fn the_page_is_trusted_for_one_second_past_a_proof_that_could_not_be_asked_for() {
    let mut rig = Rig::working(&[Signal::MemoryUsed, Signal::Power]);
    rig.run(1).unwrap();
    rig.allowed = Allowed::FastTier;
    let samples = rig.run(50).unwrap();
    assert_eq!(samples.last().unwrap().at, Duration::from_millis(1_500));
    assert_eq!(rig.take_counts()[0], 1);
}

#[test]
fn where_memory_use_cannot_be_read_energy_is_the_proof() {
    for cause in [Unknown::Unsupported, Unknown::Denied] {
        let mut rig = Rig::new(&[
            (Signal::MemoryUsed, Err(cause)),
            (Signal::Power, Ok(70.0)),
            (Signal::Energy, Ok(1.0)),
        ]);
        assert_eq!(rig.run(30).unwrap().len(), 30);
        rig.script().calls[2].answer = FAILURE;
        rig.run(20).unwrap();
        assert!(!has_value(&rig.run(30).unwrap()), "{cause}");
    }
}

#[test]
fn a_slow_driver_stretches_all_but_ecc_and_memory_until_it_recovers() {
    use Signal::*;
    let mut rig = Rig::working(&[MemoryUsed, EccCorrected, Utilization, Power, Temperature]);
    rig.set_delays(Duration::from_millis(5));
    rig.run(100).unwrap();
    rig.take_counts();
    let samples = rig.run(600).unwrap();
    assert_eq!(rig.take_counts(), [120, 120, 150, 150, 60]);
    assert_eq!(samples[0].pace.period(Power), 4 * INTERVAL);

    rig.set_delays(Duration::ZERO);
    assert!(!rig.run(10).unwrap().last().unwrap().pace.is_stretched());
}

#[test]
fn however_slow_the_calls_three_rises_of_ecc_are_read_within_ten_calls_time() {
    let signals = many_signals();
    for milliseconds in [500, 1_500, 5_000] {
        // The storm begins at every point of the cycle in turn.
        for ticks_before in 60..80 {
            let call = Duration::from_millis(milliseconds);
            let mut rig = Rig::working(&signals);
            rig.set_delays(call);
            rig.run(ticks_before).unwrap();
            rig.script().calls[0].per_second = 17_700.0;
            let began = rig.script().now;
            let samples = rig.run(30).unwrap();
            let mut rises =
                samples.iter().filter(|sample| sample.readings.get(Signal::EccCorrected).is_some());
            let took = rises.nth(2).unwrap().at - began;
            assert!(took <= 9 * call, "{took:?} with calls of {call:?}");
        }
    }
}

#[test]
fn however_slow_the_calls_every_query_has_its_turn() {
    let mut rig = Rig::working(&many_signals());
    rig.set_delays(Duration::from_secs(5));
    rig.run(100).unwrap();
    rig.take_counts();
    rig.run(200).unwrap();
    assert!(!rig.take_counts().contains(&0));
}

#[test]
fn one_long_call_slows_nothing() {
    let mut rig = Rig::working(&[Signal::Power]);
    rig.set_delays(Duration::from_secs(45));
    rig.run(1).unwrap();
    rig.set_delays(Duration::ZERO);
    assert_eq!(rig.run(10).unwrap().len(), 10);
}

#[test]
fn a_flood_of_rechecks_reads_the_slowest_tier_every_two_seconds() {
    let mut rig = Rig::working(&[Signal::RemapFailed]);
    for _ in 0..99 {
        rig.feed.recheck();
        rig.run(1).unwrap();
    }
    assert_eq!(rig.take_counts(), [5]);
}
