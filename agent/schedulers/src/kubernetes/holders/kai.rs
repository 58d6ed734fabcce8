//! The KAI scheduler. A reservation pod takes a GPU from the device plugin, and the pods that share the
//! GPU have the same group in a label.

use std::collections::BTreeMap;

use gpuwarden_model::allocation::Share;
use gpuwarden_model::device::DeviceRef;

use super::holding::{Holding, MEBIBYTE, positive};
use crate::kubernetes::pod::Pod;

/// A pod with parts of several GPUs has a label `runai-gpu-group/GROUP` for each.
const GROUP: &str = "runai-gpu-group";
const FRACTION: &str = "gpu-fraction";
const MEBIBYTES: &str = "gpu-memory";

pub(super) const KEYS: [&str; 2] = [FRACTION, MEBIBYTES];

pub(super) fn is_group_label(key: &str) -> bool {
    key.strip_prefix(GROUP).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn groups(pod: &Pod) -> impl Iterator<Item = &String> {
    pod.sharing.iter().filter(|(key, _)| is_group_label(key)).map(|(_, group)| group)
}

/// Whatever its namespace is. KAI deletes the sharers when their reservation pod goes.
pub(in crate::kubernetes) fn may_be_reservation(pod: &Pod) -> bool {
    pod.sharing.contains_key(GROUP) && !pod.gpu_resources.is_empty()
}

/// Its namespace is what tells it from a tenant's pod with the same label.
pub(in crate::kubernetes) fn is_reservation(pod: &Pod, kai_namespaces: &[String]) -> bool {
    let namespace = pod.details.namespace.as_ref();
    namespace.is_some_and(|name| kai_namespaces.contains(name)) && pod.sharing.contains_key(GROUP)
}

/// What each group's reservation pod has.
#[derive(Default)]
pub(in crate::kubernetes) struct Reservations(BTreeMap<String, Holding>);

impl Reservations {
    pub(super) fn add(&mut self, reservation: &Pod, holding: Holding) {
        if let Some(group) = reservation.sharing.get(GROUP) {
            self.0.insert(group.clone(), holding);
        }
    }

    /// The GPUs that are reserved for none of these pods. They are not free, so someone may hold them.
    pub(in crate::kubernetes) fn without_sharers<'a>(
        mut self,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> impl Iterator<Item = DeviceRef> {
        for group in pods.flat_map(groups) {
            self.0.remove(group);
        }
        self.0.into_values().flat_map(|reserved| reserved.devices).map(|held| held.device)
    }

    pub(super) fn shares_of(&self, pod: &Pod) -> Holding {
        let amount = |key| pod.sharing.get(key).and_then(|text| positive(text));
        let fraction = amount(FRACTION).map(|fraction| Share::Fraction(fraction.min(1.0)));
        let share = fraction.or(amount(MEBIBYTES).map(|size| Share::MemoryBytes(size * MEBIBYTE)));

        let mut holding = Holding::default();
        for reserved in groups(pod).filter_map(|group| self.0.get(group)) {
            holding.may_hold_more |= reserved.devices.is_empty();
            for device in reserved.devices.iter().map(|held| held.device.clone()) {
                match share {
                    Some(share) => holding.add(device, share),
                    None => holding
                        .add_doubt(device, "a part of a GPU from KAI, and does not say how much"),
                }
            }
        }
        holding
    }
}
