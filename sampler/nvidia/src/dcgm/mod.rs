//! DCGM: loading the library, reaching an engine, and opening its GPUs.

mod api;
mod cache;
mod device;
mod fields;
mod watch;

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use self::api::{Api, ConnectParams, Entity, FieldValue, Handle};
use super::{DcgmOptions, Driver, Opened};
use crate::identity::is_vgpu;
use crate::signal::SignalSet;
use crate::{GpuInfo, Options, Unknown};

const LIBRARIES: [&str; 2] = ["libdcgm.so.4", "libdcgm.so.3"];
const CONNECT_MILLISECONDS: u32 = 1_000;

/// The major part of its compute capability.
const HOPPER: u64 = 9;

pub(crate) struct Dcgm {
    api: Api,
    engine: Handle,
    embedded: bool,
    options: DcgmOptions,
    supplement: bool,
    scope: SignalSet,
    interval: Duration,
    /// The engine allows only 64, so GPUs share them. Never held during a call.
    field_groups: Mutex<Vec<(Vec<u16>, Handle)>>,
    version: Option<String>,
    /// Last, so that it is given up last.
    _turn: Turn,
}

/// `dcgmInit` keeps no count, so one session's `dcgmShutdown` would free what another uses.
struct Turn;

static TAKEN: AtomicBool = AtomicBool::new(false);

impl Turn {
    fn take() -> Result<Self, String> {
        match TAKEN.swap(true, SeqCst) {
            false => Ok(Self),
            true => {
                Err("an earlier call to DCGM has not returned. If it never does, restart the agent"
                    .into())
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.store(false, SeqCst);
    }
}

/// Fails with what to do about it.
fn reach_engine(api: &Api, host_engine: Option<&str>) -> Result<Handle, String> {
    let mut engine = 0;
    let Some(address) = host_engine else {
        // SAFETY: the pointer is to a local of the declared type.
        return match unsafe { api.dcgmStartEmbedded(api::AUTOMATIC, &mut engine) } {
            Ok(()) => Ok(engine),
            Err(cause) => Err(format!(
                "cannot start DCGM inside the agent: {cause}. It needs the NVIDIA driver and root, \
                 or else set dcgm.host_engine"
            )),
        };
    };
    let place = address.strip_prefix("unix://").unwrap_or(address);
    let mut params = ConnectParams {
        version: api::version::<ConnectParams>(2),
        persist: 0,
        timeout_milliseconds: CONNECT_MILLISECONDS,
        is_unix_socket: place.starts_with('/').into(),
    };
    let place = CString::new(place).unwrap_or_default();
    // SAFETY: the pointers are to a C string and to locals of the declared types.
    match unsafe { api.dcgmConnect_v2(place.as_ptr(), &mut params, &mut engine) } {
        Ok(()) => Ok(engine),
        Err(_) => Err(format!(
            "cannot connect to DCGM's host engine at {address}. Start nv-hostengine, or correct \
             dcgm.host_engine"
        )),
    }
}

impl Dcgm {
    pub(crate) fn connect(own: &DcgmOptions, options: &Options) -> Result<Self, String> {
        let turn = Turn::take()?;
        let api = super::library::load(&LIBRARIES, &options.driver_roots, Api::open).map_err(|error| {
            format!(
                "cannot load DCGM: {error}. Install datacenter-gpu-manager, or add the folder that \
                 holds {} to LD_LIBRARY_PATH",
                LIBRARIES.join(" or ")
            )
        })?;
        // SAFETY: takes no arguments.
        unsafe { api.dcgmInit() }.map_err(|cause| format!("cannot start DCGM: {cause}"))?;
        let engine = reach_engine(&api, own.host_engine.as_deref()).inspect_err(|_| {
            // SAFETY: pairs with `dcgmInit`.
            let _ = unsafe { api.dcgmShutdown() };
        })?;
        let mut dcgm = Self {
            api,
            engine,
            embedded: own.host_engine.is_none(),
            options: own.clone(),
            supplement: options.supplement,
            scope: options.source.scope(options).published,
            interval: options.interval,
            field_groups: Mutex::default(),
            version: None,
            _turn: turn,
        };
        dcgm.version = dcgm.live(Entity { kind: 0, id: 0 }, 1, FieldValue::text).ok();
        Ok(dcgm)
    }

    /// `values` must have a place for each id. Their order is not that of `ids`.
    fn fetch(
        &self,
        entity: Entity,
        ids: &[u16],
        flags: u32,
        values: &mut [FieldValue],
    ) -> Result<(), Unknown> {
        let (count, values) = (ids.len() as u32, values[..ids.len()].as_mut_ptr());
        // SAFETY: there is one entity, and `count` ids and values.
        unsafe {
            self.api.dcgmEntitiesGetLatestValues(
                self.engine,
                &entity,
                1,
                ids.as_ptr(),
                count,
                flags,
                values,
            )
        }
    }

    /// One field, which needs no watch. Alone, so that one the engine lacks fails no other.
    fn live<T>(
        &self,
        entity: Entity,
        id: u16,
        decode: fn(&FieldValue) -> Result<T, Unknown>,
    ) -> Result<T, Unknown> {
        let mut value = [FieldValue::EMPTY];
        self.fetch(entity, &[id], api::LIVE, &mut value)?;
        decode(&value[0])
    }

    fn gpu_ids(&self) -> Result<Vec<u32>, Unknown> {
        let (mut ids, mut count) = ([0; api::MAX_GPUS], 0);
        // SAFETY: the array has the header's length, and the count is a local.
        unsafe { self.api.dcgmGetAllSupportedDevices(self.engine, ids.as_mut_ptr(), &mut count) }?;
        Ok(ids.into_iter().take(count as usize).collect())
    }

    fn identify(&self, place: u32, gpu: Entity) -> Result<GpuInfo, Unknown> {
        let text = |id| self.live(gpu, id, FieldValue::text);
        let integer = |id| self.live(gpu, id, FieldValue::mask).ok();
        Ok(GpuInfo {
            uuid: text(54)?,
            index: integer(52).map_or(place, |index| index as u32),
            model: text(50).ok(),
            pci_bus_id: text(57).ok(),
            minor: integer(55).map(|minor| minor as u32),
            serial: text(53).ok(),
            driver_version: self.version.clone(),
            numa_node: integer(86).filter(|&nodes| nodes != 0).map(u64::trailing_zeros),
            unified_memory: None,
            vgpu: integer(500).map(is_vgpu),
        })
    }

    fn major_compute_capability(&self, gpu: Entity) -> Option<u64> {
        Some(self.live(gpu, 63, FieldValue::mask).ok()? >> 16)
    }

    fn is_hopper(&self, gpu: Entity) -> bool {
        self.major_compute_capability(gpu) == Some(HOPPER)
    }

    /// From Hopper on, profiling counters come through GPM, and lock nothing out.
    fn may_profile(&self, gpu: Entity) -> bool {
        let has_gpm = self.major_compute_capability(gpu) >= Some(HOPPER);
        if has_gpm { !self.supplement } else { self.options.profiling }
    }
}

impl Drop for Dcgm {
    fn drop(&mut self) {
        let groups = self.field_groups.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: each call pairs with an earlier one. Every device holds a reference to `self`,
        // and there is no other session, so no other call is in flight.
        unsafe {
            for (_, fields) in groups.drain(..) {
                let _ = self.api.dcgmFieldGroupDestroy(self.engine, fields);
            }
            let leave = if self.embedded { Api::dcgmStopEmbedded } else { Api::dcgmDisconnect };
            let _ = leave(&self.api, self.engine);
            let _ = self.api.dcgmShutdown();
        }
    }
}

impl Driver for Dcgm {
    fn version(&self) -> Option<String> {
        self.version.clone()
    }

    fn gpu_count(&self) -> Result<u32, Unknown> {
        Ok(self.gpu_ids()?.len() as u32)
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Opened, Unknown> {
        let id = *self.gpu_ids()?.get(index as usize).ok_or(Unknown::Lost)?;
        let gpu = Entity { kind: api::GPU, id };
        Ok((self.identify(index, gpu)?, Box::new(device::Board::open(self, gpu)?)))
    }
}
