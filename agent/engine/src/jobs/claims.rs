//! Who has a claim on each GPU or MIG instance now: by allocation, or by having a process there.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Problem, Share};
use gpuwarden_model::device::Inventory;
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_model::job::{JobId, OwnedProcess};

#[derive(Default)]
pub(super) struct JobClaim<'a> {
    /// What the scheduler has given the job of this GPU. It is empty if that is nothing.
    pub(super) shares: Vec<Share>,
    pub(super) is_suspended: bool,
    pub(super) processes: Vec<&'a OwnedProcess>,
}

/// A job to which the scheduler has given one GPU, or parts of it.
#[derive(Clone)]
struct Holder {
    job: JobId,
    shares: Vec<Share>,
    is_suspended: bool,
}

/// The claims on one GPU or MIG instance.
#[derive(Default)]
pub(super) struct Claims<'a> {
    pub(super) jobs: BTreeMap<JobId, JobClaim<'a>>,
    /// Daemons, and processes that may belong to any of the holders.
    pub(super) unattributed: Vec<&'a OwnedProcess>,
}

impl<'a> Claims<'a> {
    /// `holders` are the jobs to which the scheduler has given this GPU.
    fn add_process(&mut self, job: JobId, process: &'a OwnedProcess, holders: &[Holder]) {
        // A Slurm job in a pod is charged in the pod's place.
        let pod_uid = process.owner.pod_uid.as_deref();
        let pod =
            holders.iter().find(|holder| holder.job != job && Some(&*holder.job.id) == pod_uid);

        let claim = self.jobs.entry(job).or_default();
        if let Some(pod) = pod {
            claim.shares.clone_from(&pod.shares);
        }
        claim.processes.push(process);

        if let Some(pod) = pod
            && self.jobs.get(&pod.job).is_some_and(|claim| claim.processes.is_empty())
        {
            self.jobs.remove(&pod.job);
        }
    }
}

/// The scheduler's allocations, with their devices matched to this node's GPUs.
#[derive(Default)]
pub(super) struct Placements {
    pub(super) allocations: Allocations,
    holders: BTreeMap<GpuKey, Vec<Holder>>,
    /// The GPUs that may have a holder who is not known.
    doubtful: Vec<GpuKey>,
    /// The jobs that may hold more GPUs than could be matched.
    pub(super) unplaced: Vec<JobId>,
    pub(super) mismatch: Option<Problem>,
}

/// The device itself and, since a job that is given a divided board has them all, its instances.
fn parts_of<'a>(key: &'a GpuKey, inventory: &'a Inventory) -> impl Iterator<Item = &'a GpuKey> {
    let parts =
        inventory.known.iter().filter(move |gpu| gpu.key == key || key.is_board(&gpu.info.uuid));
    parts.map(|gpu| gpu.key)
}

impl Placements {
    pub(super) fn place(&mut self, inventory: &Inventory) {
        self.holders.clear();
        self.unplaced.clear();
        self.mismatch = None;

        self.doubtful.clear();
        for device in &self.allocations.doubtful {
            match device.find(inventory) {
                Some(key) => self.doubtful.extend(parts_of(key, inventory).cloned()),
                None => self.doubtful.extend(inventory.known.iter().map(|gpu| gpu.key.clone())),
            }
        }

        for allocation in &self.allocations.jobs {
            let Allocation { job, is_suspended, .. } = &**allocation;
            let mut has_unmatched_device = false;
            for held in &allocation.devices {
                let Some(key) = held.device.find(inventory) else {
                    has_unmatched_device = true;
                    continue;
                };
                for part in parts_of(key, inventory) {
                    let holders = self.holders.entry(part.clone()).or_default();
                    match holders.iter_mut().find(|holder| holder.job == *job) {
                        Some(holder) => holder.shares.push(held.share),
                        None => holders.push(Holder {
                            job: job.clone(),
                            shares: vec![held.share],
                            is_suspended: *is_suspended,
                        }),
                    }
                }
            }

            if allocation.may_hold_more || has_unmatched_device {
                self.unplaced.push(job.clone());
            }
            if has_unmatched_device && inventory.is_complete && !inventory.known.is_empty() {
                self.mismatch = Some(Problem::new(
                    format!("the GPUs of {job} cannot be matched with this node's"),
                    "Compare the scheduler's list of devices with `nvidia-smi -L`",
                ));
            }
        }
    }

    pub(super) fn is_doubtful(&self, key: &GpuKey) -> bool {
        self.doubtful.contains(key)
    }

    pub(super) fn is_held(&self, key: &GpuKey) -> bool {
        self.holders.contains_key(key)
    }

    pub(super) fn allocation_of(&self, job: &JobId) -> Option<&Arc<Allocation>> {
        self.allocations.jobs.iter().find(|allocation| allocation.is_called(job))
    }

    /// `job_called` turns the name that a cgroup gives a job into the scheduler's id.
    pub(super) fn claims<'a>(
        &self,
        key: &GpuKey,
        processes: &'a [OwnedProcess],
        job_called: impl Fn(&JobId) -> JobId,
    ) -> Claims<'a> {
        let holders = self.holders.get(key).map(Vec::as_slice).unwrap_or_default();
        let mut claims = Claims::default();
        for holder in holders {
            let claim = claims.jobs.entry(holder.job.clone()).or_default();
            claim.shares.clone_from(&holder.shares);
            claim.is_suspended = holder.is_suspended;
        }

        let is_from_folder = self.allocations.source == Some(AllocationSource::Folder);
        for process in processes {
            let job = job_called(&process.owner.job);
            let is_holder = holders.iter().any(|holder| holder.job == job);
            let may_be_any_holders = job.is_unattributed() || (is_from_folder && !is_holder);
            if process.owner.is_daemon || (may_be_any_holders && holders.len() > 1) {
                claims.unattributed.push(process);
            } else if may_be_any_holders && let [holder] = holders {
                claims.add_process(holder.job.clone(), process, holders);
            } else {
                claims.add_process(job, process, holders);
            }
        }
        claims
    }
}

#[cfg(test)]
mod tests {
    use gpuwarden_model::job::{Owner, SchedulerKind};

    use super::*;

    #[test]
    fn a_slurm_job_in_a_pod_is_charged_in_the_pods_place() {
        let job = JobId::new(SchedulerKind::Slurm, "7");
        let pod = Holder {
            job: JobId::new(SchedulerKind::Kubernetes, "uid"),
            shares: vec![Share::WHOLE],
            is_suspended: false,
        };
        let owner = Owner { job: job.clone(), pod_uid: Some("uid".into()), ..Owner::default() };
        let processes =
            [OwnedProcess { pid: 1, memory_bytes: None, utilization: None, owner: owner.into() }];
        let placements = Placements {
            holders: [(GpuKey::board("gpu"), vec![pod])].into(),
            ..Placements::default()
        };

        let claims = placements.claims(&GpuKey::board("gpu"), &processes, JobId::clone);

        let allocated: Vec<_> =
            claims.jobs.iter().map(|(id, claim)| (id, !claim.shares.is_empty())).collect();
        assert_eq!(allocated, [(&job, true)]);
    }
}
