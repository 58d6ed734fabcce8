//! Has the engine keep fields fresh in its cache, for as long as we need them.

use std::ffi::CString;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::Dcgm;
use super::api::{self, Entity, Handle};
use crate::Unknown;

/// We need only the last value. But before 4.1.1 an engine keeps the least that any client asks
/// for, and its health checks look back a minute. Before 4.6 a profiling value needs its predecessor.
const KEEP_SECONDS: f64 = 120.0;

/// Some entities, and the fields that are watched on them.
pub(super) struct Watch {
    dcgm: Arc<Dcgm>,
    group: Handle,
    field_groups: Vec<Handle>,
    /// The fields that the engine would not watch, and why.
    pub(super) refused: Vec<(u16, Unknown)>,
}

/// Names are shared by all clients of a host engine, which may each be pid 1 of a container.
fn unique_name() -> CString {
    use std::hash::BuildHasher;
    let random = std::hash::RandomState::new().hash_one(std::process::id());
    CString::new(format!("gpuwarden-{random:x}")).expect("no NUL")
}

fn create_field_group(dcgm: &Dcgm, ids: &[u16]) -> Result<Handle, Unknown> {
    let (name, count, mut fields) = (unique_name(), ids.len() as i32, 0);
    // SAFETY: the pointers are to `count` ids, a C string and a local of the declared type.
    unsafe {
        dcgm.api.dcgmFieldGroupCreate(dcgm.engine, count, ids.as_ptr(), name.as_ptr(), &mut fields)
    }?;
    Ok(fields)
}

fn destroy_field_group(dcgm: &Dcgm, fields: Handle) {
    // SAFETY: takes no pointers.
    let _ = unsafe { dcgm.api.dcgmFieldGroupDestroy(dcgm.engine, fields) };
}

fn shared_field_group(dcgm: &Dcgm, ids: &[u16]) -> Result<Handle, Unknown> {
    let groups = || dcgm.field_groups.lock().unwrap_or_else(PoisonError::into_inner);
    let find =
        |known: &[(Vec<u16>, Handle)]| known.iter().find(|(own, _)| own == ids).map(|own| own.1);
    if let Some(fields) = find(&groups()) {
        return Ok(fields);
    }
    let new = create_field_group(dcgm, ids)?;
    let mut known = groups();
    let Some(fields) = find(&known) else {
        known.push((ids.into(), new));
        return Ok(new);
    };
    drop(known);
    destroy_field_group(dcgm, new);
    Ok(fields)
}

impl Watch {
    pub(super) fn new(dcgm: Arc<Dcgm>, entities: &[Entity]) -> Result<Self, Unknown> {
        let (name, mut group) = (unique_name(), 0);
        // SAFETY: the pointers are to a C string and a local of the declared type.
        unsafe {
            dcgm.api.dcgmGroupCreate(dcgm.engine, api::EMPTY_GROUP, name.as_ptr(), &mut group)
        }?;
        let watch = Self { dcgm, group, field_groups: Vec::new(), refused: Vec::new() };
        for Entity { kind, id } in entities {
            // SAFETY: takes no pointers.
            unsafe { watch.dcgm.api.dcgmGroupAddEntity(watch.dcgm.engine, group, *kind, *id) }?;
        }
        Ok(watch)
    }

    /// One field that the engine lacks fails a whole watch, so then each is tried alone.
    pub(super) fn add(&mut self, mut ids: Vec<u16>, period: Duration) -> Result<(), Unknown> {
        let mut done = self.start_shared(&ids, period);
        if done.is_err_and(|cause| !matches!(cause, Unknown::InUse | Unknown::Denied)) {
            let refused = ids.iter().filter_map(|&id| Some((id, self.probe(id, period).err()?)));
            let refused: Vec<_> = refused.collect();
            ids.retain(|id| refused.iter().all(|(own, _)| own != id));
            self.refused.extend(refused);
            done = self.start_shared(&ids, period);
        }
        self.refused.extend(ids.into_iter().filter_map(|id| Some((id, done.err()?))));
        let gone = |&(_, cause): &(_, Unknown)| cause.ends_sampling().then_some(cause);
        self.refused.iter().find_map(gone).map_or(Ok(()), Err)
    }

    fn start_shared(&mut self, ids: &[u16], period: Duration) -> Result<(), Unknown> {
        if ids.is_empty() {
            return Ok(());
        }
        let fields = shared_field_group(&self.dcgm, ids)?;
        self.start(fields, period).map(|()| self.field_groups.push(fields))
    }

    fn probe(&self, id: u16, period: Duration) -> Result<(), Unknown> {
        // An engine that is older than the field calls its id a bad parameter.
        let fields = create_field_group(&self.dcgm, &[id]).map_err(|cause| {
            if cause == Unknown::Error(1) { Unknown::Unsupported } else { cause }
        })?;
        let done = self.start(fields, period).map(|()| self.stop(fields));
        destroy_field_group(&self.dcgm, fields);
        done
    }

    fn start(&self, fields: Handle, period: Duration) -> Result<(), Unknown> {
        let (dcgm, microseconds) = (&self.dcgm, period.as_micros() as i64);
        // SAFETY: takes no pointers.
        unsafe {
            dcgm.api.dcgmWatchFields(dcgm.engine, self.group, fields, microseconds, KEEP_SECONDS, 0)
        }
    }

    fn stop(&self, fields: Handle) {
        // SAFETY: takes no pointers.
        let _ = unsafe { self.dcgm.api.dcgmUnwatchFields(self.dcgm.engine, self.group, fields) };
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.field_groups.iter().for_each(|&fields| self.stop(fields));
        // SAFETY: takes no pointers.
        let _ = unsafe { self.dcgm.api.dcgmGroupDestroy(self.dcgm.engine, self.group) };
    }
}
