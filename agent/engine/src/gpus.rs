//! The node's GPUs and their MIG instances, and which of them each Xid is about.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::SamplingSettings;
use gpuwarden_model::device::{Inventory, KnownDevice};
use gpuwarden_model::pci::PciAddress;
use gpuwarden_model::xid::{XidOrigin, XidReport};
use gpuwarden_sampler::{GpuInfo, MigInfo, Signal};

use super::activity::Activity;
use super::gpu::Gpu;
use super::health::{Anomalies, Component};
use super::xids::{Room, Xids};
use super::{DeviceXids, instance_key};

/// Of NVSwitches, and of GPUs that have never answered. As many again are counted if an Xid is grave.
const MAX_OTHER_DEVICES: usize = 16;

#[derive(Default)]
pub(super) struct Gpus {
    /// Boards by UUID, which stay once seen, and their instances by `instance_key`.
    pub(super) all: BTreeMap<String, Gpu>,
    /// A GPU that fails early is known only to the kernel.
    unlisted: BTreeMap<PciAddress, Xids>,
    switches: BTreeMap<PciAddress, Xids>,
}

/// A GPU that fails from the start never tells its UUID, but must be seen to be down.
pub(super) fn nameless(index: u32) -> Arc<GpuInfo> {
    let mut info = GpuInfo::default();
    info.index = index;
    info.into()
}

pub(super) fn address(info: &GpuInfo) -> Option<PciAddress> {
    PciAddress::parse(info.pci_bus_id.as_deref()?)
}

impl Gpus {
    pub(super) fn boards(&self) -> impl Iterator<Item = &Gpu> {
        self.all.values().filter(|gpu| gpu.mig.is_none())
    }

    pub(super) fn instances<'a>(&'a self, board: &'a Gpu) -> impl Iterator<Item = &'a Gpu> {
        board.instances.iter().filter_map(|key| self.all.get(key))
    }

    /// A board and its instances.
    pub(super) fn family(&mut self, uuid: &str) -> impl Iterator<Item = &mut Gpu> {
        self.all.values_mut().filter(move |gpu| gpu.info.uuid == uuid)
    }

    /// A board from an earlier run, which the driver has yet to name.
    pub(super) fn remember(&mut self, info: GpuInfo) -> &mut Gpu {
        let gpu = self.all.entry(info.uuid.clone()).or_insert_with(|| Gpu::new(info.into(), None));
        gpu.superseded = true;
        gpu
    }

    /// The board that the driver now lists at that address.
    pub(super) fn listed_at(&self, pci: PciAddress) -> Option<&Gpu> {
        self.boards().find(|gpu| gpu.is_listed && gpu.address() == Some(pci))
    }

    /// Whether what the driver says of that index is about that board, as far as we can tell.
    pub(super) fn has_index(&self, key: &str, index: u32) -> bool {
        let there = self.boards().filter(|own| own.info.index == index);
        there
            .max_by_key(|own| (own.is_listed, !own.superseded))
            .is_none_or(|own| own.info.uuid == key)
    }

    pub(super) fn found(&mut self, info: GpuInfo) {
        let info = Arc::new(info);
        for gpu in self.all.values_mut() {
            if gpu.info.uuid == info.uuid {
                if gpu.address() != address(&info) {
                    gpu.rules.pcie = Default::default();
                }
                gpu.info = info.clone();
                gpu.superseded = false;
            } else {
                gpu.superseded |= gpu.info.index == info.index
                    || (info.minor.is_some() && gpu.info.minor == info.minor);
            }
        }
        self.all
            .entry(info.uuid.clone())
            .or_insert_with(|| {
                let mut gpu = Gpu::new(info.clone(), None);
                gpu.is_new = true;
                gpu.xids =
                    address(&info).and_then(|pci| self.unlisted.remove(&pci)).unwrap_or_default();
                gpu
            })
            .is_listed = true;
    }

    /// The keys of a board's instances that are not in `layout`. An id may return as another's.
    pub(super) fn gone(&self, uuid: &str, layout: &[MigInfo]) -> Vec<String> {
        let keys = self.all.get(uuid).into_iter().flat_map(|board| &board.instances);
        let is_gone = |key: &&String| {
            let mig = self.all.get(*key).and_then(|instance| instance.mig.as_ref());
            mig.is_some_and(|mig| !layout.contains(mig))
        };
        keys.filter(is_gone).cloned().collect()
    }

    pub(super) fn divide(&mut self, uuid: &str, layout: Vec<MigInfo>) {
        self.gone(uuid, &layout).iter().for_each(|key| drop(self.all.remove(key)));
        let Some(board) = self.all.get_mut(uuid) else { return };
        board.instances = layout.iter().map(|mig| instance_key(uuid, mig.id)).collect();
        let (info, doubt) = (board.info.clone(), board.doubt);
        for mig in layout {
            let key = instance_key(uuid, mig.id);
            self.all.entry(key).or_insert_with(|| {
                let mut instance = Gpu::new(info.clone(), Some(mig));
                instance.doubt = doubt;
                instance
            });
        }
    }

    /// `listed` is the number of boards that the driver lists.
    pub(super) fn inventory(
        &self,
        listed: u32,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Inventory<'_> {
        let known = self.all.iter().map(|(key, gpu)| KnownDevice {
            key,
            info: &gpu.info,
            mig: gpu.mig.as_deref(),
            numbered: !gpu.superseded,
        });
        let boards = || self.boards().filter(|board| !board.superseded);
        let whole = (0..listed).all(|index| boards().any(|board| board.info.index == index))
            && boards().all(|board| self.knows_instances(board, now, sampling) != Some(false));
        Inventory { known: known.collect(), whole }
    }

    /// For a board in MIG mode, whether all of its instances are known. Otherwise `None`.
    pub(super) fn knows_instances(
        &self,
        board: &Gpu,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<bool> {
        let value = |signal| board.value(signal, now, sampling);
        // Whoever may not see the whole board's memory may not see all its instances.
        (value(Signal::MigMode) == Some(1.0)).then(|| {
            !board.is_denied(Signal::MemoryUsed)
                && value(Signal::MigInstances) == Some(board.instances.len() as f64)
        })
    }

    /// For a board in MIG mode: active if any instance is, and inactive if all are.
    pub(super) fn activity_of_instances(
        &self,
        board: &Gpu,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<Activity> {
        let all_known = self.knows_instances(board, now, sampling)?;
        let any =
            |activity| self.instances(board).any(|own| own.activity(now, sampling) == activity);
        Some(match all_known {
            _ if any(Activity::Active) => Activity::Active,
            true if !any(Activity::Unknown) => Activity::Inactive,
            _ => Activity::Unknown,
        })
    }

    fn uuid_at(&self, pci: PciAddress) -> Option<String> {
        let remembered = || self.boards().find(|gpu| gpu.address() == Some(pci));
        self.listed_at(pci).or_else(remembered).map(|gpu| gpu.info.uuid.clone())
    }

    /// Returns what the report is about, and whether it is news.
    pub(super) fn count_xid(
        &mut self,
        at: Duration,
        report: &XidReport,
    ) -> Option<(Component, bool)> {
        let count = |others: &mut BTreeMap<PciAddress, Xids>, pci: &PciAddress| {
            let limit = if report.is_grave() { 2 * MAX_OTHER_DEVICES } else { MAX_OTHER_DEVICES };
            if others.len() >= limit && !others.contains_key(pci) {
                return report.count > 0;
            }
            others.entry(*pci).or_default().observe(at, report, Room::Grave)
        };
        let uuid = match &report.origin {
            XidOrigin::Event { uuid } => uuid.to_string(),
            XidOrigin::SwitchLog(pci) => {
                return Some((Component::Switch(pci.to_string()), count(&mut self.switches, pci)));
            }
            XidOrigin::GpuLog(pci) => match self.uuid_at(*pci) {
                Some(uuid) => uuid,
                None => {
                    return Some((
                        Component::Unlisted(pci.to_string()),
                        count(&mut self.unlisted, pci),
                    ));
                }
            },
        };
        let board = self.all.get_mut(&uuid)?;
        let is_new = board.xids.observe(at, report, Room::Catalogue);
        board.rules.xid(at, report.code);
        self.family(&uuid).for_each(|gpu| gpu.doubt.raise(at));
        Some((Component::Gpu(uuid), is_new))
    }

    pub(super) fn unlisted_gpus(&self, now: Duration, anomalies: &Anomalies) -> Vec<DeviceXids> {
        describe_devices(&self.unlisted, Component::Unlisted, now, anomalies)
    }

    pub(super) fn switches(&self, now: Duration, anomalies: &Anomalies) -> Vec<DeviceXids> {
        describe_devices(&self.switches, Component::Switch, now, anomalies)
    }
}

/// Those with an Xid in this run, and those with an anomaly from before it.
fn describe_devices(
    devices: &BTreeMap<PciAddress, Xids>,
    part_at: fn(String) -> Component,
    now: Duration,
    anomalies: &Anomalies,
) -> Vec<DeviceXids> {
    let mut addresses: BTreeSet<PciAddress> = devices.keys().copied().collect();
    for raised in &anomalies.raised {
        if let Component::Unlisted(address) | Component::Switch(address) = &raised.part
            && raised.part == part_at(address.clone())
        {
            addresses.extend(PciAddress::parse(address));
        }
    }
    let describe = |pci: PciAddress| DeviceXids {
        pci,
        xids: devices.get(&pci).map(|xids| xids.counts(now)).unwrap_or_default(),
        anomalies: anomalies.of(&part_at(pci.to_string())),
    };
    addresses.into_iter().map(describe).collect()
}
