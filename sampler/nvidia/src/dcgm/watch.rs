//! Has the engine keep fields fresh in its cache, for as long as we need them.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::Unknown;

use super::api::{self, Entity, Handle};
use super::connection::{DcgmConnection, FieldGroup};

/// We need only the last value. But before 4.1.1 an engine keeps the least that any client asks
/// for, and its health checks look back a minute. Before 4.6 a profiling value needs its predecessor.
const KEEP_SECONDS: f64 = 120.0;

/// Some entities, and the fields that are watched on them.
pub(super) struct FieldWatch {
    dcgm: Arc<DcgmConnection>,
    group: Handle,
    field_groups: Vec<Handle>,
    pub(super) refused: Vec<RefusedField>,
}

/// A field that is not watched, and why.
#[derive(Clone, Copy, Hash)]
pub(super) struct RefusedField {
    pub(super) id: u16,
    pub(super) cause: Unknown,
}

/// Names are shared by all clients of a host engine, which may each be pid 1 of a container.
fn unique_name() -> CString {
    use std::hash::BuildHasher;
    let random = std::hash::RandomState::new().hash_one(std::process::id());
    CString::new(format!("gpuwarden-{random:x}")).expect("no NUL")
}

fn create_field_group(dcgm: &DcgmConnection, ids: &[u16]) -> Result<Handle, Unknown> {
    let name = unique_name();
    let count = ids.len() as i32;
    let mut fields = 0;
    // SAFETY: the pointers are to `count` ids, a C string and a local of the declared type.
    unsafe {
        dcgm.api.dcgmFieldGroupCreate(dcgm.engine, count, ids.as_ptr(), name.as_ptr(), &mut fields)
    }?;
    Ok(fields)
}

fn find_field_group(groups: &[FieldGroup], ids: &[u16]) -> Option<Handle> {
    groups.iter().find(|group| group.ids == ids).map(|group| group.handle)
}

fn shared_field_group(dcgm: &DcgmConnection, ids: &[u16]) -> Result<Handle, Unknown> {
    if let Some(existing) = find_field_group(&dcgm.field_groups(), ids) {
        return Ok(existing);
    }
    let created = create_field_group(dcgm, ids)?;

    // Another GPU's thread may have created the same group in the meantime.
    let mut groups = dcgm.field_groups();
    if let Some(existing) = find_field_group(&groups, ids) {
        drop(groups);
        dcgm.destroy_field_group(created);
        return Ok(existing);
    }
    groups.push(FieldGroup { ids: ids.into(), handle: created });
    Ok(created)
}

impl FieldWatch {
    pub(super) fn new(dcgm: Arc<DcgmConnection>, entities: &[Entity]) -> Result<Self, Unknown> {
        let name = unique_name();
        let mut group = 0;
        // SAFETY: the pointers are to a C string and a local of the declared type.
        unsafe {
            dcgm.api.dcgmGroupCreate(dcgm.engine, api::EMPTY_GROUP, name.as_ptr(), &mut group)
        }?;
        let watch = Self { dcgm, group, field_groups: Vec::new(), refused: Vec::new() };
        for Entity { kind, id } in entities {
            // SAFETY: it takes no pointers.
            unsafe { watch.dcgm.api.dcgmGroupAddEntity(watch.dcgm.engine, group, *kind, *id) }?;
        }
        Ok(watch)
    }

    /// One field that the engine lacks fails a whole watch, so then each is tried alone.
    pub(super) fn add(&mut self, mut ids: Vec<u16>, period: Duration) -> Result<(), Unknown> {
        let mut result = self.start_shared(&ids, period);
        if result.is_err_and(|cause| !matches!(cause, Unknown::InUse | Unknown::Denied)) {
            ids = self.probe_each(ids, period);
            result = self.start_shared(&ids, period);
        }
        if let Err(cause) = result {
            self.refused.extend(ids.into_iter().map(|id| RefusedField { id, cause }));
        }

        match self.refused.iter().find(|field| field.cause.ends_sampling()) {
            Some(field) => Err(field.cause),
            None => Ok(()),
        }
    }

    /// Records the fields that the engine refuses, and returns the others.
    fn probe_each(&mut self, ids: Vec<u16>, period: Duration) -> Vec<u16> {
        let mut accepted = Vec::new();
        for id in ids {
            match self.probe(id, period) {
                Ok(()) => accepted.push(id),
                Err(cause) => self.refused.push(RefusedField { id, cause }),
            }
        }
        accepted
    }

    fn start_shared(&mut self, ids: &[u16], period: Duration) -> Result<(), Unknown> {
        if ids.is_empty() {
            return Ok(());
        }
        let fields = shared_field_group(&self.dcgm, ids)?;
        self.start(fields, period)?;
        self.field_groups.push(fields);
        Ok(())
    }

    fn probe(&self, id: u16, period: Duration) -> Result<(), Unknown> {
        // An engine that is older than the field calls its id a bad parameter.
        let fields = create_field_group(&self.dcgm, &[id]).map_err(|cause| {
            if cause == api::BAD_PARAMETER { Unknown::Unsupported } else { cause }
        })?;
        let result = self.start(fields, period);
        if result.is_ok() {
            self.stop(fields);
        }
        self.dcgm.destroy_field_group(fields);
        result
    }

    fn start(&self, fields: Handle, period: Duration) -> Result<(), Unknown> {
        let dcgm = &self.dcgm;
        let microseconds = period.as_micros() as i64;
        // SAFETY: it takes no pointers.
        unsafe {
            dcgm.api.dcgmWatchFields(dcgm.engine, self.group, fields, microseconds, KEEP_SECONDS, 0)
        }
    }

    fn stop(&self, fields: Handle) {
        // SAFETY: it takes no pointers.
        let _ = unsafe { self.dcgm.api.dcgmUnwatchFields(self.dcgm.engine, self.group, fields) };
    }
}

impl Drop for FieldWatch {
    fn drop(&mut self) {
        for &fields in &self.field_groups {
            self.stop(fields);
        }
        // SAFETY: it takes no pointers.
        let _ = unsafe { self.dcgm.api.dcgmGroupDestroy(self.dcgm.engine, self.group) };
    }
}
