//! Where samples come from, and what the sampler needs of such a place.

#[allow(unsafe_code)]
mod dcgm;
mod library;
#[allow(unsafe_code)]
mod nvml;
pub(crate) mod sim;
pub(crate) mod trace;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::nvml::is_in_nvml;
use crate::fields::FieldReading;
use crate::poller::Scope;
use crate::signal::{Signal, SignalSet};
use crate::{Clock, GpuInfo, MigInfo, Notice, Options, Readings, Unknown};

/// A live source of samples.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// NVIDIA's driver, through `libnvidia-ml.so.1` on the ordinary library path.
    Nvml,
    /// NVIDIA's driver, through the library at this path.
    NvmlAt(PathBuf),
    /// DCGM, through `libdcgm.so.4` or `libdcgm.so.3` on the ordinary library path.
    Dcgm(DcgmOptions),
    /// A simulated node with eight H100s.
    Sim,
}

/// How DCGM is used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DcgmOptions {
    /// `HOST[:PORT]`, or the path of a socket. With none, DCGM runs inside this process.
    pub host_engine: Option<String>,
    /// Read the profiling counters of GPUs before Hopper too, which locks out profilers.
    pub profiling: bool,
}

impl Source {
    /// The error says what failed and what to do about it.
    pub(crate) fn connect(
        &self,
        options: &Options,
        clock: Clock,
    ) -> Result<Arc<dyn Driver>, String> {
        Ok(match self {
            Self::Nvml => Arc::new(nvml::Nvml::connect(None, options)?),
            Self::NvmlAt(path) => Arc::new(nvml::Nvml::connect(Some(path), options)?),
            Self::Dcgm(dcgm) => Arc::new(dcgm::Dcgm::connect(dcgm, options)?),
            Self::Sim => Arc::new(sim::Node(clock)),
        })
    }

    /// The signals to read.
    pub(crate) fn scope(&self, options: &Options) -> Scope {
        match self {
            _ if !options.supplement => Scope::ALL,
            Self::Dcgm(_) => Scope {
                published: SignalSet::PROFILING | SignalSet::LAYOUT,
                hidden: SignalSet::default(),
            },
            Self::Nvml | Self::NvmlAt(_) | Self::Sim => Scope {
                published: SignalSet::LISTED
                    | SignalSet::LAYOUT
                    | SignalSet::NVLINK_ERRORS.and(&[Signal::Nvlinks, Signal::NvlinksUp]),
                hidden: SignalSet::of(&[Signal::MemoryUsed, Signal::MemoryTotal, Signal::Energy]),
            },
        }
    }

    /// DCGM answers from its cache, so asking less often would spare the driver nothing.
    pub(crate) fn has_budget(&self) -> bool {
        matches!(self, Self::Nvml | Self::NvmlAt(_))
    }
}

pub(crate) type Opened = (GpuInfo, Box<dyn Gpu>);
pub(crate) type Instance = (MigInfo, Box<dyn Gpu>);

pub(crate) trait Driver: Send + Sync {
    fn version(&self) -> Option<String>;
    fn gpu_count(&self) -> Result<u32, Unknown>;
    fn open(self: Arc<Self>, index: u32) -> Result<Opened, Unknown>;

    fn has_processes(&self) -> bool {
        false
    }

    fn has_events(&self) -> bool {
        false
    }

    /// Waits for an event on any GPU that has been opened.
    fn next_event(&self, _patience: Duration) -> Option<Notice> {
        None
    }
}

pub(crate) trait Gpu: Send {
    /// In order of preference: where two offer a signal, the later is the fallback.
    fn queries(&self) -> Vec<Query>;

    /// Makes the query at that place in `queries`, and records a reading for each wanted signal
    /// but those that have no value yet. Must not lock or allocate while all is well.
    fn read(&mut self, query: usize, wanted: SignalSet, into: &mut Harvest);

    /// Reads those of DCGM's fields that are this source's to read. It is called every `period`.
    fn fields(&mut self, _ids: &[u16], _period: Duration) -> Vec<(u16, FieldReading)> {
        Vec::new()
    }

    /// Opens the MIG instances. Called whenever a query has found a new layout.
    fn instances(&mut self) -> Result<Vec<Instance>, Unknown> {
        Ok(Vec::new())
    }

    /// A way to list the processes of the board in its present MIG layout, on another thread.
    fn process_source(&self) -> Option<Box<dyn ProcessSource>> {
        None
    }
}

/// The calls that lock the whole driver. Neither may allocate.
pub(crate) trait ProcessSource: Send {
    /// Whether the board is in MIG mode.
    fn is_divided(&self) -> bool;

    /// Adds one of the driver's lists to `into`. Returns the number of calls that it made, too.
    fn list(&mut self, kind: ListKind, into: &mut Vec<Listed>) -> (u32, Result<(), Unknown>);

    /// Adds the pid and the utilization of each process that has worked since the last call.
    fn utilization(&mut self, into: &mut Vec<(u32, f64)>) -> Result<(), Unknown>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ListKind {
    Compute,
    Graphics,
    Mps,
}

impl ListKind {
    pub(crate) const ALL: [Self; 3] = [Self::Compute, Self::Graphics, Self::Mps];

    /// The signal that counts this list.
    pub(crate) fn signal(self) -> Signal {
        match self {
            Self::Compute => Signal::ComputeProcesses,
            Self::Graphics => Signal::GraphicsProcesses,
            Self::Mps => Signal::MpsProcesses,
        }
    }
}

/// An entry in one of the driver's lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listed {
    pub(crate) pid: u32,
    pub(crate) memory_bytes: Option<u64>,
    /// The id of its MIG instance.
    pub(crate) instance: Option<u32>,
}

/// One call to the driver, and the signals that it can answer.
#[derive(Clone, Copy)]
pub(crate) struct Query {
    #[cfg_attr(not(feature = "internals"), expect(dead_code))]
    pub(crate) name: &'static str,
    pub(crate) signals: SignalSet,
    /// It is made once in this many of its tier's periods.
    pub(crate) every: u8,
}

impl Query {
    pub(crate) const fn new(name: &'static str, signals: SignalSet) -> Self {
        Self { name, signals, every: 1 }
    }
}

/// What the queries of one tick fill in.
#[derive(Default)]
pub(crate) struct Harvest {
    pub(crate) readings: Readings,
    /// A fingerprint of the MIG instances.
    pub(crate) layout: Option<u64>,
}
