//! Runs the agent's samplers for a few seconds, and keeps the last answer to every reading.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_engine::{DriverRole, DriverState};
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_model::pci::PciAddress;
use gpuwarden_sampler::{
    Clock, Feed, Fields, GpuInfo, MigInfo, Notice, Sample, Signal, StuckCall, Unknown,
};

use crate::samplers::{self, Samplers};

/// How long each GPU has to give a sample or to fail.
const FIRST_SAMPLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The survey then goes on for this long, since profiling counters need two readings a second apart.
const SETTLING_TIME: Duration = Duration::from_millis(3_500);

const MAX_SAMPLING_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const STUCK_AFTER: Duration = Duration::from_secs(2);

/// A GPU or a MIG instance.
pub(crate) struct SurveyedDevice {
    pub(crate) name: String,
    /// A GPU's model and UUID, or an instance's profile.
    pub(crate) description: String,
    pub(crate) readings: BTreeMap<Signal, TimedReading>,
    /// The index of the GPU, or of the GPU that the instance is on.
    pub(super) index: u32,
    pub(super) mig_instance: Option<u32>,
    /// The time between samples, if a slow driver has lengthened it.
    pub(super) slowed_interval: Option<Duration>,
    pub(super) address: Option<PciAddress>,
    pub(super) key: GpuKey,
}

pub(crate) struct TimedReading {
    pub(crate) value: Result<f64, Unknown>,
    /// How long the driver took to answer.
    pub(crate) call_time: Duration,
}

impl SurveyedDevice {
    fn new(key: GpuKey, index: u32, mig_instance: Option<u32>, description: String) -> Self {
        let name = match mig_instance {
            Some(id) => format!("GPU {index}, MIG instance {id}"),
            None => format!("GPU {index}"),
        };
        Self {
            name,
            description,
            readings: BTreeMap::new(),
            index,
            mig_instance,
            slowed_interval: None,
            address: None,
            key,
        }
    }

    fn record(&mut self, role: DriverRole, sample: &Sample, feed: &Feed) {
        if role == DriverRole::Main {
            let pace = sample.pace;
            self.slowed_interval = pace.is_stretched().then(|| pace.period(Signal::Utilization));
        }
        for (signal, value) in sample.readings.iter() {
            // What one library does not support, the other may have read.
            if value == Err(Unknown::Unsupported) && self.readings.contains_key(&signal) {
                continue;
            }
            self.readings.insert(signal, TimedReading { value, call_time: feed.call_time(signal) });
        }
    }
}

#[derive(Default)]
pub(super) struct Survey {
    pub(super) devices: Vec<SurveyedDevice>,
    pub(super) models: Vec<String>,
    pub(super) main_driver: DriverState,
    pub(super) supplement_driver: DriverState,
    /// The GPUs that cannot be read, by index.
    pub(super) failed: BTreeMap<u32, Unknown>,
    pub(super) stuck_calls: Vec<StuckCall>,
    /// By library and by the device's key.
    feeds: BTreeMap<(DriverRole, GpuKey), Feed>,
}

impl Survey {
    pub(super) fn take(config: &Config) -> std::io::Result<Self> {
        let mut config = config.clone();
        config.sampling.interval = config.sampling.interval.min(MAX_SAMPLING_INTERVAL);
        let has_supplement = samplers::supplement(&config).is_some();

        let clock = Clock::start();
        let (notice_sender, notices) = mpsc::channel();
        let notify = move |role, notice| drop(notice_sender.send((role, notice)));
        let samplers = Samplers::start(&config, clock, false, &Fields::default(), notify)?;

        let mut survey = Self::default();
        let mut deadline = FIRST_SAMPLE_TIMEOUT;
        let mut is_settling = false;
        while clock.now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
            for (role, notice) in notices.try_iter() {
                survey.apply_notice(role, notice);
            }
            survey.drain_feeds();

            if !is_settling && survey.has_all_answered(has_supplement) {
                if survey.devices.is_empty() {
                    break;
                }
                is_settling = true;
                deadline = clock.now() + SETTLING_TIME;
            }
        }

        survey.stuck_calls = samplers.stuck_calls(STUCK_AFTER);
        samplers.stop(STUCK_AFTER);
        survey.devices.sort_by_key(|device| (device.index, device.mig_instance));
        Ok(survey)
    }

    fn has_all_answered(&self, has_supplement: bool) -> bool {
        let is_starting = self.main_driver == DriverState::Starting
            || (has_supplement && self.supplement_driver == DriverState::Starting);
        !is_starting && self.silent_gpus().is_empty()
    }

    /// The indexes of the listed GPUs that have neither given a sample nor failed.
    pub(super) fn silent_gpus(&self) -> Vec<u32> {
        let DriverState::Up { gpus: listed, .. } = self.main_driver else { return Vec::new() };
        let has_sample = |index| {
            self.devices.iter().any(|device| device.index == index && !device.readings.is_empty())
        };
        (0..listed)
            .filter(|&index| !self.failed.contains_key(&index) && !has_sample(index))
            .collect()
    }

    fn apply_notice(&mut self, role: DriverRole, notice: Notice) {
        let driver = match role {
            DriverRole::Main => &mut self.main_driver,
            DriverRole::Supplement => &mut self.supplement_driver,
        };
        match notice {
            Notice::DriverUp { version, gpus } => *driver = DriverState::Up { version, gpus },
            Notice::DriverDown { reason } => *driver = DriverState::Down { reason },
            Notice::GpuFailed { index, cause, .. } => {
                let is_dead = matches!(cause, Unknown::Lost | Unknown::ResetRequired);
                if role == DriverRole::Main || is_dead {
                    self.failed.insert(index, cause);
                }
            }
            Notice::GpuFound { info, feed } => self.add_gpu(role, info, feed),
            Notice::MigLayout { uuid, instances } => self.add_instances(role, &uuid, instances),
            Notice::Paused | Notice::Resumed | Notice::Xid { .. } | Notice::GpuChanged { .. } => {}
        }
    }

    fn add_gpu(&mut self, role: DriverRole, info: GpuInfo, feed: Feed) {
        self.models.extend(info.model.clone());
        let description = format!("{}, {}", info.model.unwrap_or_default(), info.uuid);
        self.add_device(
            role,
            SurveyedDevice::new(GpuKey::board(&info.uuid), info.index, None, description),
            feed,
        );

        if let Some(gpu) = self.devices.iter_mut().find(|device| device.key.is_board(&info.uuid)) {
            gpu.address = info.pci_bus_id.as_deref().and_then(PciAddress::parse);
        }
    }

    fn add_instances(&mut self, role: DriverRole, gpu_uuid: &str, instances: Vec<(MigInfo, Feed)>) {
        let gpu = self.devices.iter().find(|device| device.key.is_board(gpu_uuid));
        let index = gpu.map_or(0, |gpu| gpu.index);
        for (mig, feed) in instances {
            let key = GpuKey::instance(gpu_uuid, mig.id);
            let instance =
                SurveyedDevice::new(key, index, Some(mig.id), mig.profile.unwrap_or_default());
            self.add_device(role, instance, feed);
        }
    }

    /// Only the main library says which devices there are. The other only adds readings.
    fn add_device(&mut self, role: DriverRole, device: SurveyedDevice, feed: Feed) {
        self.feeds.insert((role, device.key.clone()), feed);
        let is_known = self.devices.iter().any(|known| known.key == device.key);
        if role == DriverRole::Main && !is_known {
            self.devices.push(device);
        }
    }

    fn drain_feeds(&mut self) {
        for ((role, key), feed) in &self.feeds {
            if let Some(device) = self.devices.iter_mut().find(|device| device.key == *key) {
                while let Some(sample) = feed.take_sample() {
                    device.record(*role, &sample, feed);
                }
            }
        }
    }
}
