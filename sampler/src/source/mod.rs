//! Where samples come from, and what the sampler needs of such a place.

#[allow(unsafe_code)]
mod nvml;
pub(crate) mod sim;
pub(crate) mod trace;

use std::path::PathBuf;
use std::sync::Arc;

use crate::signal::SignalSet;
use crate::{Clock, GpuInfo, ProcessList, Readings, Unknown};

/// A live source of samples.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// NVIDIA's driver, through `libnvidia-ml.so.1` on the ordinary library path.
    Nvml,
    /// NVIDIA's driver, through the library at this path.
    NvmlAt(PathBuf),
    /// A simulated node with eight H100s.
    Sim,
}

impl Source {
    /// The error says what failed and what to do about it.
    pub(crate) fn connect(&self, clock: Clock) -> Result<Arc<dyn Driver>, String> {
        Ok(match self {
            Self::Nvml => Arc::new(nvml::Nvml::connect(None)?),
            Self::NvmlAt(path) => Arc::new(nvml::Nvml::connect(Some(path))?),
            Self::Sim => Arc::new(sim::Node(clock)),
        })
    }
}

pub(crate) type Opened = (GpuInfo, Box<dyn Gpu>);

pub(crate) trait Driver: Send + Sync {
    fn version(&self) -> Option<String>;
    fn gpu_count(&self) -> Result<u32, Unknown>;
    fn open(self: Arc<Self>, index: u32) -> Result<Opened, Unknown>;
}

pub(crate) trait Gpu {
    /// In order of preference: where two offer a signal, the later is the fallback.
    fn queries(&self) -> Vec<Query>;

    /// Makes the query at that place in `queries`, and records a reading for each wanted signal.
    /// Must not lock or allocate.
    fn read(&mut self, query: usize, wanted: SignalSet, into: &mut Harvest);
}

/// One call to the driver, and the signals that it can answer.
#[derive(Clone, Copy)]
pub(crate) struct Query {
    #[cfg_attr(not(feature = "internals"), expect(dead_code))]
    pub(crate) name: &'static str,
    pub(crate) signals: SignalSet,
}

/// What the queries of one tick fill in.
#[derive(Default)]
pub(crate) struct Harvest {
    pub(crate) readings: Readings,
    pub(crate) processes: ProcessList,
}
