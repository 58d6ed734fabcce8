//! Dynamic resource allocation. A pod holds what its ResourceClaims have been given for as long as it
//! runs, whichever of its containers name them.

use gpuwarden_model::allocation::Share;
use gpuwarden_model::device::DeviceRef;

use super::holding::{Evidence, Holding};
use crate::kubernetes::claims::ClaimResult;
use crate::kubernetes::slices::SliceDevice;

pub(super) fn read(evidence: &Evidence) -> Holding {
    let mut holding = Holding::default();
    if evidence.pod.claims.is_empty() {
        return holding;
    }
    let Some(claimed) = evidence.claimed else {
        // The kubelet starts no pod whose claims are missing.
        return if evidence.pod.has_started { with_unread_claims(evidence) } else { holding };
    };

    for result in claimed.iter().filter(|result| result.is_gpu_for_work()) {
        match evidence.slices.and_then(|slices| slices.get(&result.device())) {
            // It is a virtual machine's, and the driver does not list it.
            Some(SliceDevice { is_passed_through: true, .. }) => {}
            Some(device @ SliceDevice { uuid: Some(uuid), .. }) => {
                holding.add(DeviceRef::parse(uuid), share(result, device));
            }
            Some(SliceDevice { parent_uuid: Some(board), .. }) => holding.add_doubt(
                DeviceRef::parse(board),
                "a MIG instance that was made on demand, which DRA does not name",
            ),
            _ => holding.may_hold_more = true,
        }
    }
    holding
}

/// The most that the claim takes of any of the device's capacities. Most claims take the whole device.
fn share(result: &ClaimResult, device: &SliceDevice) -> Share {
    let consumed = result.consumed_capacity.iter();
    let fractions =
        consumed.filter_map(|(name, amount)| Some(amount.0 / device.capacity.get(name)?));
    let largest = fractions.filter(|&fraction| fraction > 0.0).reduce(f64::max);
    largest.map_or(Share::WHOLE, |fraction| Share::Fraction(fraction.min(1.0)))
}

/// Only a claim says whether it is a monitor's, so every GPU that it may be for is in doubt.
fn with_unread_claims(evidence: &Evidence) -> Holding {
    let Some(slices) = evidence.slices else {
        return Holding { may_hold_more: true, ..Holding::default() };
    };
    let listed = evidence.resources.claimed_gpus();
    let possible = slices.iter().filter(|(name, device)| {
        !device.is_passed_through
            && (listed.is_empty() || listed.iter().any(|gpu| gpu.device == *name))
    });
    let uuids =
        possible.filter_map(|(_, device)| device.uuid.as_ref().or(device.parent_uuid.as_ref()));
    Holding { doubtful: uuids.map(|uuid| DeviceRef::parse(uuid)).collect(), ..Holding::default() }
}
