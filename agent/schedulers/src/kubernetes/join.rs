//! Joins the kubelet's devices with the API server's pods, and outlasts the loss of either.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Coverage, Problem};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::{JobId, SchedulerKind};

use super::pod::{Pod, PodName};
use super::pod_resources::PodResources;
use super::slices::ClaimedUuids;

/// The kubelet's last answer.
#[derive(Default)]
pub(super) struct KubeletListing {
    /// By the UID that each name had then, since a StatefulSet uses its names again.
    by_uid: BTreeMap<String, PodResources>,
    /// Whether it had GPUs for a pod that the API server has not listed.
    has_unknown_pods: bool,
}

impl KubeletListing {
    pub(super) fn renew(&mut self, answer: Vec<PodResources>, pods: &BTreeMap<PodName, Pod>) {
        let uids: BTreeSet<&String> = pods.values().map(|pod| &pod.uid).collect();
        self.by_uid.retain(|uid, _| uids.contains(uid));
        self.has_unknown_pods = false;

        for resources in answer {
            let Some(pod) = pods.get(&resources.pod_name()) else {
                self.has_unknown_pods |= resources.has_gpus();
                continue;
            };
            // A pod keeps its GPUs for life, and a kubelet that has just started leaves them out.
            let had_gpus = self.by_uid.get(&pod.uid).is_some_and(PodResources::has_gpus);
            if resources.has_gpus() || !had_gpus {
                self.by_uid.insert(pod.uid.clone(), resources);
            }
        }
    }

    /// The UIDs of the pods that have claimed GPUs.
    pub(super) fn claimants(&self) -> BTreeSet<String> {
        let claiming = self.by_uid.iter().filter(|(_, resources)| resources.has_claimed_gpus());
        claiming.map(|(uid, _)| uid.clone()).collect()
    }

    /// `with_cgroup` names the pods that have a cgroup. It is given when `pods` may be out of date.
    pub(super) fn join(
        &self,
        pods: &BTreeMap<PodName, Pod>,
        uuids: &ClaimedUuids,
        with_cgroup: Option<&BTreeSet<String>>,
        problem: Option<Problem>,
    ) -> Allocations {
        let mut jobs = Vec::new();
        for pod in pods.values().filter(|pod| is_running(pod, with_cgroup)) {
            let devices = match self.by_uid.get(&pod.uid) {
                Some(resources) => devices(pod, resources, uuids),
                // A pod that the kubelet has not admitted holds nothing yet.
                None if problem.is_none() && !pod.has_started => Some(Vec::new()),
                None => None,
            };
            jobs.push(Arc::new(Allocation {
                job: JobId::new(SchedulerKind::Kubernetes, &pod.uid),
                aliases: pod.aliases.clone(),
                devices,
                details: pod.details.clone(),
            }));
        }

        let mut allocations = Allocations::of(AllocationSource::Kubernetes, jobs, problem);
        if self.has_unknown_pods {
            allocations.coverage = Coverage::Partial;
        }
        allocations
    }
}

fn is_running(pod: &Pod, with_cgroup: Option<&BTreeSet<String>>) -> bool {
    let mut names = pod.aliases.iter().chain([&pod.uid]);
    !pod.has_ended && with_cgroup.is_none_or(|cgroups| names.any(|name| cgroups.contains(name)))
}

/// `None` if the kubelet has left some out, or a claimed device's UUID is not known.
fn devices(pod: &Pod, resources: &PodResources, uuids: &ClaimedUuids) -> Option<Vec<DeviceRef>> {
    let mut ids: Vec<&str> = resources.plugin_gpus(&[]).iter().map(|gpu| gpu.id).collect();
    let lacks_init_gpus = ids.len() < pod.init_gpus;
    let lacks_claims = pod.has_claims && pod.has_started && !resources.has_claims();
    if lacks_init_gpus || lacks_claims {
        return None;
    }

    // The kubelet's order varies.
    let mut claimed = resources.claimed_gpus();
    claimed.sort_by_key(|gpu| gpu.device);
    ids.sort_unstable();

    for gpu in claimed {
        ids.push(uuids.get(gpu.device)?);
    }
    Some(ids.into_iter().map(DeviceRef::parse).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From names and UIDs. The pod whose UID is `done` has ended.
    fn pods(names_and_uids: &[(&str, &str)]) -> BTreeMap<PodName, Pod> {
        let mut pods = BTreeMap::new();
        for &(name, uid) in names_and_uids {
            let pod = Pod { uid: uid.into(), has_ended: uid == "done", ..Pod::default() };
            pods.insert(PodName { namespace: "lab".into(), name: name.into() }, pod);
        }
        pods
    }

    fn listed(resources: Vec<PodResources>, pods: &BTreeMap<PodName, Pod>) -> KubeletListing {
        let mut listing = KubeletListing::default();
        listing.renew(resources, pods);
        listing
    }

    #[test]
    fn what_the_kubelet_leaves_out_is_kept_or_unknown_but_never_free() {
        let mut known = pods(&[("kept", "1"), ("new", "2"), ("of_claims", "3"), ("of_init", "4")]);
        for (PodName { name, .. }, pod) in &mut known {
            pod.has_started = true;
            pod.has_claims = name == "of_claims";
            pod.init_gpus = usize::from(name == "of_init");
        }
        let mut listing =
            listed(vec![PodResources::with("kept", "nvidia.com/gpu", &["GPU-1"])], &known);
        listing.renew(
            ["of_claims", "of_init"].map(|name| PodResources::with(name, "", &[])).into(),
            &known,
        );
        let joined = listing.join(&known, &ClaimedUuids::new(), None, None);
        assert_eq!(counts(&joined), [("1", Some(1)), ("2", None), ("3", None), ("4", None)]);
    }

    fn counts(allocations: &Allocations) -> Vec<(&str, Option<usize>)> {
        allocations
            .jobs
            .iter()
            .map(|allocation| (&*allocation.job.id, allocation.devices.as_ref().map(Vec::len)))
            .collect()
    }

    #[test]
    fn only_gpus_of_pods_that_have_not_ended_count() {
        let known = pods(&[("a", "1"), ("b", "2"), ("c", "3"), ("d", "done"), ("e", "5")]);
        let resources = vec![
            PodResources::with("a", "nvidia.com/gpu.shared", &["nvidia0/vgpu1", "nvidia1/vgpu0"]),
            PodResources::with("b", "nvidia.com/A100", &["GPU-1"]),
            PodResources::with("c", "nvidia.com/hostdev", &["0000:3b:00.1"]),
            PodResources::with("d", "nvidia.com/gpu", &["GPU-1"]),
            PodResources::with("stranger", "example.com/fpga", &["0"]),
        ];
        let joined = listed(resources, &known).join(&known, &ClaimedUuids::new(), None, None);
        assert_eq!(
            counts(&joined),
            [("1", Some(2)), ("2", Some(1)), ("3", Some(0)), ("5", Some(0))]
        );
        assert_eq!(joined.coverage, Coverage::Complete);
    }

    #[test]
    fn an_old_listing_holds_for_the_same_pod_while_it_has_a_cgroup() {
        let resources =
            ["a", "b", "c"].map(|name| PodResources::with(name, "nvidia.com/gpu", &["GPU-1"]));
        let listing = listed(resources.into(), &pods(&[("a", "1"), ("b", "2"), ("c", "3")]));
        let now = pods(&[("a", "1"), ("b", "2"), ("c", "4")]);
        let with_cgroup = ["1".into(), "4".into()].into();
        let joined = listing.join(
            &now,
            &ClaimedUuids::new(),
            Some(&with_cgroup),
            Some(Problem::new("down", "")),
        );
        assert_eq!(counts(&joined), [("1", Some(1)), ("4", None)]);
        assert_eq!(joined.coverage, Coverage::Partial);
    }

    #[test]
    fn a_gpu_of_a_pod_that_we_have_not_heard_of_leaves_the_node_in_doubt() {
        let listing =
            listed(vec![PodResources::with("a", "nvidia.com/gpu", &["GPU-1"])], &pods(&[]));
        assert_eq!(
            listing.join(&pods(&[]), &ClaimedUuids::new(), None, None).coverage,
            Coverage::Partial
        );
    }
}
