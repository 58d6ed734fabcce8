//! One GPU as DCGM has it: its watches, and its MIG instances.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_sampler::{
    Device, FieldReading, MigInfo, OpenedInstance, Query, Signal, SignalSet, TickOutput, Unknown,
};

use super::api::{self, Entity, Hierarchy, MigEntry, RawValue};
use super::cache::{CacheReader, watch_period};
use super::connection::DcgmConnection;
use super::fields::{self, identity};
use super::watch::{FieldWatch, RefusedField};
use crate::codes::mig_profile;
use crate::nvml::is_in_nvml;

/// What is to be read from one GPU.
pub(super) struct BoardPlan {
    pub(super) signals: SignalSet,
    pub(super) may_profile: bool,
    /// Signals whose fields succeed on this GPU with a value that means nothing.
    pub(super) misleading: SignalSet,
}

pub(super) struct DcgmBoard {
    cache: CacheReader,
    plan: BoardPlan,
    hierarchy: Box<Hierarchy>,
    /// The fingerprint of the layout for which the next two watches were made.
    watched_layout: Option<u64>,
    instances_watch: Option<FieldWatch>,
    /// It covers the board and its instances.
    profiling_watch: Option<FieldWatch>,
    board_watch: Option<FieldWatch>,
    /// The fields that are asked for by id.
    asked_ids: Vec<u16>,
    asked_watch: Option<FieldWatch>,
}

impl DcgmBoard {
    pub(super) fn open(
        dcgm: Arc<DcgmConnection>,
        gpu: Entity,
        plan: BoardPlan,
    ) -> Result<Self, Unknown> {
        let signals = SignalSet::ALL - SignalSet::PROFILING - plan.misleading;
        let mut board = Self {
            cache: CacheReader::new(dcgm, gpu, Vec::new()),
            plan,
            hierarchy: Hierarchy::new(),
            watched_layout: None,
            instances_watch: None,
            profiling_watch: None,
            board_watch: None,
            asked_ids: Vec::new(),
            asked_watch: None,
        };
        board.board_watch = board.start_watch(&[gpu], signals)?;
        board.cache.refused = board.refusals(board.board_watch.as_ref());
        Ok(board)
    }

    /// `None` if there is nothing to watch.
    fn start_watch(
        &self,
        entities: &[Entity],
        signals: SignalSet,
    ) -> Result<Option<FieldWatch>, Unknown> {
        let dcgm = &self.cache.dcgm;
        let mut ids_by_period = BTreeMap::<_, Vec<_>>::new();
        for field in fields::of(signals & self.plan.signals) {
            let period = watch_period(field.signal, dcgm.interval);
            ids_by_period.entry(period).or_default().push(field.id);
        }
        if entities.is_empty() || ids_by_period.is_empty() {
            return Ok(None);
        }

        let mut watch = FieldWatch::new(dcgm.clone(), entities)?;
        for (period, ids) in ids_by_period {
            watch.add(ids, period)?;
        }
        dcgm.update_all_fields();
        Ok(Some(watch))
    }

    /// The fields that cannot be read from an entity which has this watch and the profiling watch.
    fn refusals(&self, watch: Option<&FieldWatch>) -> Vec<RefusedField> {
        let mut refused = Vec::new();
        for watch in watch.into_iter().chain(&self.profiling_watch) {
            refused.extend(&watch.refused);
        }

        let mut unwatched = self.plan.misleading;
        if self.profiling_watch.is_none() {
            unwatched = unwatched | SignalSet::PROFILING;
        }
        for field in fields::of(unwatched) {
            refused.push(RefusedField { id: field.id, cause: Unknown::Unsupported });
        }
        refused
    }

    /// Follows the layout with the watches, and returns the number of instances.
    fn read_layout(&mut self, output: &mut TickOutput) -> Result<f64, Unknown> {
        let dcgm = &self.cache.dcgm;
        // SAFETY: the pointer is to a value of the declared type, with its version set.
        let result =
            unsafe { dcgm.api.dcgmGetGpuInstanceHierarchy(dcgm.engine, self.hierarchy.emptied()) };
        if result != Err(Unknown::Unsupported) {
            result?;
        }

        let mut fingerprint = DefaultHasher::new();
        for instance in self.usable_instances() {
            (instance.entity, instance.instance_id, instance.slices).hash(&mut fingerprint);
            for part in self.compute_instances(instance) {
                part.entity.hash(&mut fingerprint);
            }
        }
        let layout = fingerprint.finish();
        if self.watched_layout != Some(layout) || self.may_get_profiling_back() {
            self.watched_layout = None;
            self.renew_watches()?;
            self.watched_layout = Some(layout);
        }

        // Instances copy the refusals, so they are opened again when those change.
        self.cache.refused.hash(&mut fingerprint);
        output.layout = Some(fingerprint.finish());
        Ok(self.usable_instances().count() as f64)
    }

    /// A profiler that held the counters may have let go of them since.
    fn may_get_profiling_back(&self) -> bool {
        let Some(watch) = &self.profiling_watch else { return false };
        watch.refused.iter().any(|field| field.cause != Unknown::Unsupported)
    }

    /// Each old watch ends before the new one starts, or its end would stop the same fields.
    fn renew_watches(&mut self) -> Result<(), Unknown> {
        let mut entities: Vec<_> =
            self.usable_instances().map(|instance| instance.entity).collect();
        self.instances_watch = None;
        self.instances_watch =
            self.start_watch(&entities, SignalSet::INSTANCE - SignalSet::PROFILING)?;

        entities.push(self.cache.entity);
        self.profiling_watch = None;
        if self.plan.may_profile {
            self.profiling_watch = self.start_watch(&entities, SignalSet::PROFILING)?;
        }
        self.cache.refused = self.refusals(self.board_watch.as_ref());
        Ok(())
    }

    /// The GPU instances that have a compute instance, which are those that NVML lists.
    fn usable_instances(&self) -> impl Iterator<Item = &MigEntry> {
        let instances = self.hierarchy.children(self.cache.entity, api::GPU_INSTANCE);
        instances.filter(|instance| self.compute_instances(instance).count() > 0)
    }

    fn compute_instances(&self, instance: &MigEntry) -> impl Iterator<Item = &MigEntry> {
        self.hierarchy.children(instance.entity, api::COMPUTE_INSTANCE)
    }

    fn open_instance(&self, instance: &MigEntry) -> OpenedInstance {
        let dcgm = &self.cache.dcgm;
        let text = |entity, id| dcgm.read_live(entity, id, RawValue::text).ok();
        let parts = self.compute_instances(instance);
        let info = MigInfo {
            id: instance.instance_id,
            profile: text(instance.entity, identity::NAME).and_then(|name| mig_profile(&name)),
            slices: Some(instance.slices),
            board_slices: None,
            uuids: parts.filter_map(|part| text(part.entity, identity::UUID)).collect(),
        };
        let refused = self.refusals(self.instances_watch.as_ref());
        let device = CacheReader::new(dcgm.clone(), instance.entity, refused);
        OpenedInstance { info, device: Box::new(device) }
    }

    fn watch_asked_ids(&self, period: Duration) -> Result<FieldWatch, Unknown> {
        let mut watch = FieldWatch::new(self.cache.dcgm.clone(), &[self.cache.entity])?;
        watch.add(self.asked_ids.clone(), period)?;
        Ok(watch)
    }

    fn read_asked_field(&self, id: u16) -> FieldReading {
        let mut values = [RawValue::EMPTY];
        self.cache.dcgm.fetch(self.cache.entity, &[id], api::CACHED, &mut values)?;
        values[0].field_value()
    }
}

impl Device for DcgmBoard {
    fn queries(&self) -> Vec<Query> {
        let signals = SignalSet::of(&[Signal::MigInstances]);
        let mut queries = vec![Query::new("dcgmGetGpuInstanceHierarchy", signals)];
        queries.extend(self.cache.queries());
        queries
    }

    fn read(&mut self, query: usize, wanted: SignalSet, output: &mut TickOutput) {
        if query == 0 {
            let count = self.read_layout(output);
            output.readings.set(Signal::MigInstances, count);
        } else {
            self.cache.read(query - 1, wanted, output);
        }
    }

    fn fields(&mut self, ids: &[u16], period: Duration) -> Vec<(u16, FieldReading)> {
        let ids: Vec<_> = ids.iter().copied().filter(|&id| !is_in_nvml(id)).collect();
        let lacks_watch = self.asked_watch.is_none() && !ids.is_empty();
        if self.asked_ids != ids || lacks_watch {
            self.asked_ids = ids;
            self.asked_watch = None;
            self.asked_watch = self.watch_asked_ids(period).ok();
            self.cache.dcgm.update_all_fields();
        }
        self.asked_ids.iter().map(|&id| (id, self.read_asked_field(id))).collect()
    }

    fn instances(&mut self) -> Result<Vec<OpenedInstance>, Unknown> {
        Ok(self.usable_instances().map(|instance| self.open_instance(instance)).collect())
    }
}
