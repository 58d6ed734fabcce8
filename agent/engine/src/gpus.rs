//! The node's GPUs and their MIG instances, and which of them each Xid is about.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::SamplingSettings;
use gpuwarden_model::device::{Inventory, KnownDevice};
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_sampler::{ClassifiedXid, GpuInfo, MigInfo, PciAddress, Signal, XidOrigin};

use crate::activity::Activity;
use crate::gpu::{Gpu, pci_address};
use crate::health::{Anomalies, BoardEvent, Component};
use crate::snapshot::DeviceXids;
use crate::xid_counts::{ReservedCodes, XidCounts};

/// The most switches, and the most GPUs that have never answered, whose Xids are counted. There is
/// room for as many again with a grave Xid.
const MAX_OTHER_DEVICES: usize = 16;

/// An Xid that has been counted.
pub(crate) struct CountedXid {
    /// What it is about.
    pub(crate) component: Component,
    /// Whether it may tell of anything that the other channel has not.
    pub(crate) is_new: bool,
}

#[derive(Default)]
pub(crate) struct Gpus {
    /// Boards, which stay once seen, and their instances.
    pub(crate) all: BTreeMap<GpuKey, Gpu>,
    /// A GPU that fails early is known only to the kernel.
    unlisted: BTreeMap<PciAddress, XidCounts>,
    switches: BTreeMap<PciAddress, XidCounts>,
}

/// A GPU that fails from the start never tells its UUID, but must be seen to be down.
pub(crate) fn nameless_gpu(index: u32) -> Arc<GpuInfo> {
    Arc::new(GpuInfo { index, ..GpuInfo::default() })
}

impl Gpus {
    pub(crate) fn boards(&self) -> impl Iterator<Item = &Gpu> {
        self.all.values().filter(|gpu| gpu.mig.is_none())
    }

    pub(crate) fn instances<'a>(&'a self, board: &'a Gpu) -> impl Iterator<Item = &'a Gpu> {
        board.instances.iter().filter_map(|key| self.all.get(key))
    }

    /// A board from an earlier run, which the driver has yet to name.
    pub(crate) fn remember(&mut self, info: GpuInfo) -> &mut Gpu {
        let gpu = self
            .all
            .entry(GpuKey::board(&info.uuid))
            .or_insert_with(|| Gpu::new(info.into(), None));
        gpu.superseded = true;
        gpu
    }

    /// The board that the driver now lists at that address.
    pub(crate) fn listed_at(&self, pci: PciAddress) -> Option<&Gpu> {
        self.boards().find(|gpu| gpu.is_listed && gpu.address() == Some(pci))
    }

    /// Whether what the driver says of that index is about that board, as far as we can tell.
    pub(crate) fn has_index(&self, uuid: &str, index: u32) -> bool {
        let claimants = self.boards().filter(|board| board.info.index == index);
        let likeliest = claimants.max_by_key(|board| (board.is_listed, !board.superseded));
        likeliest.is_none_or(|board| board.info.uuid == uuid)
    }

    /// Takes in a board that the driver has opened.
    pub(crate) fn found(&mut self, info: GpuInfo) {
        let info = Arc::new(info);
        let address = pci_address(&info);
        for gpu in self.all.values_mut() {
            if gpu.info.uuid == info.uuid {
                if gpu.address() != address {
                    gpu.rules.notify(BoardEvent::Moved);
                }
                gpu.info = info.clone();
                gpu.superseded = false;
            } else {
                let has_same_minor = info.minor.is_some() && gpu.info.minor == info.minor;
                gpu.superseded |= gpu.info.index == info.index || has_same_minor;
            }
        }

        let board = self.all.entry(GpuKey::board(&info.uuid)).or_insert_with(|| {
            let mut board = Gpu::new(info.clone(), None);
            board.is_new = true;
            board.xids =
                address.and_then(|address| self.unlisted.remove(&address)).unwrap_or_default();
            board
        });
        board.is_listed = true;
    }

    /// The keys of a board's instances that are not in `layout`. An id may return as another's.
    pub(crate) fn removed_instances(&self, uuid: &str, layout: &[MigInfo]) -> Vec<GpuKey> {
        let keys = self.all.get(uuid).into_iter().flat_map(|board| &board.instances);
        let is_gone = |key: &&GpuKey| {
            let mig = self.all.get(*key).and_then(|instance| instance.mig.as_ref());
            mig.is_some_and(|mig| !layout.contains(mig))
        };
        keys.filter(is_gone).cloned().collect()
    }

    pub(crate) fn set_mig_layout(&mut self, uuid: &str, layout: Vec<MigInfo>) {
        for key in self.removed_instances(uuid, &layout) {
            self.all.remove(&key);
        }

        let Some(board) = self.all.get_mut(uuid) else { return };
        board.instances = layout.iter().map(|mig| GpuKey::instance(uuid, mig.id)).collect();
        let info = board.info.clone();
        let doubt = board.doubt;
        for mig in layout {
            let key = GpuKey::instance(uuid, mig.id);
            self.all.entry(key).or_insert_with(|| {
                let mut instance = Gpu::new(info.clone(), Some(mig));
                instance.doubt = doubt;
                instance
            });
        }
    }

    /// `listed` is the number of boards that the driver lists.
    pub(crate) fn inventory(
        &self,
        listed: u32,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Inventory<'_> {
        let known = self.all.iter().map(|(key, gpu)| KnownDevice {
            key,
            info: &gpu.info,
            mig: gpu.mig.as_deref(),
            has_numbers: !gpu.superseded,
        });
        let boards = || self.boards().filter(|board| !board.superseded);
        let whole = (0..listed).all(|index| boards().any(|board| board.info.index == index))
            && boards().all(|board| self.knows_instances(board, now, sampling) != Some(false));
        Inventory { known: known.collect(), is_complete: whole }
    }

    /// For a board in MIG mode, whether all of its instances are known. Otherwise `None`.
    pub(crate) fn knows_instances(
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
    pub(crate) fn activity_of_instances(
        &self,
        board: &Gpu,
        now: Duration,
        sampling: &SamplingSettings,
    ) -> Option<Activity> {
        let all_known = self.knows_instances(board, now, sampling)?;
        let has_instance = |activity| {
            self.instances(board).any(|instance| instance.activity(now, sampling) == activity)
        };
        if has_instance(Activity::Active) {
            Some(Activity::Active)
        } else if all_known && !has_instance(Activity::Unknown) {
            Some(Activity::Inactive)
        } else {
            Some(Activity::Unknown)
        }
    }

    fn uuid_at(&self, pci: PciAddress) -> Option<String> {
        let remembered = || self.boards().find(|gpu| gpu.address() == Some(pci));
        self.listed_at(pci).or_else(remembered).map(|gpu| gpu.info.uuid.clone())
    }

    /// Returns `None` for an event of a GPU that is not known.
    pub(crate) fn count_xid(&mut self, at: Duration, xid: &ClassifiedXid) -> Option<CountedXid> {
        match &xid.report.origin {
            XidOrigin::Event { uuid } => self.count_xid_of_board(at, xid, uuid.to_string()),
            XidOrigin::GpuLog(address) => match self.uuid_at(*address) {
                Some(uuid) => self.count_xid_of_board(at, xid, uuid),
                None => Some(CountedXid {
                    component: Component::Unlisted(address.to_string()),
                    is_new: count_xid_at(&mut self.unlisted, *address, at, xid),
                }),
            },
            XidOrigin::SwitchLog(address) => Some(CountedXid {
                component: Component::Switch(address.to_string()),
                is_new: count_xid_at(&mut self.switches, *address, at, xid),
            }),
        }
    }

    fn count_xid_of_board(
        &mut self,
        at: Duration,
        xid: &ClassifiedXid,
        uuid: String,
    ) -> Option<CountedXid> {
        let board = self.all.get_mut(uuid.as_str())?;
        let is_new = board.xids.observe(at, xid, ReservedCodes::Catalogued);
        if let Some(effect) = xid.description.effect {
            board.rules.notify(BoardEvent::Xid { at, effect });
        }

        // The counters of the board and of its instances may be stuck after a fault.
        for gpu in self.all.values_mut().filter(|gpu| gpu.info.uuid == uuid) {
            gpu.doubt.raise(at);
        }
        Some(CountedXid { component: Component::Gpu(uuid), is_new })
    }

    pub(crate) fn unlisted_gpus(&self, now: Duration, anomalies: &Anomalies) -> Vec<DeviceXids> {
        describe_devices(&self.unlisted, Component::Unlisted, now, anomalies)
    }

    pub(crate) fn switches(&self, now: Duration, anomalies: &Anomalies) -> Vec<DeviceXids> {
        describe_devices(&self.switches, Component::Switch, now, anomalies)
    }
}

/// Counts an Xid of a device that is known only by its address. Returns whether it is new.
fn count_xid_at(
    devices: &mut BTreeMap<PciAddress, XidCounts>,
    address: PciAddress,
    at: Duration,
    xid: &ClassifiedXid,
) -> bool {
    let limit = if xid.is_grave() { 2 * MAX_OTHER_DEVICES } else { MAX_OTHER_DEVICES };
    if devices.len() >= limit && !devices.contains_key(&address) {
        return xid.report.count > 0;
    }
    devices.entry(address).or_default().observe(at, xid, ReservedCodes::Grave)
}

/// The devices with an Xid in this run, and those with an anomaly from before it.
fn describe_devices(
    devices: &BTreeMap<PciAddress, XidCounts>,
    component_at: fn(String) -> Component,
    now: Duration,
    anomalies: &Anomalies,
) -> Vec<DeviceXids> {
    let mut addresses: BTreeSet<PciAddress> = devices.keys().copied().collect();
    for raised in &anomalies.raised {
        if let Component::Unlisted(address) | Component::Switch(address) = &raised.component
            && raised.component == component_at(address.clone())
        {
            addresses.extend(PciAddress::parse(address));
        }
    }
    let describe = |pci: PciAddress| DeviceXids {
        pci,
        xids: devices.get(&pci).map(|xids| xids.counts(now)).unwrap_or_default(),
        anomalies: anomalies.of(&component_at(pci.to_string())),
    };
    addresses.into_iter().map(describe).collect()
}
