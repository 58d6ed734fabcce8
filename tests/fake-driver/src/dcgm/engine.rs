//! DCGM's engine: the groups and watches that it holds for a client, and its limits on them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, MutexGuard};

use super::call::DcgmStatus;
use super::entity::EntityPair;
use super::field_id::{NVLINK_TX_RATE, is_known, is_profiling};
use crate::host::node;

/// The handle of the engine that runs inside the client's process.
pub(super) const EMBEDDED_HANDLE: usize = 0x7fff_ffff;

/// There can be this many entity groups, and as many field groups.
const MAX_GROUPS: usize = 64;

static ENGINE: Mutex<DcgmEngine> = Mutex::new(DcgmEngine::UNINITIALIZED);

pub(super) struct DcgmEngine {
    is_initialized: bool,
    last_group_id: usize,
    entity_groups: BTreeMap<usize, Vec<EntityPair>>,
    field_groups: BTreeMap<usize, FieldGroup>,
    /// The period of each watch, in microseconds.
    watches: BTreeMap<WatchKey, i64>,
}

struct FieldGroup {
    name: CString,
    fields: Vec<u16>,
}

/// The ids of the two groups that make up a watch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WatchKey {
    pub(super) entity_group: usize,
    pub(super) field_group: usize,
}

/// What the two groups of a watch hold.
struct WatchScope<'a> {
    entities: &'a [EntityPair],
    fields: &'a [u16],
}

impl WatchScope<'_> {
    fn covers(&self, entity: EntityPair, field: u16) -> bool {
        self.entities.contains(&entity) && self.fields.contains(&field)
    }

    /// Without GPM, DCGM and a profiler need the same counters, and only one can have them.
    fn locks_out_profilers(&self) -> bool {
        self.fields.iter().any(|&field| is_profiling(field))
            && self.entities.iter().any(|entity| !entity.gpu().profile().has_gpm())
    }

    fn asks_for_missing_nvlink(&self) -> bool {
        self.fields.contains(&NVLINK_TX_RATE)
            && self.entities.iter().any(|entity| entity.gpu().nvlinks.read() == Ok(0))
    }
}

pub(super) fn initialize() {
    ENGINE.lock().unwrap().is_initialized = true;
}

pub(super) fn shut_down() {
    *ENGINE.lock().unwrap() = DcgmEngine::UNINITIALIZED;
}

/// The handle of a connection made now. It changes when the host engine restarts, which makes the
/// older handles invalid.
pub(super) fn current_connection_handle() -> usize {
    node().dcgm.restarts.get() as usize + 1
}

/// Locks the engine for a call, if the handle is valid.
pub(super) fn lock_engine(handle: usize) -> Result<MutexGuard<'static, DcgmEngine>, DcgmStatus> {
    let engine = ENGINE.lock().unwrap();
    if !engine.is_initialized {
        return Err(DcgmStatus::Uninitialized);
    }

    let is_connected =
        node().dcgm.host_engine_down.get() == 0 && handle == current_connection_handle();
    if handle == EMBEDDED_HANDLE || is_connected {
        Ok(engine)
    } else {
        Err(DcgmStatus::ConnectionNotValid)
    }
}

pub(super) fn require_valid_handle(handle: usize) -> Result<(), DcgmStatus> {
    lock_engine(handle).map(drop)
}

/// Makes a change to the engine, and then updates the counts that a test can read.
pub(super) fn change_engine<T>(
    handle: usize,
    change: impl FnOnce(&mut DcgmEngine) -> Result<T, DcgmStatus>,
) -> Result<T, DcgmStatus> {
    let mut engine = lock_engine(handle)?;
    let result = change(&mut engine);
    engine.publish_counts();
    result
}

impl DcgmEngine {
    const UNINITIALIZED: Self = Self {
        is_initialized: false,
        last_group_id: 0,
        entity_groups: BTreeMap::new(),
        field_groups: BTreeMap::new(),
        watches: BTreeMap::new(),
    };

    fn publish_counts(&self) {
        let scopes = self.watches.keys().filter_map(|&key| self.scope(key));
        let locking_watches = scopes.filter(WatchScope::locks_out_profilers).count();
        let groups = self.entity_groups.len() + self.field_groups.len();
        node().dcgm.locking_watches.set(locking_watches as u64);
        node().dcgm.groups.set(groups as u64);
    }

    /// Returns `None` if either group does not exist.
    fn scope(&self, key: WatchKey) -> Option<WatchScope<'_>> {
        Some(WatchScope {
            entities: self.entity_groups.get(&key.entity_group)?,
            fields: &self.field_groups.get(&key.field_group)?.fields,
        })
    }

    /// The shortest period, in microseconds, of the watches that cover this field of this entity.
    pub(super) fn watch_period(&self, entity: EntityPair, field: u16) -> Option<i64> {
        let covers = |key| self.scope(key).is_some_and(|scope| scope.covers(entity, field));
        self.watches.iter().filter(|&(&key, _)| covers(key)).map(|(_, &period)| period).min()
    }

    fn new_group_id(&mut self, existing_groups: usize) -> Result<usize, DcgmStatus> {
        self.last_group_id += 1;
        if existing_groups < MAX_GROUPS {
            Ok(self.last_group_id)
        } else {
            Err(DcgmStatus::MaxLimit)
        }
    }

    pub(super) fn create_entity_group(&mut self) -> Result<usize, DcgmStatus> {
        let id = self.new_group_id(self.entity_groups.len())?;
        self.entity_groups.insert(id, Vec::new());
        Ok(id)
    }

    pub(super) fn add_entity(
        &mut self,
        group: usize,
        entity: EntityPair,
    ) -> Result<(), DcgmStatus> {
        let entities = self.entity_groups.get_mut(&group).ok_or(DcgmStatus::NotConfigured)?;
        entities.push(entity);
        Ok(())
    }

    pub(super) fn destroy_entity_group(&mut self, group: usize) -> Result<(), DcgmStatus> {
        self.entity_groups.remove(&group).ok_or(DcgmStatus::NotConfigured)?;
        Ok(())
    }

    pub(super) fn create_field_group(
        &mut self,
        name: &CStr,
        fields: &[u16],
    ) -> Result<usize, DcgmStatus> {
        if fields.is_empty() || !fields.iter().all(|&field| is_known(field)) {
            return Err(DcgmStatus::BadParameter);
        }
        if self.field_groups.values().any(|group| group.name.as_c_str() == name) {
            return Err(DcgmStatus::DuplicateKey);
        }

        let id = self.new_group_id(self.field_groups.len())?;
        self.field_groups.insert(id, FieldGroup { name: name.into(), fields: fields.into() });
        Ok(id)
    }

    pub(super) fn destroy_field_group(&mut self, group: usize) -> Result<(), DcgmStatus> {
        self.field_groups.remove(&group).ok_or(DcgmStatus::NotConfigured)?;
        Ok(())
    }

    pub(super) fn watch(
        &mut self,
        key: WatchKey,
        period_microseconds: i64,
    ) -> Result<(), DcgmStatus> {
        let scope = self.scope(key).ok_or(DcgmStatus::NotConfigured)?;
        if scope.locks_out_profilers() && node().dcgm.profiler_running.get() == 1 {
            return Err(DcgmStatus::InUse);
        }
        // One counter that a GPU lacks fails the whole watch.
        if scope.asks_for_missing_nvlink() {
            return Err(DcgmStatus::ProfilingNotSupported);
        }

        self.watches.insert(key, period_microseconds);
        Ok(())
    }

    pub(super) fn unwatch(&mut self, key: WatchKey) -> Result<(), DcgmStatus> {
        self.watches.remove(&key).ok_or(DcgmStatus::NotConfigured)?;
        Ok(())
    }
}
