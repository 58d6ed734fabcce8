//! One tick of one GPU or MIG instance: makes the queries that are due, and publishes a sample.
//!
//! Nothing here takes a lock or allocates after `Poller::new`.

mod ecc_watch;
mod liveness;
mod step;

use std::time::Duration;

use self::ecc_watch::EccWatch;
use self::liveness::Liveness;
use self::step::Step;
use crate::budget::{Demand, Pressure};
use crate::driver::{Device, SignalScope, TickOutput};
use crate::pace::MAX_SECONDS_BETWEEN_LISTS;
use crate::signal::{Signal, SignalSet, Tier};
use crate::{Feed, Pace, Readings, Sample, Unknown};

/// A tick ends once it has lasted this long, and the next goes on where it stopped. So what was
/// read before a stall is not taken for fresh, and ECC never waits behind a row of slow calls.
const MAX_TICK: Duration = Duration::from_millis(250);

/// However many faults ask for it, the slowest tier is read no more often than this.
const MIN_RECHECK: Duration = Duration::from_secs(2);

/// Support changes with the MIG and ECC modes, so unsupported queries are tried again this often.
const PROBE_PERIOD: Duration = Duration::from_secs(10);
const STRETCHED_PROBE_PERIOD: Duration = Duration::from_secs(60);

/// Which queries a tick may make.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Allowed {
    /// Every query that is due.
    All,
    /// The driver-wide lock is taken, so the others wait for the next tick.
    FastTier,
}

/// What a tick has learned about its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TickOutcome {
    /// Whether the kernel has lately answered. If not, no value was published.
    pub is_alive: bool,
    /// Why it has not, and since when.
    pub failure: Option<(Unknown, Duration)>,
    /// Whether a signal that had a value has lost it.
    pub has_lost_a_signal: bool,
    /// Whether a process may have come or gone.
    pub memory_has_changed: bool,
}

/// How the steps of one tick went.
struct StepsRun {
    /// When the last step that did not stall ended.
    ended: Duration,
    stalled_step: Option<StalledStep>,
    memory_has_changed: bool,
}

/// The step during which a tick ran out of time.
#[derive(Clone, Copy)]
struct StalledStep {
    place: usize,
    ended: Duration,
}

/// Reads one device on the caller's thread. A [`Sampler`](crate::Sampler) has one for each device.
pub struct Poller {
    pub(crate) device: Box<dyn Device>,
    /// The vital steps, the fast tier's, and then the slow tiers'.
    steps: Vec<Step>,
    vital_steps: usize,
    first_slow_step: usize,
    /// No slow step is due before this. Most ticks need not look at them.
    slow_steps_due_at: Duration,
    /// The step with which the others begin in the next tick.
    resume_at: usize,
    probed_at: Duration,
    hidden: SignalSet,
    pace: Pace,
    /// The signals that had a value when last read.
    working: SignalSet,
    has_served_values: bool,
    memory_used: Option<f64>,
    liveness: Liveness,
    ecc_watch: EccWatch,
    output: TickOutput,
}

impl Poller {
    /// `place` tells this GPU from the others on the node, whose slow queries come at other times.
    pub fn new(
        device: Box<dyn Device>,
        scope: SignalScope,
        interval: Duration,
        place: u32,
    ) -> Self {
        let signals = scope.published | scope.hidden;
        let steps = Step::plan(&device.queries(), signals, interval, place);
        let vital_steps = steps.iter().filter(|step| step.is_vital()).count();
        let first_slow_step = steps.iter().filter(|step| !step.tier.is_slow()).count();
        let reads_memory = steps.iter().any(|step| step.signals.contains(Signal::MemoryUsed));
        let mut poller = Self {
            device,
            steps,
            vital_steps,
            first_slow_step,
            slow_steps_due_at: Duration::ZERO,
            resume_at: vital_steps,
            probed_at: Duration::ZERO,
            hidden: scope.hidden,
            pace: Pace::every(interval),
            working: SignalSet::default(),
            has_served_values: false,
            memory_used: None,
            liveness: if reads_memory { Liveness::unproven() } else { Liveness::assumed() },
            ecc_watch: EccWatch::default(),
            output: TickOutput::default(),
        };
        poller.slow_down(Pressure::default());
        poller
    }

    /// Reads what is due into `feed`. Fails when the GPU or its driver has gone.
    pub fn tick(
        &mut self,
        now: impl Fn() -> Duration,
        allowed: Allowed,
        feed: &Feed,
    ) -> Result<TickOutcome, Unknown> {
        let began = now();
        self.probe_if_due(began, feed);
        let worked = self.working;
        let run = self.run_due_steps(began, &now, allowed, feed)?;

        let is_alive = self.liveness.is_proven(began);
        if is_alive {
            self.publish_run(began, &run, feed);
        } else {
            self.withdraw(worked, began, feed);
        }
        Ok(TickOutcome {
            is_alive,
            failure: if is_alive { None } else { self.liveness.failure() },
            has_lost_a_signal: !(worked - self.working).is_empty(),
            memory_has_changed: run.memory_has_changed,
        })
    }

    fn run_due_steps(
        &mut self,
        began: Duration,
        now: impl Fn() -> Duration,
        allowed: Allowed,
        feed: &Feed,
    ) -> Result<StepsRun, Unknown> {
        let mut memory_has_changed = false;
        let mut step_began = began;
        let mut stalled_step = None;

        let has_slow_steps = began >= self.slow_steps_due_at;
        let count = if has_slow_steps { self.steps.len() } else { self.first_slow_step };
        let others = (self.resume_at..count).chain(self.vital_steps..self.resume_at.min(count));
        for place in (0..self.vital_steps).chain(others) {
            if !self.is_due(&self.steps[place], began, allowed) {
                continue;
            }
            let ended = self.read(place, step_began, &now, feed)?;
            if self.steps[place].tier == Tier::Memory {
                memory_has_changed = self.note_memory_use();
            }
            if ended - began > MAX_TICK {
                stalled_step = Some(StalledStep { place, ended });
                break;
            }
            step_began = ended;
        }

        self.resume_at = match stalled_step {
            Some(StalledStep { place, .. }) if place >= self.vital_steps => place + 1,
            Some(_) => self.resume_at,
            None => self.vital_steps,
        };
        if has_slow_steps {
            self.find_slow_deadline();
        }
        Ok(StepsRun { ended: step_began, stalled_step, memory_has_changed })
    }

    /// A stalled step's readings are later than the others, so they get a sample of their own.
    fn publish_run(&mut self, began: Duration, run: &StepsRun, feed: &Feed) {
        self.has_served_values = true;
        let late = run.stalled_step.map(|stalled| self.steps[stalled.place].signals);
        let mut readings = self.output.readings.take_except(late.unwrap_or_default());
        let listing_time = feed.take_process_counts(&mut readings);
        self.publish(began, readings, run.ended - began + listing_time, feed);

        if let Some(stalled) = run.stalled_step {
            let readings = self.output.readings.take_except(SignalSet::default());
            self.publish(stalled.ended, readings, stalled.ended - run.ended, feed);
        }
    }

    fn find_slow_deadline(&mut self) {
        let deadlines = self.steps[self.first_slow_step..].iter().map(|step| step.due_at);
        self.slow_steps_due_at = deadlines.min().unwrap_or(Duration::MAX);
    }

    fn is_due(&self, step: &Step, now: Duration, allowed: Allowed) -> bool {
        if step.due_at > now || (allowed == Allowed::FastTier && step.tier != Tier::EveryTick) {
            return false;
        }
        if step.tier == Tier::Memory || !self.liveness.relies_on_memory() {
            return true;
        }
        let is_only_a_proof = (step.signals - self.hidden).is_empty();
        self.liveness.is_proven(now) && !is_only_a_proof
    }

    /// Makes one step's queries, and returns the time at which they ended.
    fn read(
        &mut self,
        place: usize,
        began: Duration,
        now: impl Fn() -> Duration,
        feed: &Feed,
    ) -> Result<Duration, Unknown> {
        let step = &mut self.steps[place];
        let mut open = step.signals;
        let mut ended = began;
        for attempt in &mut step.attempts {
            let wanted = (attempt.signals & open) - attempt.unsupported;
            if wanted.is_empty() {
                continue;
            }
            self.output.readings.remove(wanted);
            self.device.read(attempt.query, wanted, &mut self.output);
            let call_began = ended;
            ended = now();
            for signal in wanted.iter() {
                feed.record_call(signal, ended - call_began);
                let Some(reading) = self.output.readings.get(signal) else { continue };
                self.working.remove(signal);
                match reading {
                    Ok(_) => self.working.insert(signal),
                    Err(cause) if cause.ends_sampling() => return Err(cause),
                    Err(Unknown::Unsupported) => attempt.unsupported.insert(signal),
                    Err(_) => {}
                }
            }
            // An unsupported signal stays open for a later query, which is thereby its fallback.
            open = open - (wanted - attempt.unsupported);
            if open.is_empty() {
                break;
            }
        }

        step.finish(began, ended);
        self.liveness.observe(step.signals, &self.output.readings, ended, step.due_at);
        if step.tier == Tier::Ecc
            && let Some(errors) = self.output.readings.value(Signal::EccCorrected)
        {
            self.ecc_watch.observe(ended, errors);
            if self.ecc_watch.wants_follow_up() {
                step.due_at = step.due_at.min(began + step.full_rate_period());
            }
        }
        Ok(ended)
    }

    /// Tells whether it has changed. Where it cannot be read, it always may have.
    fn note_memory_use(&mut self) -> bool {
        let before = self.memory_used;
        self.memory_used = self.output.readings.value(Signal::MemoryUsed);
        self.memory_used.is_none() || self.memory_used != before
    }

    fn publish(&self, at: Duration, mut readings: Readings, driver_time: Duration, feed: &Feed) {
        readings.remove(self.hidden);
        if !readings.is_empty() {
            feed.push(Sample { at, readings, driver_time, pace: self.pace });
        }
    }

    /// Discards what was read with no proof of life. If the proof has failed, the latest values are
    /// replaced by its error, so that none is served while it waits to go stale.
    fn withdraw(&mut self, worked: SignalSet, at: Duration, feed: &Feed) {
        self.output.readings.remove(SignalSet::ALL);
        if let Some((cause, _)) = self.liveness.failure()
            && self.has_served_values
        {
            self.has_served_values = false;
            let mut readings = Readings::default();
            readings.fail(worked - Tier::TenSeconds.signals(), cause);
            self.publish(at, readings, Duration::ZERO, feed);
        }
    }

    /// Has the unsupported queries tried again, and after a fault the slowest tier too.
    fn probe_if_due(&mut self, now: Duration, feed: &Feed) {
        let may_recheck = now >= self.probed_at + MIN_RECHECK;
        let is_recheck = if may_recheck { feed.take_recheck() } else { false };
        let period = if self.pace.is_stretched() { STRETCHED_PROBE_PERIOD } else { PROBE_PERIOD };
        if !is_recheck && now < self.probed_at + period {
            return;
        }
        self.probed_at = now;
        for step in &mut self.steps {
            for attempt in &mut step.attempts {
                attempt.unsupported = SignalSet::default();
            }
            if is_recheck && step.tier == Tier::TenSeconds {
                step.due_at = now;
            }
        }
        self.find_slow_deadline();
    }

    /// The MIG layout's fingerprint, once after each time that it was read.
    pub(crate) fn take_layout(&mut self) -> Option<u64> {
        self.output.layout.take()
    }

    /// Whether the signal has been asked for, whatever the answer was.
    pub(crate) fn has_read(&self, signal: Signal) -> bool {
        self.steps.iter().any(|step| step.signals.contains(signal) && step.read_at.is_some())
    }

    pub(crate) fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        self.steps.iter().map(Step::demand)
    }

    pub(crate) fn is_stretched(&self) -> bool {
        self.pace.is_stretched()
    }

    /// `pressure` is that on the whole GPU, with its MIG instances.
    pub(crate) fn slow_down(&mut self, pressure: Pressure) {
        for step in &mut self.steps {
            step.slow_down(pressure);
            self.pace.set_multiple(step.signals, step.multiple());
        }
        self.find_slow_deadline();
        self.pace.set_multiple(SignalSet::LISTED, MAX_SECONDS_BETWEEN_LISTS);
        self.pace.set_stretched(self.steps.iter().any(Step::is_slowed));
    }
}

#[cfg(test)]
mod tests;
