//! Who has a claim on each GPU or MIG instance now: by allocation, or by having a process there.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Problem};
use gpuwarden_model::device::{Inventory, KnownDevice};
use gpuwarden_model::job::{JobId, OwnedProcess};

#[derive(Default)]
pub(super) struct Claim<'a> {
    pub(super) allocated: bool,
    pub(super) processes: Vec<&'a OwnedProcess>,
}

#[derive(Default)]
pub(super) struct Claims<'a> {
    pub(super) jobs: BTreeMap<JobId, Claim<'a>>,
    /// Daemons, and processes that may be any holder's.
    pub(super) others: Vec<&'a OwnedProcess>,
}

/// The allocations, with their devices looked up.
#[derive(Default)]
pub(super) struct Placements {
    pub(super) allocations: Allocations,
    /// By key.
    holders: BTreeMap<String, Vec<JobId>>,
    /// The jobs that may hold more than we have found.
    pub(super) unplaced: Vec<JobId>,
    pub(super) mismatch: Option<Problem>,
}

impl Placements {
    pub(super) fn place(&mut self, inventory: &Inventory) {
        (self.holders, self.unplaced, self.mismatch) = Default::default();
        for Allocation { job, devices, .. } in self.allocations.jobs.iter().map(Arc::as_ref) {
            let found: Vec<_> = devices.iter().flatten().map(|own| own.find(inventory)).collect();
            if devices.is_none() || found.contains(&None) {
                self.unplaced.push(job.clone());
            }
            if found.contains(&None) && inventory.whole && !inventory.known.is_empty() {
                self.mismatch = Some(Problem::new(
                    format!("the GPUs of {job} cannot be matched with this node's"),
                    "Compare the scheduler's list of devices with `nvidia-smi -L`",
                ));
            }
            for key in found.into_iter().flatten() {
                // Whoever is given a divided board has all its instances.
                let is_part = |own: &&KnownDevice| own.key == key || own.info.uuid == key;
                for part in inventory.known.iter().filter(is_part) {
                    self.holders.entry(part.key.into()).or_default().push(job.clone());
                }
            }
        }
    }

    pub(super) fn is_held(&self, key: &str) -> bool {
        self.holders.contains_key(key)
    }

    pub(super) fn of(&self, job: &JobId) -> Option<&Arc<Allocation>> {
        self.allocations.jobs.iter().find(|own| own.is_called(job))
    }

    /// `name` gives the id of the job that a cgroup calls so.
    pub(super) fn claims<'a>(
        &self,
        key: &str,
        processes: &'a [OwnedProcess],
        name: impl Fn(&JobId) -> JobId,
    ) -> Claims<'a> {
        let holders = self.holders.get(key).map_or(&[][..], Vec::as_slice);
        let mut claims = Claims::default();
        holders.iter().for_each(|job| claims.jobs.entry(job.clone()).or_default().allocated = true);
        for process in processes {
            let (owner, mut job) = (&process.owner, name(&process.owner.job));
            let is_anyones = job.tells_nothing()
                || (self.allocations.source == Some(AllocationSource::Folder)
                    && !holders.contains(&job));
            match holders {
                _ if owner.is_daemon => claims.others.push(process),
                [_, _, ..] if is_anyones => claims.others.push(process),
                _ => {
                    if let [holder] = holders
                        && is_anyones
                    {
                        job = holder.clone();
                    }
                    // A Slurm job in a pod is charged in the pod's place.
                    let pod = holders
                        .iter()
                        .find(|pod| **pod != job && Some(&*pod.id) == owner.pod_uid.as_deref());
                    let claim = claims.jobs.entry(job).or_default();
                    claim.allocated |= pod.is_some();
                    claim.processes.push(process);
                    if let Some(pod) = pod.filter(|&pod| {
                        claims.jobs.get(pod).is_some_and(|own| own.processes.is_empty())
                    }) {
                        claims.jobs.remove(pod);
                    }
                }
            }
        }
        claims
    }
}

#[cfg(test)]
#[test]
fn a_slurm_job_in_a_pod_is_charged_in_the_pods_place() {
    use gpuwarden_model::job::{Owner, SchedulerKind};
    let (job, pod) =
        (JobId::new(SchedulerKind::Slurm, "7"), JobId::new(SchedulerKind::Kubernetes, "uid"));
    let owner = Owner { job: job.clone(), pod_uid: Some("uid".into()), ..Owner::default() };
    let processes =
        [OwnedProcess { pid: 1, memory_bytes: None, utilization: None, owner: owner.into() }];
    let placements =
        Placements { holders: [("gpu".into(), vec![pod])].into(), ..Placements::default() };
    let claims = placements.claims("gpu", &processes, JobId::clone);
    assert_eq!(
        Vec::from_iter(claims.jobs.iter().map(|(id, own)| (id, own.allocated))),
        [(&job, true)]
    );
}
