//! HAMi. Its scheduler records each pod's GPUs in an annotation.

use gpuwarden_model::allocation::Share;
use gpuwarden_model::device::DeviceRef;

use super::holding::{Evidence, GPU_UUID_BYTES, Holding, MEBIBYTE, positive};

const DEVICES: &str = "hami.io/vgpu-devices-allocated";

pub(super) const KEYS: [&str; 1] = [DEVICES];

/// The operator chooses the resource's name, but its ids are always a UUID and a number.
pub(super) fn has_served(evidence: &Evidence) -> bool {
    evidence.resources.gpu_ids().any(|(_, id)| {
        let number = id.get(GPU_UUID_BYTES..).and_then(|rest| rest.strip_prefix('-'));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    })
}

pub(super) fn read(evidence: &Evidence) -> Option<Holding> {
    let in_mebibytes = |_: &str, size| Some(Share::MemoryBytes(size * MEBIBYTE));
    read_devices(evidence.pod.sharing.get(DEVICES)?, in_mebibytes)
}

/// `list` has `UUID,TYPE,MEMORY,CORES:` for each device, and `;` between containers. A pod pays for its
/// memory, which `share_of` turns into a share, or for the whole GPU if it has all the cores.
pub(super) fn read_devices(
    list: &str,
    share_of: impl Fn(&str, f64) -> Option<Share>,
) -> Option<Holding> {
    let mut holding = Holding::default();
    for item in list.split([':', ';']).filter(|item| !item.is_empty()) {
        let fields: Vec<&str> = item.split(',').collect();
        let [uuid, _type, memory, cores, ..] = fields[..] else { return None };

        if let Some((board, _slot)) = uuid.split_once('[') {
            holding
                .add_doubt(DeviceRef::parse(board), "a MIG instance that its plugin does not name");
        } else if positive(cores) >= Some(100.0) {
            holding.add(DeviceRef::parse(uuid), Share::WHOLE);
        } else if let Some(share) = positive(memory).and_then(|size| share_of(uuid, size)) {
            holding.add(DeviceRef::parse(uuid), share);
        } else {
            holding.add_doubt(DeviceRef::parse(uuid), "a part of a GPU whose size cannot be read");
        }
    }
    (!holding.is_empty()).then_some(holding)
}
