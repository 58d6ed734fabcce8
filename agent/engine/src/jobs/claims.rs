//! Who has a claim on each GPU or MIG instance now: by allocation, or by having a process there.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Problem};
use gpuwarden_model::device::Inventory;
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_model::job::{JobId, OwnedProcess};

#[derive(Default)]
pub(super) struct JobClaim<'a> {
    pub(super) allocated: bool,
    pub(super) processes: Vec<&'a OwnedProcess>,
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
    fn add_process(&mut self, job: JobId, process: &'a OwnedProcess, holders: &[JobId]) {
        // A Slurm job in a pod is charged in the pod's place.
        let pod_uid = process.owner.pod_uid.as_deref();
        let pod = holders.iter().find(|holder| **holder != job && Some(&*holder.id) == pod_uid);

        let claim = self.jobs.entry(job).or_default();
        claim.allocated |= pod.is_some();
        claim.processes.push(process);

        if let Some(pod) = pod
            && self.jobs.get(pod).is_some_and(|claim| claim.processes.is_empty())
        {
            self.jobs.remove(pod);
        }
    }
}

/// The scheduler's allocations, with their devices matched to this node's GPUs.
#[derive(Default)]
pub(super) struct Placements {
    pub(super) allocations: Allocations,
    holders: BTreeMap<GpuKey, Vec<JobId>>,
    /// The jobs that may hold more GPUs than could be matched.
    pub(super) unplaced: Vec<JobId>,
    pub(super) mismatch: Option<Problem>,
}

impl Placements {
    pub(super) fn place(&mut self, inventory: &Inventory) {
        self.holders.clear();
        self.unplaced.clear();
        self.mismatch = None;

        for Allocation { job, devices, .. } in self.allocations.jobs.iter().map(Arc::as_ref) {
            let keys: Vec<_> =
                devices.iter().flatten().map(|device| device.find(inventory)).collect();
            let has_unmatched_device = keys.contains(&None);
            if devices.is_none() || has_unmatched_device {
                self.unplaced.push(job.clone());
            }
            if has_unmatched_device && inventory.is_complete && !inventory.known.is_empty() {
                self.mismatch = Some(Problem::new(
                    format!("the GPUs of {job} cannot be matched with this node's"),
                    "Compare the scheduler's list of devices with `nvidia-smi -L`",
                ));
            }

            for key in keys.into_iter().flatten() {
                for device in &inventory.known {
                    // A job that is given a divided board has all of its instances.
                    if device.key == key || key.is_board(&device.info.uuid) {
                        self.holders.entry(device.key.clone()).or_default().push(job.clone());
                    }
                }
            }
        }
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
            claims.jobs.entry(holder.clone()).or_default().allocated = true;
        }

        let is_from_folder = self.allocations.source == Some(AllocationSource::Folder);
        for process in processes {
            let job = job_called(&process.owner.job);
            let may_be_any_holders =
                job.is_unattributed() || (is_from_folder && !holders.contains(&job));
            if process.owner.is_daemon || (may_be_any_holders && holders.len() > 1) {
                claims.unattributed.push(process);
            } else if may_be_any_holders && let [holder] = holders {
                claims.add_process(holder.clone(), process, holders);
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
        let pod = JobId::new(SchedulerKind::Kubernetes, "uid");
        let owner = Owner { job: job.clone(), pod_uid: Some("uid".into()), ..Owner::default() };
        let processes =
            [OwnedProcess { pid: 1, memory_bytes: None, utilization: None, owner: owner.into() }];
        let placements = Placements {
            holders: [(GpuKey::board("gpu"), vec![pod])].into(),
            ..Placements::default()
        };

        let claims = placements.claims(&GpuKey::board("gpu"), &processes, JobId::clone);

        let allocated: Vec<_> =
            claims.jobs.iter().map(|(id, claim)| (id, claim.allocated)).collect();
        assert_eq!(allocated, [(&job, true)]);
    }
}
