//! What an adapter is given about a pod, and what it answers.

use gpuwarden_model::allocation::{HeldDevice, Problem, Share};
use gpuwarden_model::device::DeviceRef;

use crate::kubernetes::claims::ClaimResult;
use crate::kubernetes::offer::Offer;
use crate::kubernetes::pod::Pod;
use crate::kubernetes::pod_resources::PodResources;
use crate::kubernetes::slices::SliceDevices;

pub(super) const MEBIBYTE: f64 = 1_048_576.0;

/// `GPU-` and 36 characters.
pub(super) const GPU_UUID_BYTES: usize = 40;

pub(in crate::kubernetes) struct Evidence<'a> {
    pub(in crate::kubernetes) pod: &'a Pod,
    /// What the kubelet lists for it.
    pub(in crate::kubernetes) resources: &'a PodResources,
    pub(in crate::kubernetes) offer: &'a Offer,
    /// What its ResourceClaims have been given. `None` if they have not been read.
    pub(in crate::kubernetes) claimed: Option<&'a [ClaimResult]>,
    /// `None` if the node's ResourceSlices have not been read.
    pub(in crate::kubernetes) slices: Option<&'a SliceDevices>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::kubernetes) struct Holding {
    pub(in crate::kubernetes) devices: Vec<HeldDevice>,
    /// The GPUs that it may hold, or holds an unknown part of.
    pub(in crate::kubernetes) doubtful: Vec<DeviceRef>,
    /// Whether it may hold any other GPU too.
    pub(in crate::kubernetes) may_hold_more: bool,
    pub(in crate::kubernetes) problem: Option<Problem>,
}

impl Holding {
    pub(super) fn add(&mut self, device: DeviceRef, share: Share) {
        self.devices.push(HeldDevice { device, share });
    }

    /// `why` completes "a pod has ...".
    pub(super) fn add_doubt(&mut self, device: DeviceRef, why: &str) {
        self.doubtful.push(device);
        self.problem = Some(Problem::new(
            format!("a pod has {why}"),
            "Until it ends, that GPU's holders are unknown, and pods are billed by their processes there",
        ));
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.devices.extend(other.devices);
        self.doubtful.extend(other.doubtful);
        self.may_hold_more |= other.may_hold_more;
        self.problem = self.problem.take().or(other.problem);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.devices.is_empty() && self.is_certain()
    }

    pub(in crate::kubernetes) fn is_certain(&self) -> bool {
        self.doubtful.is_empty() && !self.may_hold_more
    }
}

/// A number above zero, as an annotation has it.
pub(super) fn positive(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0)
}
