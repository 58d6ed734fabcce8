//! The samplers' rings, each under the key by which the engine knows its GPU or MIG instance.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuwarden_engine::{DriverRole, Engine, Input, JobSnapshot, instance_key};
use gpuwarden_sampler::{Feed, MigInfo, Process};

use super::owner_lookup::Listed;

#[derive(Default)]
pub(super) struct Feeds(BTreeMap<(Arc<str>, DriverRole), Feed>);

impl Feeds {
    pub(super) fn clear(&mut self, role: DriverRole) {
        self.0.retain(|&(_, own), _| own != role);
    }

    pub(super) fn found(&mut self, role: DriverRole, uuid: &str, feed: Feed) {
        self.0.insert((uuid.into(), role), feed);
    }

    pub(super) fn divide(&mut self, role: DriverRole, uuid: &str, instances: &[(MigInfo, Feed)]) {
        let is_instance =
            |key: &str| key.strip_prefix(uuid).is_some_and(|rest| rest.starts_with('/'));
        self.0.retain(|(key, own), _| *own != role || !is_instance(key));
        for (mig, feed) in instances {
            self.found(role, &instance_key(uuid, mig.id), feed.clone());
        }
    }

    pub(super) fn recheck(&self, uuid: &str) {
        self.0.iter().filter(|((key, _), _)| **key == *uuid).for_each(|(_, feed)| feed.recheck());
    }

    /// Tells the samplers which GPUs are shared between jobs.
    pub(super) fn mark_shared(&self, jobs: &[JobSnapshot]) {
        let mut holders = BTreeMap::<&str, u32>::new();
        for gpu in jobs.iter().flat_map(|job| &job.gpus) {
            *holders.entry(&gpu.info.uuid).or_default() += 1;
        }
        for ((key, _), feed) in &self.0 {
            feed.set_shared(holders.get(&**key) > Some(&1));
        }
    }

    /// Gives the engine the samples, and returns the new lists of processes.
    pub(super) fn drain(&self, engine: &mut Engine) -> Vec<Listed<Process>> {
        let mut lists = Vec::new();
        // Backwards, instances come before their board, whose activity is theirs.
        for (&(ref key, role), feed) in self.0.iter().rev() {
            while let Some(sample) = feed.take_sample() {
                engine.apply(Input::Sample { key, role, sample: &sample });
            }
            engine.apply(Input::SamplesDropped(feed.take_dropped()));
            if let Some(list) = feed.take_processes() {
                lists.push(Listed {
                    key: key.clone(),
                    at: list.at(),
                    processes: list.processes().into(),
                });
            }
        }
        lists
    }
}
