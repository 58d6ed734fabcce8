//! Volcano's vGPU plugin. Its annotation has HAMi's form, but the operator chooses the unit of memory.

use gpuwarden_model::allocation::Share;

use super::hami::read_devices;
use super::holding::{Evidence, Holding};

pub(super) const RESOURCE: &str = "volcano.sh/vgpu-number";
const DEVICES: &str = "volcano.sh/vgpu-ids-new";

/// The plugin offers one of these for each unit of a GPU's memory.
const MEMORY_RESOURCE: &str = "volcano.sh/vgpu-memory";

pub(super) const KEYS: [&str; 1] = [DEVICES];

pub(super) fn read(evidence: &Evidence) -> Option<Holding> {
    let share_of = |uuid: &str, units: f64| {
        let units_on_gpu = evidence.offer.count(MEMORY_RESOURCE, uuid)?;
        Some(Share::Fraction(units / f64::from(units_on_gpu)))
    };
    read_devices(evidence.pod.sharing.get(DEVICES)?, share_of)
}
