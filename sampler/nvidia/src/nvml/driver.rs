//! Starts NVML, and opens its GPUs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{
    Clock, ConnectError, Connector, Driver, DriverEvent, OpenedGpu, Signal, SignalScope, SignalSet,
    Unknown,
};

use super::events::EventSet;
use super::handle::GpuHandle;
use super::identity;
use super::library::Library;
use super::state::NvmlDevice;

/// Reaches NVIDIA's driver through NVML.
#[derive(Clone, Debug, Default)]
pub struct NvmlConnector {
    /// The library's file. By default, `libnvidia-ml.so.1` is looked for on the library path.
    pub library: Option<PathBuf>,
    /// Trees whose usual folders are searched for the library too, such as a driver container's.
    pub driver_roots: Vec<PathBuf>,
    /// Read only what DCGM lacks: processes, events and NVLinks.
    pub is_supplement: bool,
}

impl Connector for NvmlConnector {
    fn connect(&self, _: Clock, _: Duration) -> Result<Arc<dyn Driver>, ConnectError> {
        let library =
            Library::start(self.library.as_deref(), &self.driver_roots, self.is_supplement)?;
        let library = Arc::new(library);
        Ok(Arc::new(NvmlDriver { events: EventSet::create(&library), library }))
    }
}

struct NvmlDriver {
    library: Arc<Library>,
    events: Option<EventSet>,
}

impl Driver for NvmlDriver {
    fn version(&self) -> Option<String> {
        self.library.driver_version.clone()
    }

    fn gpu_count(&self) -> Result<u32, Unknown> {
        self.library.gpu_count()
    }

    fn open(&self, index: u32) -> Result<OpenedGpu, Unknown> {
        let handle = GpuHandle::by_index(&self.library, index)?;
        let info = identity::identify(&handle, index)?;
        let architecture = identity::architecture(&handle)?;
        if let Some(events) = &self.events {
            events.register(&handle, &info.uuid);
        }
        Ok(OpenedGpu { info, device: Box::new(NvmlDevice::whole(handle, architecture)) })
    }

    fn scope(&self) -> SignalScope {
        if !self.library.is_supplement {
            return SignalScope::ALL;
        }
        let nvlinks = SignalSet::NVLINK_ERRORS.and(&[Signal::Nvlinks, Signal::NvlinksUp]);
        SignalScope {
            published: SignalSet::LISTED | SignalSet::LAYOUT | nvlinks,
            hidden: SignalSet::of(&[Signal::MemoryUsed, Signal::MemoryTotal, Signal::Energy]),
        }
    }

    fn has_processes(&self) -> bool {
        true
    }

    fn has_events(&self) -> bool {
        self.events.is_some()
    }

    fn next_event(&self, timeout: Duration) -> Option<DriverEvent> {
        self.events.as_ref()?.wait(timeout)
    }
}
