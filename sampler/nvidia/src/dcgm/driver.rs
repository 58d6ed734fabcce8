//! Starts DCGM, and opens its GPUs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{
    Clock, ConnectError, Connector, Driver, GpuInfo, OpenedGpu, SignalScope, SignalSet, Unknown,
};

use super::api::{self, Entity, RawValue};
use super::board::{BoardPlan, DcgmBoard};
use super::connection::DcgmConnection;
use super::fields::identity;
use crate::codes::is_vgpu;

/// The major part of Hopper's compute capability.
const HOPPER: u64 = 9;

/// Reaches NVIDIA's driver through `libdcgm.so.4` or `libdcgm.so.3`.
#[derive(Clone, Debug, Default)]
pub struct DcgmConnector {
    /// `HOST[:PORT]`, or the path of a socket. With none, DCGM runs inside this process.
    pub host_engine: Option<String>,
    /// Read the profiling counters of GPUs before Hopper too, which locks out profilers.
    pub profiling: bool,
    /// Trees whose usual folders are searched for the library too, such as a driver container's.
    pub driver_roots: Vec<PathBuf>,
    /// Read only what NVML lacks: the profiling counters of GPUs before Hopper.
    pub is_supplement: bool,
}

impl Connector for DcgmConnector {
    fn connect(&self, _: Clock, interval: Duration) -> Result<Arc<dyn Driver>, ConnectError> {
        let dcgm = DcgmConnection::open(self.host_engine.as_deref(), &self.driver_roots, interval)?;
        let version = dcgm.read_live(Entity::NONE, identity::DRIVER_VERSION, RawValue::text).ok();
        Ok(Arc::new(DcgmDriver { dcgm: Arc::new(dcgm), settings: self.clone(), version }))
    }
}

struct DcgmDriver {
    dcgm: Arc<DcgmConnection>,
    settings: DcgmConnector,
    version: Option<String>,
}

impl DcgmDriver {
    fn identify(&self, position: u32, gpu: Entity) -> Result<GpuInfo, Unknown> {
        let text = |id| self.dcgm.read_live(gpu, id, RawValue::text);
        let integer = |id| self.dcgm.read_live(gpu, id, RawValue::mask).ok();
        let uuid = text(identity::UUID)?;
        let model = text(identity::NAME).ok();
        Ok(GpuInfo {
            uuid,
            index: integer(identity::NVML_INDEX).map_or(position, |index| index as u32),
            mig_profiles: crate::mig_profiles::of_model(model.as_deref()),
            model,
            pci_bus_id: text(identity::PCI_BUS_ID).ok(),
            minor: integer(identity::MINOR).map(|minor| minor as u32),
            serial: text(identity::SERIAL).ok(),
            driver_version: self.version.clone(),
            numa_node: integer(identity::MEMORY_AFFINITY)
                .filter(|&nodes| nodes != 0)
                .map(u64::trailing_zeros),
            unified_memory: None,
            vgpu: integer(identity::VIRTUALIZATION_MODE).map(|mode| is_vgpu(mode as u32)),
        })
    }

    fn plan(&self, gpu: Entity) -> BoardPlan {
        let capability = self.dcgm.read_live(gpu, identity::COMPUTE_CAPABILITY, RawValue::mask);
        let generation = capability.ok().map(|capability| capability >> 16);

        // From Hopper on, NVML has the profiling counters too, and they lock nothing out.
        let may_profile = if generation >= Some(HOPPER) {
            !self.settings.is_supplement
        } else {
            self.settings.profiling
        };
        // On Hopper the totals of link errors stay at zero. NVML beside us reads each link.
        let misleading = if generation == Some(HOPPER) {
            SignalSet::NVLINK_ERRORS
        } else {
            SignalSet::default()
        };
        BoardPlan { signals: self.scope().published, may_profile, misleading }
    }
}

impl Driver for DcgmDriver {
    fn version(&self) -> Option<String> {
        self.version.clone()
    }

    fn gpu_count(&self) -> Result<u32, Unknown> {
        Ok(self.dcgm.gpu_ids()?.len() as u32)
    }

    fn open(&self, index: u32) -> Result<OpenedGpu, Unknown> {
        let id = *self.dcgm.gpu_ids()?.get(index as usize).ok_or(Unknown::Lost)?;
        let gpu = Entity { kind: api::GPU, id };
        let info = self.identify(index, gpu)?;
        let board = DcgmBoard::open(self.dcgm.clone(), gpu, self.plan(gpu))?;
        Ok(OpenedGpu { info, device: Box::new(board) })
    }

    fn scope(&self) -> SignalScope {
        if !self.settings.is_supplement {
            return SignalScope::ALL;
        }
        SignalScope {
            published: SignalSet::PROFILING | SignalSet::LAYOUT,
            hidden: SignalSet::default(),
        }
    }

    /// DCGM answers from its cache, so asking less often would spare the driver nothing.
    fn has_budget(&self) -> bool {
        false
    }
}
