//! One GPU as DCGM has it: its watches, and its MIG instances.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use super::Dcgm;
use super::api::{self, Entity, FieldValue, Hierarchy};
use super::cache::{Cache, TABLES, watch_period};
use super::watch::Watch;
use crate::fields::FieldReading;
use crate::identity::mig_profile;
use crate::signal::{Signal, SignalSet};
use crate::source::{Gpu, Harvest, Instance, Query, is_in_nvml};
use crate::{MigInfo, Unknown};

pub(super) struct Board {
    cache: Cache,
    may_profile: bool,
    /// Signals whose fields succeed on this GPU with a value that means nothing.
    misleading: SignalSet,
    hierarchy: Box<Hierarchy>,
    /// The layout for which `watches` were made.
    watched: Option<u64>,
    /// The board's signals, its instances', and the profiling counters of both.
    watches: [Option<Watch>; 3],
    /// The fields that are asked for by id, and their watch.
    asked: (Vec<u16>, Option<Watch>),
}

const BOARD: usize = 0;
const INSTANCES: usize = 1;
const PROFILING: usize = 2;

impl Board {
    pub(super) fn open(dcgm: Arc<Dcgm>, gpu: Entity) -> Result<Self, Unknown> {
        let mut board = Self {
            may_profile: dcgm.may_profile(gpu),
            // On Hopper the totals of link errors stay at zero. NVML beside us reads each link.
            misleading: if dcgm.is_hopper(gpu) {
                SignalSet::NVLINK_ERRORS
            } else {
                SignalSet::default()
            },
            cache: Cache::new(dcgm, gpu, Vec::new()),
            hierarchy: Hierarchy::new(),
            watched: None,
            watches: [None, None, None],
            asked: (Vec::new(), None),
        };
        board.watch(BOARD, &[gpu], SignalSet::ALL - SignalSet::PROFILING - board.misleading)?;
        board.cache.refused = board.refusals(BOARD);
        Ok(board)
    }

    fn watch(
        &mut self,
        which: usize,
        entities: &[Entity],
        signals: SignalSet,
    ) -> Result<(), Unknown> {
        self.watches[which] = None;
        let dcgm = &self.cache.dcgm;
        let mut by_period = BTreeMap::<_, Vec<_>>::new();
        for field in TABLES.into_iter().flatten() {
            if (signals & dcgm.scope).contains(field.signal) && !entities.is_empty() {
                by_period
                    .entry(watch_period(field.signal, dcgm.interval))
                    .or_default()
                    .push(field.id);
            }
        }
        if !by_period.is_empty() {
            let mut watch = Watch::new(dcgm.clone(), entities)?;
            by_period.into_iter().try_for_each(|(period, ids)| watch.add(ids, period))?;
            self.watches[which] = Some(watch);
            // SAFETY: takes no pointers.
            let _ = unsafe { dcgm.api.dcgmUpdateAllFields(dcgm.engine, 1) };
        }
        Ok(())
    }

    fn refusals(&self, which: usize) -> Vec<(u16, Unknown)> {
        let watches = [which, PROFILING].into_iter().filter_map(|own| self.watches[own].as_ref());
        let profiling =
            TABLES[0].iter().filter(|field| SignalSet::PROFILING.contains(field.signal));
        let misleading =
            TABLES.into_iter().flatten().filter(|field| self.misleading.contains(field.signal));
        let unwatched = profiling.filter(|_| self.watches[PROFILING].is_none()).chain(misleading);
        (watches.flat_map(|watch| watch.refused.iter().copied()))
            .chain(unwatched.map(|field| (field.id, Unknown::Unsupported)))
            .collect()
    }

    /// Follows the layout with the watches, and returns the number of instances.
    fn read_layout(&mut self, into: &mut Harvest) -> Result<f64, Unknown> {
        let (dcgm, gpu) = (&self.cache.dcgm, self.cache.entity);
        // SAFETY: the pointer is to a value of the declared type, with its version set.
        unsafe { dcgm.api.dcgmGetGpuInstanceHierarchy(dcgm.engine, self.hierarchy.emptied()) }
            .or_else(|cause| if cause == Unknown::Unsupported { Ok(()) } else { Err(cause) })?;
        let mut fingerprint = DefaultHasher::new();
        for own in self.usable() {
            (own.entity, own.instance_id, own.slices).hash(&mut fingerprint);
            self.hierarchy
                .children(own.entity, api::COMPUTE_INSTANCE)
                .for_each(|part| part.entity.hash(&mut fingerprint));
        }
        let layout = fingerprint.finish();
        // A profiler may have let go of the counters since.
        let held_off =
            |watch: &Watch| watch.refused.iter().any(|(_, cause)| *cause != Unknown::Unsupported);
        if self.watched != Some(layout) || self.watches[PROFILING].as_ref().is_some_and(held_off) {
            self.watched = None;
            let mut entities: Vec<_> = self.usable().map(|own| own.entity).collect();
            self.watch(INSTANCES, &entities, SignalSet::INSTANCE - SignalSet::PROFILING)?;
            entities.push(gpu);
            let profiled =
                if self.may_profile { SignalSet::PROFILING } else { SignalSet::default() };
            self.watch(PROFILING, &entities, profiled)?;
            (self.watched, self.cache.refused) = (Some(layout), self.refusals(BOARD));
        }
        // Instances copy the refusals, so they are opened anew when those change.
        self.cache.refused.hash(&mut fingerprint);
        into.layout = Some(fingerprint.finish());
        Ok(self.usable().count() as f64)
    }

    /// The GPU instances that have a compute instance, which are those that NVML lists.
    fn usable(&self) -> impl Iterator<Item = &api::MigEntry> {
        let instances = self.hierarchy.children(self.cache.entity, api::GPU_INSTANCE);
        instances
            .filter(|own| self.hierarchy.children(own.entity, api::COMPUTE_INSTANCE).count() > 0)
    }
}

impl Gpu for Board {
    fn queries(&self) -> Vec<Query> {
        let signals = SignalSet::of(&[Signal::MigInstances]);
        [vec![Query::new("dcgmGetGpuInstanceHierarchy", signals)], self.cache.queries()].concat()
    }

    fn read(&mut self, query: usize, wanted: SignalSet, into: &mut Harvest) {
        match query.checked_sub(1) {
            Some(query) => self.cache.read(query, wanted, into),
            None => {
                let count = self.read_layout(into);
                into.readings.set(Signal::MigInstances, count);
            }
        }
    }

    fn fields(&mut self, ids: &[u16], period: Duration) -> Vec<(u16, FieldReading)> {
        let ids: Vec<_> = ids.iter().copied().filter(|&id| !is_in_nvml(id)).collect();
        let (dcgm, gpu) = (&self.cache.dcgm, self.cache.entity);
        if self.asked.0 != ids || (self.asked.1.is_none() && !ids.is_empty()) {
            let watch = || {
                let mut watch = Watch::new(dcgm.clone(), &[gpu]).ok()?;
                watch.add(ids.clone(), period).ok().map(|()| watch)
            };
            self.asked.1 = None;
            self.asked = (ids.clone(), watch());
            // SAFETY: takes no pointers.
            let _ = unsafe { dcgm.api.dcgmUpdateAllFields(dcgm.engine, 1) };
        }
        let read = |id| {
            let mut value = [FieldValue::EMPTY];
            dcgm.fetch(gpu, &[id], 0, &mut value).and_then(|()| value[0].any())
        };
        ids.into_iter().map(|id| (id, read(id))).collect()
    }

    fn instances(&mut self) -> Result<Vec<Instance>, Unknown> {
        let dcgm = &self.cache.dcgm;
        let open = |own: &api::MigEntry| -> Instance {
            let parts = self.hierarchy.children(own.entity, api::COMPUTE_INSTANCE);
            let info = MigInfo {
                id: own.instance_id,
                profile: dcgm
                    .live(own.entity, 50, FieldValue::text)
                    .ok()
                    .and_then(|name| mig_profile(&name)),
                slices: Some(own.slices),
                board_slices: None,
                uuids: parts
                    .filter_map(|part| dcgm.live(part.entity, 54, FieldValue::text).ok())
                    .collect(),
            };
            (info, Box::new(Cache::new(dcgm.clone(), own.entity, self.refusals(INSTANCES))))
        };
        Ok(self.usable().map(open).collect())
    }
}
