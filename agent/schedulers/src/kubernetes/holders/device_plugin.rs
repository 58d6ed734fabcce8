//! Device plugins whose ids name the GPU, as NVIDIA's and GKE's do. With time slices or MPS, they offer
//! several replicas of each GPU.

use gpuwarden_model::allocation::Share;
use gpuwarden_model::device::DeviceRef;

use super::holding::{Evidence, GPU_UUID_BYTES, Holding};
use crate::kubernetes::offer::replicated_device;
use crate::kubernetes::pod_resources::PodResources;

/// Plugins such as HAMi's append a number to a UUID, which need not be that of the GPU they give out.
fn names_a_gpu(id: &str) -> bool {
    match DeviceRef::parse(id) {
        DeviceRef::Uuid(uuid) => {
            uuid.starts_with("MIG-") || (uuid.starts_with("GPU-") && uuid.len() <= GPU_UUID_BYTES)
        }
        _ => true,
    }
}

pub(super) fn has_opaque_ids(evidence: &Evidence) -> bool {
    evidence.resources.gpu_ids().any(|(_, id)| !names_a_gpu(id))
}

/// Whether the pod's share depends on how many devices a plugin offers for each GPU.
pub(in crate::kubernetes) fn needs_offer(resources: &PodResources) -> bool {
    resources.gpu_ids().any(|(_, id)| replicated_device(id).is_some() || !names_a_gpu(id))
}

pub(super) fn read(evidence: &Evidence) -> Holding {
    let mut ids: Vec<_> = evidence.resources.gpu_ids().filter(|(_, id)| names_a_gpu(id)).collect();
    // The kubelet's order varies.
    ids.sort_unstable();
    ids.dedup();

    // It never lists what only an init container has.
    let mut holding =
        Holding { may_hold_more: ids.len() < evidence.pod.init_gpus, ..Holding::default() };
    for (resource, id) in ids {
        let device = DeviceRef::parse(id);
        let Some(replicated) = replicated_device(id) else {
            holding.add(device, Share::WHOLE);
            continue;
        };
        match evidence.offer.count(resource, replicated) {
            Some(replicas) => holding.add(device, Share::Fraction(1.0 / f64::from(replicas))),
            None => holding
                .add_doubt(device, "a slice of a GPU, and the kubelet does not say of how many"),
        }
    }
    holding
}
