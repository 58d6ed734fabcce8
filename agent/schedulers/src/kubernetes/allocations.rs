//! Kubernetes's allocations: devices from the kubelet, and pods from the API server.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuwarden_config::Config;
use gpuwarden_model::allocation::{Allocations, Coverage, Problem};
use kube::Client;
use tokio::sync::watch::Receiver;

use super::join::KubeletListing;
use super::kubelet::Kubelet;
use super::pod::{Pod, PodName};
use super::pod_cgroups::pod_cgroups;
use super::slices::{self, ClaimedUuids};
use super::watch::{self, WatchState};
use crate::backoff::Backoff;
use crate::scheduler::Reporter;

/// The kubelet has no watch, so it is asked this often, and after each change to a pod.
const LIST_EVERY: Duration = Duration::from_secs(2);
const LIST_AT_MOST_EVERY: Duration = Duration::from_millis(250);

const RETRY_SLICES_WITHIN: Duration = Duration::from_mins(5);

pub(super) async fn follow(config: &Config, reporter: &mut Reporter) {
    let node = config.node_name();
    let mut follower = PodFollower {
        watch_state: watch::spawn(&node, &config.owners.team_label),
        kubelet: Kubelet::new(&config.host.kubelet_socket, &[]),
        listing: KubeletListing::default(),
        claims: ClaimCache::default(),
        node,
    };

    loop {
        reporter.report(follower.read(config).await);

        tokio::time::sleep(LIST_AT_MOST_EVERY).await;
        let pod_change = follower.watch_state.changed();
        let _ = tokio::time::timeout(LIST_EVERY - LIST_AT_MOST_EVERY, pod_change).await;
    }
}

struct PodFollower {
    node: String,
    watch_state: Receiver<WatchState>,
    kubelet: Kubelet,
    listing: KubeletListing,
    claims: ClaimCache,
}

/// The watch's state at one time. Keep it briefly: the watch has to copy a table that is shared.
struct WatchedPods {
    /// `None` before the first list.
    pods: Option<Arc<BTreeMap<PodName, Pod>>>,
    problem: Option<Problem>,
    client: Option<Client>,
}

impl PodFollower {
    fn watched_pods(&mut self) -> WatchedPods {
        let state = self.watch_state.borrow_and_update();
        WatchedPods {
            pods: state.table.as_ref().map(|table| table.by_name.clone()),
            problem: state.problem.clone(),
            client: state.client.clone(),
        }
    }

    async fn read(&mut self, config: &Config) -> Allocations {
        let kubelet_answer = self.kubelet.list().await;
        let watched = self.watched_pods();
        let is_listed = watched.pods.is_some();
        let pods = watched.pods.unwrap_or_default();

        let mut kubelet_problem = None;
        match kubelet_answer {
            Ok(resources) => self.listing.renew(resources, &pods),
            Err(problem) => kubelet_problem = Some(problem),
        }
        self.claims.update(self.listing.claimants(), watched.client, &self.node).await;

        // While either source is down, the cgroups show which pods still run.
        let with_cgroup = if kubelet_problem.is_some() {
            Some(pod_cgroups(&config.host.cgroup).unwrap_or_default())
        } else if watched.problem.is_some() {
            pod_cgroups(&config.host.cgroup)
        } else {
            None
        };

        let problem = kubelet_problem.or(watched.problem).or(self.claims.problem.clone());
        let mut allocations =
            self.listing.join(&pods, &self.claims.uuids, with_cgroup.as_ref(), problem);
        if !is_listed {
            allocations.coverage = Coverage::Partial;
        }
        allocations
    }
}

/// The ResourceSlices are read when a pod with a claim comes, and at no other time.
#[derive(Default)]
struct ClaimCache {
    uuids: ClaimedUuids,
    /// The UIDs of the pods that were there when the slices were read.
    read_for: BTreeSet<String>,
    problem: Option<Problem>,
    backoff: Backoff,
    quiet_until: Option<Instant>,
}

impl ClaimCache {
    async fn update(&mut self, claimants: BTreeSet<String>, client: Option<Client>, node: &str) {
        if claimants.is_subset(&self.read_for) {
            self.read_for = claimants;
            self.problem = None;
            return;
        }
        let Some(client) = client else { return };
        if self.quiet_until.is_some_and(|quiet_until| Instant::now() <= quiet_until) {
            return;
        }

        match slices::fetch(&client, node).await {
            Ok(uuids) => *self = Self { uuids, read_for: claimants, ..Self::default() },
            Err(problem) => {
                self.problem = Some(problem);
                self.quiet_until = Some(Instant::now() + self.backoff.next(RETRY_SLICES_WITHIN));
            }
        }
    }
}
