//! The schedulers' names for GPUs and MIG instances, and which of the node's each one means.

use std::sync::Arc;

use gpuwarden_sampler::{GpuInfo, MigInfo};

/// A board's number, and the id of a GPU instance on it.
pub type DeviceNumber = (u32, Option<u32>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceRef {
    /// A GPU's, or a compute instance's.
    Uuid(String),
    /// A GPU instance, by its board's UUID.
    Instance(String, u32),
    /// By the `N` of `/dev/nvidiaN`.
    Minor(DeviceNumber),
    /// By NVML's index.
    Index(DeviceNumber),
    /// By its position among the devices that Slurm detects.
    Detected(usize, Arc<SlurmDeviceOrder>),
}

/// Slurm sorts what it detects by device file, and then by NVML's index if NVML found it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmDeviceOrder {
    /// By minor. With none, it takes every device.
    pub only: Vec<DeviceNumber>,
    /// `None` where it may have used NVML or not.
    pub by_index: Option<bool>,
    /// Of the node's `Gres`. Slurm drops the GPUs of other types, and keeps its count if one is lost.
    pub types: Vec<String>,
    pub count: usize,
}

/// One of the node's boards or instances.
#[derive(Clone, Copy)]
pub struct KnownDevice<'a> {
    pub key: &'a str,
    pub info: &'a GpuInfo,
    pub mig: Option<&'a MigInfo>,
    /// Whether it still has its index and its minor, which a board that has gone may not.
    pub numbered: bool,
}

pub struct Inventory<'a> {
    pub known: Vec<KnownDevice<'a>>,
    /// Whether no GPU or instance is missing. One that is would shift the others' positions.
    pub whole: bool,
}

impl KnownDevice<'_> {
    fn place(&self, number: Option<u32>) -> Option<DeviceNumber> {
        Some((number.filter(|_| self.numbered)?, self.mig.map(|mig| mig.id)))
    }
}

impl DeviceRef {
    /// Reads the device ids of NVIDIA's and GKE's plugins. Replicas of one GPU are that GPU.
    pub fn parse(id: &str) -> Self {
        let id = id.split("::").next().and_then(|id| id.split("/vgpu").next()).unwrap_or(id);
        let place = |text: &str, separator: &str| match text.split_once(separator) {
            Some((board, instance)) => Some((board.parse().ok()?, Some(instance.parse().ok()?))),
            None => Some((text.parse().ok()?, None)),
        };
        let before_r470 = || {
            let mut parts = id.strip_prefix("MIG-")?.split('/');
            Some(Self::Instance(parts.next()?.into(), parts.next()?.parse().ok()?))
        };
        (id.strip_prefix("nvidia").and_then(|rest| place(rest, "/gi")).map(Self::Minor))
            .or_else(|| place(id, ".").map(Self::Index))
            .or_else(before_r470)
            .unwrap_or_else(|| Self::Uuid(id.into()))
    }

    pub fn find<'a>(&self, inventory: &Inventory<'a>) -> Option<&'a str> {
        let matches = |own: &&KnownDevice| match (self, own.mig) {
            (Self::Uuid(uuid), None) => own.info.uuid == *uuid,
            (Self::Uuid(uuid), Some(mig)) => mig.uuids.contains(uuid),
            (Self::Instance(uuid, id), Some(mig)) => own.info.uuid == *uuid && mig.id == *id,
            (Self::Minor(place), _) => own.place(own.info.minor) == Some(*place),
            (Self::Index(place), _) => own.place(Some(own.info.index)) == Some(*place),
            _ => false,
        };
        match self {
            Self::Detected(position, lineup) => lineup.sorted(inventory)?.get(*position).copied(),
            _ => inventory.known.iter().find(matches).map(|own| own.key),
        }
    }
}

impl SlurmDeviceOrder {
    fn sorted<'a>(&self, inventory: &Inventory<'a>) -> Option<Vec<&'a str>> {
        let sorted = |guess| self.sorted_by(self.by_index.unwrap_or(guess), inventory);
        sorted(true).filter(|one| self.by_index.is_some() || Some(one) == sorted(false).as_ref())
    }

    fn sorted_by<'a>(&self, by_index: bool, inventory: &Inventory<'a>) -> Option<Vec<&'a str>> {
        let known = || inventory.known.iter().filter(|own| own.numbered);
        let mut devices = Vec::new();
        for own in known() {
            let place = own.place(own.info.minor)?;
            let divided = || known().any(|other| other.mig.is_some() && other.info == own.info);
            let count = own.mig.map_or(usize::from(!divided()), |mig| mig.uuids.len());
            if self.only.is_empty() || self.only.contains(&place) {
                let order = (by_index.then_some(own.info.index), place);
                let model =
                    own.info.model.as_deref().unwrap_or_default().to_lowercase().replace(' ', "_");
                let has_type =
                    own.mig.is_some() || self.types.iter().any(|kind| model.contains(kind));
                devices.extend(std::iter::repeat_n((order, own.key, has_type), count));
            }
        }
        devices.sort();
        if devices.len() != self.count {
            devices.retain(|&(.., has_type)| has_type);
        }
        (inventory.whole && devices.len() == self.count)
            .then(|| devices.into_iter().map(|(_, key, _)| key).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three boards whose minors run opposite to their indexes. The second has two instances, and
    /// the first of those has two compute instances.
    fn find(device: &DeviceRef, whole: bool) -> Option<&'static str> {
        let boards = [0, 1, 2].map(|index| {
            let mut info = GpuInfo::default();
            (info.index, info.minor, info.uuid) = (index, Some(2 - index), format!("GPU-{index}"));
            info.model = Some(if index == 0 { "NVIDIA T400" } else { "NVIDIA A100 PCIe" }.into());
            info
        });
        let instances = [(3, &["MIG-a", "MIG-b"][..]), (5, &["MIG-c"])].map(|(id, uuids)| {
            let mut mig = MigInfo::default();
            (mig.id, mig.uuids) = (id, uuids.iter().map(|&uuid| uuid.into()).collect());
            mig
        });
        let keys = ["0", "1", "1/3", "1/5", "2"];
        let parts =
            [(0, None), (1, None), (1, instances.first()), (1, instances.last()), (2, None)];
        let known = keys.into_iter().zip(parts).map(|(key, (board, mig))| KnownDevice {
            key,
            info: &boards[board],
            mig,
            numbered: true,
        });
        let found = device.find(&Inventory { known: known.collect(), whole })?;
        keys.into_iter().find(|&key| key == found)
    }

    #[test]
    fn every_plugins_ids_lead_to_the_right_device() {
        for (id, expected) in [
            ("GPU-2", Some("2")),
            ("GPU-2::7", Some("2")),
            ("MIG-b", Some("1/3")),
            ("MIG-c::0", Some("1/5")),
            ("MIG-GPU-1/5/0", Some("1/5")),
            ("nvidia0", Some("2")),
            ("nvidia2/vgpu3", Some("0")),
            ("nvidia1/gi5", Some("1/5")),
            ("nvidia1/gi3/vgpu1", Some("1/3")),
            ("0", Some("0")),
            ("1.5", Some("1/5")),
            ("nvidia1/gi4", None),
            ("GPU-9", None),
            ("", None),
        ] {
            assert_eq!(find(&DeviceRef::parse(id), true), expected, "{id}");
        }
    }

    #[test]
    fn slurms_positions_follow_the_way_that_it_detected_the_gpus() {
        let lineup = |only: &[DeviceNumber], by_index, count, whole| -> Vec<_> {
            let lineup = Arc::new(SlurmDeviceOrder {
                only: only.into(),
                by_index,
                types: vec!["a100_pcie".into()],
                count,
            });
            (0..).map_while(|n| find(&DeviceRef::Detected(n, lineup.clone()), whole)).collect()
        };
        assert_eq!(lineup(&[], Some(true), 5, true), ["0", "1/3", "1/3", "1/5", "2"]);
        assert_eq!(lineup(&[], Some(false), 5, true), ["2", "1/3", "1/3", "1/5", "0"]);
        assert_eq!(lineup(&[(0, None), (2, None)], Some(true), 2, true), ["0", "2"]);
        assert_eq!(lineup(&[], Some(true), 4, true), ["1/3", "1/3", "1/5", "2"], "a display card");
        assert_eq!(lineup(&[], None, 5, true), [""; 0], "two orders that differ");
        assert_eq!(lineup(&[(0, None)], None, 1, true), ["2"]);
        assert_eq!(lineup(&[], Some(true), 6, true), [""; 0], "a GPU that has gone");
        assert_eq!(lineup(&[], Some(true), 5, false), [""; 0], "a GPU that has not answered");
    }
}
