//! The queues through which the samplers deliver samples, one for each GPU or MIG instance and library.

use std::collections::BTreeMap;

use gpuwarden_engine::{DriverRole, Engine, Input, JobSnapshot};
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_sampler::{Feed, MigInfo, Process};

use super::owner_lookup::DeviceProcesses;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FeedKey {
    device: GpuKey,
    role: DriverRole,
}

#[derive(Default)]
pub(super) struct SampleFeeds {
    feeds: BTreeMap<FeedKey, Feed>,
}

impl SampleFeeds {
    pub(super) fn insert(&mut self, role: DriverRole, device: GpuKey, feed: Feed) {
        self.feeds.insert(FeedKey { device, role }, feed);
    }

    pub(super) fn remove_all(&mut self, role: DriverRole) {
        self.feeds.retain(|key, _| key.role != role);
    }

    pub(super) fn replace_mig_instances(
        &mut self,
        role: DriverRole,
        gpu_uuid: &str,
        instances: &[(MigInfo, Feed)],
    ) {
        self.feeds.retain(|key, _| key.role != role || !key.device.is_instance_of(gpu_uuid));
        for (mig, feed) in instances {
            self.insert(role, GpuKey::instance(gpu_uuid, mig.id), feed.clone());
        }
    }

    /// Asks the samplers to take the GPU's infrequent readings now.
    pub(super) fn recheck(&self, gpu_uuid: &str) {
        for (key, feed) in &self.feeds {
            if key.device.is_board(gpu_uuid) {
                feed.recheck();
            }
        }
    }

    /// Tells the samplers which GPUs are shared between jobs.
    pub(super) fn mark_shared_gpus(&self, jobs: &[JobSnapshot]) {
        let mut jobs_on_gpu = BTreeMap::<&str, u32>::new();
        for gpu in jobs.iter().flat_map(|job| &job.gpus) {
            *jobs_on_gpu.entry(&gpu.info.uuid).or_default() += 1;
        }
        for (key, feed) in &self.feeds {
            let is_shared = jobs_on_gpu.get(key.device.as_str()).is_some_and(|&count| count > 1);
            feed.set_shared(is_shared);
        }
    }

    /// Gives the engine the new samples. Returns the new lists of processes, whose owners are not yet known.
    pub(super) fn drain_into(&self, engine: &mut Engine) -> Vec<DeviceProcesses<Process>> {
        let mut process_lists = Vec::new();
        // In reverse order, MIG instances come before their GPU, whose activity is derived from theirs.
        for (key, feed) in self.feeds.iter().rev() {
            while let Some(sample) = feed.take_sample() {
                engine.apply(Input::Sample { key: &key.device, role: key.role, sample: &sample });
            }
            engine.apply(Input::SamplesDropped(feed.take_dropped()));

            if let Some(list) = feed.take_processes() {
                process_lists.push(DeviceProcesses {
                    device: key.device.clone(),
                    listed_at: list.at(),
                    processes: list.processes().into(),
                });
            }
        }
        process_lists
    }
}
