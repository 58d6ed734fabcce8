//! Whether the kernel has lately answered for a GPU.
//!
//! A recent library reads utilization, power, ECC counts, temperatures and clocks from a page
//! that it shares with the GPU. Those calls go on succeeding, with old values, when the GPU is dead.
//! The call for memory use enters the kernel, so it is the proof that the others still mean anything.

use std::time::Duration;

use crate::signal::SignalSet;
use crate::{Readings, Signal, Unknown};

/// How long a proof stands after the next one was due.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Liveness {
    proven_until: Option<Duration>,
    has_memory_reading: bool,
    /// Why the proof has been failing, and since when.
    failure: Option<(Unknown, Duration)>,
}

impl Liveness {
    pub(super) fn unproven() -> Self {
        Self { proven_until: None, has_memory_reading: true, failure: None }
    }

    /// For a supplement that reads no memory use. The main source says whether the GPU lives.
    pub(super) fn assumed() -> Self {
        Self { proven_until: Some(Duration::MAX), has_memory_reading: false, failure: None }
    }

    /// Takes in the `signals` that were read at `now` and are next due at `due_at`.
    pub(super) fn observe(
        &mut self,
        signals: SignalSet,
        readings: &Readings,
        now: Duration,
        due_at: Duration,
    ) {
        if signals.contains(Signal::MemoryUsed) {
            self.observe_memory(readings.get(Signal::MemoryUsed), now, due_at);
        }
        if self.has_memory_reading {
            return;
        }
        for reading in
            (signals & SignalSet::OTHER_PROOFS).iter().filter_map(|signal| readings.get(signal))
        {
            match reading {
                Ok(_) => self.prove(due_at),
                Err(Unknown::Unsupported) => {}
                Err(cause) => self.note_failure(cause, now),
            }
        }
    }

    fn observe_memory(
        &mut self,
        reading: Option<Result<f64, Unknown>>,
        now: Duration,
        due_at: Duration,
    ) {
        let Some(reading) = reading else { return };
        let had_memory_reading = self.has_memory_reading;
        self.has_memory_reading = !matches!(reading, Err(Unknown::Unsupported | Unknown::Denied));
        match reading {
            // An absurd value is still an answer.
            Ok(_) | Err(Unknown::OutOfRange) => self.prove(due_at),
            // All else may have been taken away too, so another proof must come first.
            Err(Unknown::Unsupported | Unknown::Denied) if had_memory_reading => {
                self.proven_until = None;
            }
            Err(Unknown::Unsupported | Unknown::Denied) => {}
            Err(cause) => {
                self.proven_until = None;
                self.note_failure(cause, now);
            }
        }
    }

    fn prove(&mut self, due_at: Duration) {
        self.proven_until = self.proven_until.max(Some(due_at + GRACE));
        self.failure = None;
    }

    fn note_failure(&mut self, cause: Unknown, now: Duration) {
        let since = self.failure.map_or(now, |(_, since)| since);
        self.failure = Some((cause, since));
    }

    pub(super) fn is_proven(&self, now: Duration) -> bool {
        self.proven_until >= Some(now)
    }

    pub(super) fn relies_on_memory(&self) -> bool {
        self.has_memory_reading
    }

    /// Why the proof has been failing, and since when.
    pub(super) fn failure(&self) -> Option<(Unknown, Duration)> {
        self.failure
    }
}
