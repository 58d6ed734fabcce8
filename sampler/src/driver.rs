//! What the sampler needs from a GPU vendor's library.
//!
//! A [`Connector`] loads the library and gives a [`Driver`], which opens a [`Device`] for each GPU.
//! The sampler decides what is read, when, and on which thread. Any call into the library may hang,
//! so make each inside [`watch_call`](crate::watch_call), which lets the sampler name it.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use crate::{Clock, FieldReading, GpuInfo, MigInfo, Readings, Signal, SignalSet, Unknown};

/// Why a driver cannot be reached. The operator sees its text, so that should say what to do.
pub type ConnectError = Box<dyn std::error::Error + Send + Sync>;

/// A way to reach a driver. The sampler uses it again after a failure, and after a pause.
pub trait Connector: Debug + Send + Sync {
    /// Loads and starts the library. `interval` is the time between the sampler's ticks.
    fn connect(&self, clock: Clock, interval: Duration) -> Result<Arc<dyn Driver>, ConnectError>;
}

/// A started library. It must shut down once it and all of its devices have been dropped.
pub trait Driver: Send + Sync {
    /// The driver's version, if it tells.
    fn version(&self) -> Option<String>;

    /// How many GPUs it lists now. The sampler connects again when this changes.
    fn gpu_count(&self) -> Result<u32, Unknown>;

    /// Opens a GPU. `index` is less than the count.
    fn open(&self, index: u32) -> Result<OpenedGpu, Unknown>;

    /// The signals to read from its devices.
    fn scope(&self) -> SignalScope {
        SignalScope::ALL
    }

    /// Whether each query costs the driver time. If so, queries are slowed to fit the budget.
    fn has_budget(&self) -> bool {
        true
    }

    /// Whether its devices have a [`ProcessSource`].
    fn has_processes(&self) -> bool {
        false
    }

    /// Whether [`Self::next_event`] is worth a thread.
    fn has_events(&self) -> bool {
        false
    }

    /// Waits for an event on any GPU that has been opened.
    fn next_event(&self, _timeout: Duration) -> Option<DriverEvent> {
        None
    }
}

/// A GPU, or one instance of a divided GPU. Only one thread calls it at a time.
pub trait Device: Send {
    /// The queries in order of preference. Where two offer a signal, the later is the fallback.
    fn queries(&self) -> Vec<Query>;

    /// Makes the query at that position in [`Self::queries`], and records a reading for each wanted
    /// signal, except those that have no value yet. It must not lock or allocate while all is well.
    ///
    /// [`Signal::MemoryUsed`] must fail when the GPU is dead, because the other readings are
    /// believed only while it succeeds.
    fn read(&mut self, query: usize, wanted: SignalSet, output: &mut TickOutput);

    /// Reads those of the [`Fields`](crate::Fields) that this library has. It is called every `period`.
    fn fields(&mut self, _ids: &[u16], _period: Duration) -> Vec<(u16, FieldReading)> {
        Vec::new()
    }

    /// Opens the GPU's instances. It is called whenever a query has found a new layout.
    fn instances(&mut self) -> Result<Vec<OpenedInstance>, Unknown> {
        Ok(Vec::new())
    }

    /// A way to list the GPU's processes, in its present layout, from another thread. It is called
    /// once [`Signal::MigInstances`] has been asked for, so some query must offer that signal.
    fn process_source(&self) -> Option<Box<dyn ProcessSource>> {
        None
    }
}

/// The calls that lock the whole driver. None of them may allocate.
pub trait ProcessSource: Send {
    /// Whether the GPU is divided into instances.
    fn is_divided(&self) -> bool;

    /// Adds one of the driver's lists to `processes`, which has room for
    /// [`ProcessList::CAPACITY`](crate::ProcessList::CAPACITY) entries.
    fn list(&mut self, kind: ListKind, processes: &mut Vec<ListedProcess>) -> ListAnswer;

    /// Adds each process that has worked since the last call to `samples`.
    fn utilization(&mut self, samples: &mut Vec<ProcessUtilization>) -> Result<(), Unknown>;
}

/// A GPU that has just been opened.
pub struct OpenedGpu {
    /// What it is.
    pub info: GpuInfo,
    /// How it is read.
    pub device: Box<dyn Device>,
}

/// An instance that has just been opened.
pub struct OpenedInstance {
    /// What it is.
    pub info: MigInfo,
    /// How it is read.
    pub device: Box<dyn Device>,
}

/// Which signals are read from a device.
#[derive(Clone, Copy, Debug)]
pub struct SignalScope {
    /// These appear in samples.
    pub published: SignalSet,
    /// These are read only to learn that the GPU lives, and when its memory use changes.
    pub hidden: SignalSet,
}

impl SignalScope {
    /// Everything that the device offers.
    pub const ALL: Self = Self { published: SignalSet::ALL, hidden: SignalSet::of(&[]) };

    pub(crate) fn of_instance(self) -> Self {
        Self {
            published: self.published & SignalSet::INSTANCE,
            hidden: self.hidden & SignalSet::INSTANCE,
        }
    }
}

/// Something that the driver reports without being asked.
#[derive(Debug)]
pub enum DriverEvent {
    /// A GPU has had a fault.
    Fault {
        /// The GPU's UUID.
        uuid: Arc<str>,
        /// The vendor's number for the fault, which operators look up.
        code: u32,
    },
    /// A GPU's layout or the recovery that it needs has changed.
    Changed {
        /// The GPU's UUID.
        uuid: Arc<str>,
    },
}

/// One of the driver's lists of processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListKind {
    /// Processes with a compute context.
    Compute,
    /// Processes with a graphics context.
    Graphics,
    /// Clients of a server that runs their work in its own context.
    Mps,
}

impl ListKind {
    /// Every list. A list's position here is `kind as usize`.
    pub const ALL: [Self; 3] = [Self::Compute, Self::Graphics, Self::Mps];

    /// The signal that counts this list.
    pub fn signal(self) -> Signal {
        match self {
            Self::Compute => Signal::ComputeProcesses,
            Self::Graphics => Signal::GraphicsProcesses,
            Self::Mps => Signal::MpsProcesses,
        }
    }
}

/// How the reading of a list of processes went.
#[derive(Clone, Copy, Debug)]
pub struct ListAnswer {
    /// How many times the driver's lock was taken.
    pub calls: u32,
    /// Whether the list is complete.
    pub result: Result<(), Unknown>,
}

/// An entry in one of the driver's lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedProcess {
    /// Its id in our PID namespace.
    pub pid: u32,
    /// The GPU memory that it holds, where the driver tells.
    pub memory_bytes: Option<u64>,
    /// The id of the instance that it runs on.
    pub instance: Option<u32>,
}

/// How hard one process has worked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProcessUtilization {
    /// Its id in our PID namespace.
    pub pid: u32,
    /// Its utilization of the busiest engine, from 0 to 1.
    pub ratio: f64,
}

/// One call to the driver, and the signals that it can answer.
#[derive(Clone, Copy, Debug)]
pub struct Query {
    /// Its name in a table of timings.
    pub name: &'static str,
    /// The signals that it can answer.
    pub signals: SignalSet,
    /// It is made once in this many of its signals' periods.
    pub every: u8,
}

impl Query {
    /// A query that is made at its signals' full rate.
    pub const fn new(name: &'static str, signals: SignalSet) -> Self {
        Self { name, signals, every: 1 }
    }
}

/// What the queries of one tick fill in.
#[derive(Debug, Default)]
pub struct TickOutput {
    /// The answers.
    pub readings: Readings,
    /// A fingerprint of the GPU's instances. When it changes, they are opened again.
    pub layout: Option<u64>,
}
