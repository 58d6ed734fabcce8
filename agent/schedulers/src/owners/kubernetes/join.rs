//! Joins the kubelet's devices with the API server's pods, and outlasts the loss of either.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Coverage, Problem};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::{JobId, SchedulerKind};

use super::kubelet::PodResources;
use super::pod::{Pod, PodName};
use super::slices::Uuids;
use crate::owners::cgroup::{self, subfolders};

/// The kubelet's last answer.
#[derive(Default)]
pub(super) struct Listing {
    /// By the UID that each name had then, since a StatefulSet uses its names again.
    by_uid: BTreeMap<String, PodResources>,
    /// Whether it had GPUs under a name that the API server has not told of.
    has_strangers: bool,
}

impl Listing {
    /// A pod keeps its GPUs for life, and a kubelet that has just started leaves them out.
    pub(super) fn renew(&mut self, resources: Vec<PodResources>, pods: &BTreeMap<PodName, Pod>) {
        let uids: BTreeSet<&String> = pods.values().map(|pod| &pod.uid).collect();
        self.by_uid.retain(|uid, _| uids.contains(uid));
        self.has_strangers = false;
        for own in resources {
            match pods.get(&(own.namespace.clone(), own.name.clone())) {
                Some(pod)
                    if !own.has_gpus()
                        && self.by_uid.get(&pod.uid).is_some_and(PodResources::has_gpus) => {}
                Some(pod) => drop(self.by_uid.insert(pod.uid.clone(), own)),
                None => self.has_strangers |= own.has_gpus(),
            }
        }
    }

    /// The UIDs of the pods that have claimed GPUs.
    pub(super) fn claimants(&self) -> BTreeSet<String> {
        let claiming = self.by_uid.iter().filter(|(_, own)| !own.claimed_gpus().is_empty());
        claiming.map(|(uid, _)| uid.clone()).collect()
    }

    /// `alive` holds the pods' cgroups, and is given when what we know may be out of date.
    pub(super) fn join(
        &self,
        pods: &BTreeMap<PodName, Pod>,
        uuids: &Uuids,
        alive: Option<&BTreeSet<String>>,
        problem: Option<Problem>,
    ) -> Allocations {
        let is_running = |pod: &&Pod| {
            let names = || pod.aliases.iter().chain([&pod.uid]);
            !pod.has_ended && alive.is_none_or(|alive| names().any(|name| alive.contains(name)))
        };
        let devices = |pod: &Pod, own: &PodResources| {
            if own.gpu_ids().len() < pod.init_gpus
                || (pod.has_claims && pod.has_started && !own.has_claims())
            {
                return None;
            }
            let claimed =
                own.claimed_gpus().into_iter().map(|device| Some(uuids.get(device)?.as_str()));
            own.gpu_ids()
                .into_iter()
                .map(Some)
                .chain(claimed)
                .map(|id| id.map(DeviceRef::parse))
                .collect()
        };
        let allocation = |pod: &Pod| {
            // A pod that the kubelet has not admitted holds nothing yet.
            let unlisted = (problem.is_none() && !pod.has_started).then(Vec::new);
            Allocation {
                job: JobId::new(SchedulerKind::Kubernetes, &pod.uid),
                aliases: pod.aliases.clone(),
                devices: self.by_uid.get(&pod.uid).map_or(unlisted, |own| devices(pod, own)),
                details: pod.details.clone(),
            }
            .into()
        };
        let jobs = pods.values().filter(is_running).map(allocation).collect();
        let mut allocations = Allocations::of(AllocationSource::Kubernetes, jobs, problem);
        if self.has_strangers {
            allocations.coverage = Coverage::Partial;
        }
        allocations
    }
}

/// The UIDs of the pods that have a cgroup, under v1 or v2. `None` if the kubelet's tree is not there.
pub(super) fn pod_cgroups(mount: &Path) -> Option<BTreeSet<String>> {
    fn search(folder: &Path, depth: u32, found: &mut Option<BTreeSet<String>>) {
        for (path, name) in subfolders(folder) {
            if name.contains("kubepods") {
                found.get_or_insert_default();
            }
            let leads_on = name.contains("kube")
                || ["cpu", "pids", "burstable", "besteffort"].contains(&&*name);
            match cgroup::pod_uid(&name) {
                Some(uid) => drop(found.get_or_insert_default().insert(uid)),
                None if leads_on && depth > 0 => search(&path, depth - 1, found),
                None => {}
            }
        }
    }
    let mut found = None;
    search(mount, 4, &mut found);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pods(all: &[(&str, &str)]) -> BTreeMap<PodName, Pod> {
        let pod = |&(name, uid): &(&str, &str)| {
            (
                ("lab".into(), name.into()),
                Pod { uid: uid.into(), has_ended: uid == "done", ..Pod::default() },
            )
        };
        all.iter().map(pod).collect()
    }

    fn listed(resources: Vec<PodResources>, pods: &BTreeMap<PodName, Pod>) -> Listing {
        let mut listing = Listing::default();
        listing.renew(resources, pods);
        listing
    }

    #[test]
    fn what_the_kubelet_leaves_out_is_kept_or_unknown_but_never_free() {
        let mut known = pods(&[("kept", "1"), ("new", "2"), ("of_claims", "3"), ("of_init", "4")]);
        for ((_, name), pod) in &mut known {
            (pod.has_started, pod.has_claims, pod.init_gpus) =
                (true, name == "of_claims", usize::from(name == "of_init"));
        }
        let mut listing =
            listed(vec![PodResources::with("kept", "nvidia.com/gpu", &["GPU-1"])], &known);
        listing.renew(
            ["of_claims", "of_init"].map(|name| PodResources::with(name, "", &[])).into(),
            &known,
        );
        let joined = listing.join(&known, &Uuids::new(), None, None);
        assert_eq!(counts(&joined), [("1", Some(1)), ("2", None), ("3", None), ("4", None)]);
    }

    fn counts(allocations: &Allocations) -> Vec<(&str, Option<usize>)> {
        allocations
            .jobs
            .iter()
            .map(|own| (&*own.job.id, own.devices.as_ref().map(Vec::len)))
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
        let joined = listed(resources, &known).join(&known, &Uuids::new(), None, None);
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
        let (now, alive) =
            (pods(&[("a", "1"), ("b", "2"), ("c", "4")]), ["1".into(), "4".into()].into());
        let joined =
            listing.join(&now, &Uuids::new(), Some(&alive), Some(Problem::new("down", "")));
        assert_eq!(
            (counts(&joined), joined.coverage),
            (vec![("1", Some(1)), ("4", None)], Coverage::Partial)
        );
    }

    #[test]
    fn a_gpu_of_a_pod_that_we_have_not_heard_of_leaves_the_node_in_doubt() {
        let listing =
            listed(vec![PodResources::with("a", "nvidia.com/gpu", &["GPU-1"])], &pods(&[]));
        assert_eq!(listing.join(&pods(&[]), &Uuids::new(), None, None).coverage, Coverage::Partial);
    }

    #[test]
    fn pods_cgroups_are_found_under_both_drivers() {
        let mount = tempfile::tempdir().unwrap();
        assert_eq!(pod_cgroups(mount.path()), None);
        let [a, b] = ["a", "b"].map(|digit| [8, 4, 4, 4, 12].map(|n| digit.repeat(n)).join("-"));
        let slice = format!(
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
            b.replace('-', "_")
        );
        for folder in [format!("pids/kubepods/besteffort/pod{a}"), slice] {
            std::fs::create_dir_all(mount.path().join(folder)).unwrap();
        }
        assert_eq!(pod_cgroups(mount.path()), Some([a, b].into()));
    }
}
