//! The loaded library and the engine that it has reached, inside this process or outside it.

use std::ffi::CString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpuwarden_sampler::{Unknown, watch_call};

use super::api::{self, Api, ConnectParams, Entity, Handle, RawValue};
use crate::loader;

const FILE_NAMES: [&str; 2] = ["libdcgm.so.4", "libdcgm.so.3"];
const CONNECT_MILLISECONDS: u32 = 1_000;

#[derive(Debug, thiserror::Error)]
pub(super) enum DcgmStartError {
    #[error("an earlier call to DCGM has not returned. If it never does, restart the agent")]
    StillInUse,
    #[error(
        "cannot load DCGM: {0}. Install datacenter-gpu-manager, or add the folder that holds \
         {names} to LD_LIBRARY_PATH",
        names = FILE_NAMES.join(" or ")
    )]
    Load(#[from] libloading::Error),
    #[error("cannot start DCGM: {0}")]
    Init(Unknown),
    #[error(
        "cannot start DCGM inside the agent: {0}. It needs the NVIDIA driver and root, or else set \
         dcgm.host_engine"
    )]
    Embedded(Unknown),
    #[error(
        "cannot connect to DCGM's host engine at {address}. Start nv-hostengine, or correct \
         dcgm.host_engine"
    )]
    HostEngine { address: String },
}

pub(super) struct DcgmConnection {
    pub(super) api: Api,
    pub(super) engine: Handle,
    is_embedded: bool,
    /// The time between the sampler's ticks.
    pub(super) interval: Duration,
    /// The engine allows only 64, so GPUs share them. Never held during a call.
    field_groups: Mutex<Vec<FieldGroup>>,
    /// It is the last field, so that it is released last.
    _guard: InitGuard,
}

pub(super) struct FieldGroup {
    pub(super) ids: Vec<u16>,
    pub(super) handle: Handle,
}

/// Lets only one connection exist at a time. `dcgmInit` keeps no count, so one connection's
/// `dcgmShutdown` would free what another uses.
struct InitGuard;

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

impl InitGuard {
    fn acquire() -> Result<Self, DcgmStartError> {
        let was_in_use = IS_IN_USE.swap(true, SeqCst);
        if was_in_use { Err(DcgmStartError::StillInUse) } else { Ok(Self) }
    }
}

impl Drop for InitGuard {
    fn drop(&mut self) {
        IS_IN_USE.store(false, SeqCst);
    }
}

fn start_embedded_engine(api: &Api) -> Result<Handle, DcgmStartError> {
    let mut engine = 0;
    // SAFETY: the pointer is to a local of the declared type.
    unsafe { api.dcgmStartEmbedded(api::AUTOMATIC, &mut engine) }
        .map_err(DcgmStartError::Embedded)?;
    Ok(engine)
}

fn connect_to_host_engine(api: &Api, address: &str) -> Result<Handle, DcgmStartError> {
    let target = address.strip_prefix("unix://").unwrap_or(address);
    let mut params = ConnectParams {
        version: api::version::<ConnectParams>(2),
        persist: 0,
        timeout_milliseconds: CONNECT_MILLISECONDS,
        is_unix_socket: target.starts_with('/').into(),
    };
    let target = CString::new(target).unwrap_or_default();
    let mut engine = 0;
    // SAFETY: the pointers are to a C string and to locals of the declared types.
    let result = unsafe { api.dcgmConnect_v2(target.as_ptr(), &mut params, &mut engine) };
    result.map_err(|_| DcgmStartError::HostEngine { address: address.into() })?;
    Ok(engine)
}

impl DcgmConnection {
    pub(super) fn open(
        host_engine: Option<&str>,
        roots: &[PathBuf],
        interval: Duration,
    ) -> Result<Self, DcgmStartError> {
        let guard = InitGuard::acquire()?;
        let api =
            loader::load(&FILE_NAMES, roots, |path| watch_call(&"dlopen", || Api::open(path)))?;
        // SAFETY: it takes no arguments.
        unsafe { api.dcgmInit() }.map_err(DcgmStartError::Init)?;

        let engine = match host_engine {
            Some(address) => connect_to_host_engine(&api, address),
            None => start_embedded_engine(&api),
        };
        if engine.is_err() {
            // SAFETY: it pairs with `dcgmInit`.
            let _ = unsafe { api.dcgmShutdown() };
        }
        Ok(Self {
            engine: engine?,
            api,
            is_embedded: host_engine.is_none(),
            interval,
            field_groups: Mutex::default(),
            _guard: guard,
        })
    }

    pub(super) fn field_groups(&self) -> MutexGuard<'_, Vec<FieldGroup>> {
        self.field_groups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `values` must have a place for each id. Their order is not that of `ids`.
    pub(super) fn fetch(
        &self,
        entity: Entity,
        ids: &[u16],
        flags: u32,
        values: &mut [RawValue],
    ) -> Result<(), Unknown> {
        let count = ids.len() as u32;
        let values = values[..ids.len()].as_mut_ptr();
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

    /// Reads a field that has no watch. It is read alone, so that a field which the engine lacks
    /// fails no other.
    pub(super) fn read_live<T>(
        &self,
        entity: Entity,
        id: u16,
        decode: fn(&RawValue) -> Result<T, Unknown>,
    ) -> Result<T, Unknown> {
        let mut values = [RawValue::EMPTY];
        self.fetch(entity, &[id], api::LIVE, &mut values)?;
        decode(&values[0])
    }

    /// Has the engine read every watched field now. If that fails, they come at their usual time.
    pub(super) fn update_all_fields(&self) {
        // SAFETY: it takes no pointers.
        let _ = unsafe { self.api.dcgmUpdateAllFields(self.engine, 1) };
    }

    pub(super) fn destroy_field_group(&self, group: Handle) {
        // SAFETY: it takes no pointers.
        let _ = unsafe { self.api.dcgmFieldGroupDestroy(self.engine, group) };
    }

    pub(super) fn gpu_ids(&self) -> Result<Vec<u32>, Unknown> {
        let mut ids = [0; api::MAX_GPUS];
        let mut count = 0;
        // SAFETY: the array has the header's length, and the count is a local.
        unsafe { self.api.dcgmGetAllSupportedDevices(self.engine, ids.as_mut_ptr(), &mut count) }?;
        Ok(ids.into_iter().take(count as usize).collect())
    }
}

impl Drop for DcgmConnection {
    fn drop(&mut self) {
        let groups = std::mem::take(&mut *self.field_groups());
        for group in groups {
            self.destroy_field_group(group.handle);
        }
        let leave = if self.is_embedded { Api::dcgmStopEmbedded } else { Api::dcgmDisconnect };
        // SAFETY: each call pairs with an earlier one. Every device holds a reference to `self`,
        // and there is no other connection, so no other call is under way.
        unsafe {
            let _ = leave(&self.api, self.engine);
            let _ = self.api.dcgmShutdown();
        }
    }
}
