//! Alibaba's GPU sharing. Annotations give the GPU's minor, and its memory and the pod's in one unit.

use gpuwarden_model::allocation::Share;
use gpuwarden_model::device::DeviceRef;

use super::holding::{Evidence, Holding, positive};

pub(super) const RESOURCE: &str = "aliyun.com/gpu-mem";
const MINOR: &str = "ALIYUN_COM_GPU_MEM_IDX";
const OF_POD: &str = "ALIYUN_COM_GPU_MEM_POD";
const OF_GPU: &str = "ALIYUN_COM_GPU_MEM_DEV";

pub(super) const KEYS: [&str; 3] = [MINOR, OF_POD, OF_GPU];

pub(super) fn read(evidence: &Evidence) -> Option<Holding> {
    let annotations = &evidence.pod.sharing;
    let minor = annotations.get(MINOR)?.parse().ok()?;
    let fraction = positive(annotations.get(OF_POD)?)? / positive(annotations.get(OF_GPU)?)?;

    let mut holding = Holding::default();
    holding.add(DeviceRef::Minor((minor, None)), Share::Fraction(fraction));
    Some(holding)
}
