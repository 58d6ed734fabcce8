//! Runs the agent's own samplers until every reading has had its answer.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_engine::{DriverRole, DriverState, instance_key};
use gpuwarden_model::pci::PciAddress;
use gpuwarden_sampler::{Clock, Feed, Notice, Signal, StuckCall, Unknown};

use crate::samplers::{self, Samplers};

/// Profiling counters have their first value after two readings, a second apart.
const SETTLE: Duration = Duration::from_millis(3_500);

/// For each GPU to give a sample or to fail.
const PATIENCE: Duration = Duration::from_secs(10);

/// A GPU or a MIG instance.
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) about: String,
    /// The last answer, and how long its call took.
    pub(crate) readings: BTreeMap<Signal, (Result<f64, Unknown>, Duration)>,
    pub(super) place: (u32, Option<u32>),
    pub(super) slowed_to: Option<Duration>,
    pub(super) address: Option<PciAddress>,
    /// A board's is its UUID.
    pub(super) key: String,
}

#[derive(Default)]
pub(super) struct Survey {
    pub(super) devices: Vec<Device>,
    pub(super) models: Vec<String>,
    /// By role.
    pub(super) drivers: [DriverState; 2],
    pub(super) failed: BTreeMap<u32, Unknown>,
    pub(super) stuck_calls: Vec<StuckCall>,
    feeds: BTreeMap<(DriverRole, String), Feed>,
}

impl Survey {
    pub(super) fn take(config: &Config) -> std::io::Result<Self> {
        let mut config = config.clone();
        config.sampling.interval = config.sampling.interval.min(Duration::from_secs(1));
        let (clock, (notify, notices)) = (Clock::start(), mpsc::channel());
        let samplers =
            Samplers::start(&config, clock, false, &Default::default(), move |role, notice| {
                drop(notify.send((role, notice)))
            })?;
        let roles = 1 + usize::from(samplers::supplement(&config).is_some());
        let (mut survey, mut until) = (Self::default(), PATIENCE);
        while clock.now() < until {
            std::thread::sleep(Duration::from_millis(50));
            notices.try_iter().for_each(|(role, notice)| survey.notice(role, notice));
            survey.drain();
            if until == PATIENCE && survey.has_answers(roles) {
                until =
                    clock.now() + if survey.devices.is_empty() { Duration::ZERO } else { SETTLE };
            }
        }
        survey.stuck_calls = samplers.stuck_calls(Duration::from_secs(2));
        samplers.stop(Duration::from_secs(2));
        survey.devices.sort_by_key(|device| device.place);
        Ok(survey)
    }

    fn has_answers(&self, roles: usize) -> bool {
        !self.drivers[..roles].contains(&DriverState::Starting) && self.silent().next().is_none()
    }

    /// The indexes that have neither given a sample nor failed.
    pub(super) fn silent(&self) -> impl Iterator<Item = u32> {
        let listed = if let DriverState::Up { gpus, .. } = self.drivers[0] { gpus } else { 0 };
        let answered =
            |index| self.devices.iter().any(|own| own.place.0 == index && !own.readings.is_empty());
        (0..listed).filter(move |&index| !self.failed.contains_key(&index) && !answered(index))
    }

    fn notice(&mut self, role: DriverRole, notice: Notice) {
        match notice {
            Notice::DriverUp { version, gpus, .. } => {
                self.drivers[role as usize] = DriverState::Up { version, gpus }
            }
            Notice::DriverDown { reason, .. } => {
                self.drivers[role as usize] = DriverState::Down { reason }
            }
            Notice::GpuFailed { index, cause, .. }
                if role == DriverRole::Main
                    || matches!(cause, Unknown::Lost | Unknown::ResetRequired) =>
            {
                self.failed.insert(index, cause);
            }
            Notice::GpuFound { info, feed, .. } => {
                self.models.extend(info.model.clone());
                let about = format!("{}, {}", info.model.unwrap_or_default(), info.uuid);
                self.add(role, info.uuid.clone(), (info.index, None), about, feed);
                if let Some(device) = self.devices.iter_mut().find(|device| device.key == info.uuid)
                {
                    device.address = info.pci_bus_id.as_deref().and_then(PciAddress::parse);
                }
            }
            Notice::MigLayout { uuid, instances, .. } => {
                let index =
                    self.devices.iter().find(|own| own.key == uuid).map_or(0, |own| own.place.0);
                for (mig, feed) in instances {
                    self.add(
                        role,
                        instance_key(&uuid, mig.id),
                        (index, Some(mig.id)),
                        mig.profile.unwrap_or_default(),
                        feed,
                    );
                }
            }
            _ => {}
        }
    }

    fn add(
        &mut self,
        role: DriverRole,
        key: String,
        place: (u32, Option<u32>),
        about: String,
        feed: Feed,
    ) {
        self.feeds.insert((role, key.clone()), feed);
        if role == DriverRole::Main && self.devices.iter().all(|own| own.key != key) {
            let instance = place.1.map(|id| format!(", MIG instance {id}")).unwrap_or_default();
            let name = format!("GPU {}{instance}", place.0);
            self.devices.push(Device {
                name,
                about,
                readings: BTreeMap::new(),
                place,
                slowed_to: None,
                address: None,
                key,
            });
        }
    }

    fn drain(&mut self) {
        for ((role, key), feed) in &self.feeds {
            let Some(device) = self.devices.iter_mut().find(|own| own.key == *key) else {
                continue;
            };
            while let Some(sample) = feed.take_sample() {
                if *role == DriverRole::Main {
                    let pace = Some(sample.pace).filter(|pace| pace.is_stretched());
                    device.slowed_to = pace.map(|pace| pace.period(Signal::Utilization));
                }
                for (signal, reading) in sample.readings.iter() {
                    // What one library lacks, the other may have.
                    if reading != Err(Unknown::Unsupported)
                        || !device.readings.contains_key(&signal)
                    {
                        device.readings.insert(signal, (reading, feed.call_time(signal)));
                    }
                }
            }
        }
    }
}
