//! The GPUs that a library refuses to read, and why.

use gpuwarden_sampler::{GpuInfo, Unknown};

use crate::sources::{DriverRole, DriverState};

struct Failure {
    role: DriverRole,
    index: u32,
    /// `None` for a GPU that will not open.
    uuid: Option<String>,
    cause: Unknown,
}

impl Failure {
    /// `has_index` is whether what the driver says of the GPU's index is about this GPU.
    fn is_of(&self, gpu: &GpuInfo, has_index: bool) -> bool {
        match &self.uuid {
            Some(uuid) => *uuid == gpu.uuid,
            None => has_index && self.index == gpu.index,
        }
    }
}

/// A failure stands until its GPU gives a value again. It outlasts a new start of the library,
/// which the sampler makes again and again while a GPU will not open.
#[derive(Default)]
pub(crate) struct Failures(Vec<Failure>);

impl Failures {
    pub(crate) fn add(&mut self, role: DriverRole, index: u32, uuid: Option<&str>, cause: Unknown) {
        self.0.retain(|known| {
            let has_same_uuid = uuid.is_some() && known.uuid.as_deref() == uuid;
            // NVML drops a lost GPU and gives its index to another, while DCGM may still list it.
            let is_displaced =
                known.index == index && (role == DriverRole::Main || known.uuid.is_none());
            known.role != role || !(has_same_uuid || is_displaced)
        });
        self.0.push(Failure { role, index, uuid: uuid.map(String::from), cause });
    }

    pub(crate) fn driver_changed(
        &mut self,
        role: DriverRole,
        before: &DriverState,
        after: &DriverState,
    ) {
        let lists_as_many = before.is_up() && before.listed() == after.listed();
        // NVML may not even start while a GPU is dead, and DCGM's cache would revive that GPU.
        let still_holds =
            lists_as_many || (role == DriverRole::Supplement && *after != DriverState::Paused);
        if !still_holds {
            self.0.retain(|failure| failure.role != role);
        }
    }

    /// The main source has opened this GPU, so no other GPU has its index.
    pub(crate) fn found(&mut self, gpu: &GpuInfo) {
        self.0.retain(|failure| {
            let is_this_gpu = failure.uuid.as_deref() == Some(&gpu.uuid);
            failure.role != DriverRole::Main || is_this_gpu == (failure.index == gpu.index)
        });
    }

    /// An index of the supplement's names a GPU only if both libraries list the same GPUs.
    pub(crate) fn drop_ambiguous(&mut self, drivers: &[DriverState; 2]) {
        if let [DriverState::Up { gpus: main, .. }, DriverState::Up { gpus: supplement, .. }] =
            drivers
            && main != supplement
        {
            self.0.retain(|failure| failure.role == DriverRole::Main || failure.uuid.is_some());
        }
    }

    pub(crate) fn answered(&mut self, role: DriverRole, gpu: &GpuInfo) {
        self.0.retain(|failure| failure.role != role || !failure.is_of(gpu, true));
    }

    pub(crate) fn forget(&mut self, uuid: &str) {
        self.0.retain(|failure| failure.uuid.as_deref() != Some(uuid));
    }

    /// Why the main source cannot read the GPU at that index.
    pub(crate) fn at_index(&self, index: u32) -> Option<Unknown> {
        let is_there =
            |failure: &&Failure| failure.role == DriverRole::Main && failure.index == index;
        self.0.iter().find(is_there).map(|failure| failure.cause)
    }

    /// Why the GPU cannot be read. The supplement's cause comes first, since it reports only a dead GPU.
    pub(crate) fn of(&self, gpu: &GpuInfo, has_index: bool) -> Option<Unknown> {
        let failures = self.0.iter().filter(|failure| failure.is_of(gpu, has_index));
        failures.max_by_key(|failure| failure.role).map(|failure| failure.cause)
    }

    /// Whether whatever the main source still says of the GPU is old.
    pub(crate) fn is_dead_to_supplement(&self, gpu: &GpuInfo) -> bool {
        self.0
            .iter()
            .any(|failure| failure.role == DriverRole::Supplement && failure.is_of(gpu, true))
    }
}
