//! The state of all that the agent reads from, and what reading costs.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::allocation::{AllocationSource, Problem};
use gpuwarden_model::ledger::Backlog;
use gpuwarden_sampler::StuckCall;

/// Which of the two driver libraries something is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriverRole {
    Main,
    /// A second library, for what the main one lacks.
    Supplement,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum DriverState {
    #[default]
    Starting,
    Paused,
    Up {
        version: Option<String>,
        gpus: u32,
    },
    Down {
        reason: String,
    },
}

impl DriverState {
    /// The number of GPUs that the driver lists, while it is up.
    pub(crate) fn listed(&self) -> Option<u32> {
        match self {
            Self::Up { gpus, .. } => Some(*gpus),
            Self::Starting | Self::Paused | Self::Down { .. } => None,
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.listed().is_some()
    }
}

#[derive(Clone, Debug, Default)]
pub struct SourceStates {
    /// Indexed by `DriverRole`.
    pub drivers: [DriverState; 2],
    /// `None` if the log is not read.
    pub kernel_log: Option<Result<(), String>>,
    /// Where allocations come from, and what is wrong there.
    pub scheduler: Option<(AllocationSource, Option<Problem>)>,
    /// Whether the scheduler hides users' jobs from one another.
    pub hides_jobs: bool,
    pub workers: WorkerStates,
    /// Indexed by `DriverRole`.
    pub(crate) stuck_calls: [Vec<StuckCall>; 2],
}

impl SourceStates {
    /// The state of the main driver library.
    pub fn main(&self) -> &DriverState {
        &self.drivers[DriverRole::Main as usize]
    }

    /// The number of GPUs, while the driver is up.
    pub(crate) fn listed(&self) -> Option<u32> {
        self.main().listed()
    }

    pub(crate) fn is_paused(&self) -> bool {
        *self.main() == DriverState::Paused
    }

    /// The overdue calls, those into the main library first.
    pub fn stuck_calls(&self) -> impl Iterator<Item = &StuckCall> {
        self.stuck_calls.iter().flatten()
    }

    pub(crate) fn is_stuck_in(&self, role: DriverRole, call: &StuckCall) -> bool {
        self.stuck_calls[role as usize].contains(call)
    }

    /// The overdue call about the GPU at that index, or with `None` about the whole driver.
    pub(crate) fn stuck_call(&self, index: Option<u32>) -> Option<&StuckCall> {
        self.stuck_calls().find(|call| call.gpu == index)
    }
}

/// The threads that wait on something outside, such as the disk.
#[derive(Clone, Debug, Default)]
pub struct WorkerStates {
    /// By the name that `gpuwarden_source_up` gives each.
    pub states: BTreeMap<&'static str, Result<(), String>>,
    /// `None` if nothing is stored.
    pub backlog: Option<Backlog>,
    pub dropped_log_lines: u64,
}

/// Totals since the agent started.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingCounters {
    pub samples: u64,
    pub samples_dropped: u64,
    /// Readings that were out of range.
    pub discarded: u64,
    /// Indexed by `DriverRole`.
    pub drivers: [SourceCost; 2],
    pub owners: SourceCost,
}

/// What reading from one source has taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct SourceCost {
    pub time: Duration,
    pub errors: u64,
}
