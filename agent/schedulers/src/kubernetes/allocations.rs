//! Kubernetes's allocations: devices from the kubelet, and pods from the API server.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuwarden_config::Config;
use gpuwarden_model::allocation::{Allocations, Coverage, Problem};
use kube::Client;

use super::holders;
use super::join::{JoinInput, KubeletListing};
use super::kubelet::Kubelet;
use super::lookups::Lookups;
use super::pod::{Pod, PodName};
use super::pod_cgroups::pod_cgroups;
use super::pod_resources::PodResources;
use super::watch::{self, WatchState};
use crate::scheduler::Reporter;

/// The kubelet has no watch, so it is asked this often, and after each change to a pod.
const LIST_EVERY: Duration = Duration::from_secs(2);
const LIST_AT_MOST_EVERY: Duration = Duration::from_millis(250);

/// The plugins' offer is asked for when a pod needs it, and this often while that does not help.
const ASK_FOR_OFFER_EVERY: Duration = Duration::from_secs(30);

pub(super) async fn follow(config: &Config, reporter: &mut Reporter) {
    let mut watch_state = watch::spawn(&config.node_name(), holders::pod_reading(&config.owners));
    let mut reader = AllocationReader::new(config);
    loop {
        let kubelet_answer = reader.kubelet.list().await;
        let watched = WatchedPods::from(&*watch_state.borrow_and_update());
        reporter.report(reader.read(config, kubelet_answer, watched).await);

        tokio::time::sleep(LIST_AT_MOST_EVERY).await;
        let _ = tokio::time::timeout(LIST_EVERY - LIST_AT_MOST_EVERY, watch_state.changed()).await;
    }
}

/// The watch's state at one time. Keep it briefly: the watch has to copy a table that is shared.
pub(super) struct WatchedPods {
    /// `None` before the first list.
    pub(super) pods: Option<Arc<BTreeMap<PodName, Pod>>>,
    pub(super) problem: Option<Problem>,
    pub(super) client: Option<Client>,
}

impl From<&WatchState> for WatchedPods {
    fn from(state: &WatchState) -> Self {
        Self {
            pods: state.table.as_ref().map(|table| table.by_name.clone()),
            problem: state.problem.clone(),
            client: state.client.clone(),
        }
    }
}

pub(super) struct AllocationReader {
    pub(super) kubelet: Kubelet,
    listing: KubeletListing,
    lookups: Lookups,
    offer_asked_at: Instant,
    /// The UIDs of the pods that needed the offer then.
    offer_asked_for: BTreeSet<String>,
}

impl AllocationReader {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            kubelet: Kubelet::new(&config.host.kubelet_socket, &[]),
            listing: KubeletListing::default(),
            lookups: Lookups::new(&config.node_name(), &config.owners.team_label),
            offer_asked_at: Instant::now(),
            offer_asked_for: BTreeSet::new(),
        }
    }

    pub(super) async fn read(
        &mut self,
        config: &Config,
        kubelet_answer: Result<Vec<PodResources>, Problem>,
        watched: WatchedPods,
    ) -> Allocations {
        // The first list comes a moment before the client, without which teams would be wrong.
        let is_listed =
            watched.pods.is_some() && (watched.client.is_some() || watched.problem.is_some());
        let pods = watched.pods.filter(|_| is_listed).unwrap_or_default();

        let mut kubelet_problem = None;
        match kubelet_answer {
            Ok(resources) => {
                self.listing.renew(resources, &pods);
                self.update_offer().await;
            }
            Err(problem) => kubelet_problem = Some(problem),
        }
        if let Some(client) = &watched.client
            && watched.problem.is_none()
        {
            self.lookups.update(client, &self.listing.admitted(&pods)).await;
        }

        // While either source is down, the cgroups show which pods still run.
        let with_cgroup = if kubelet_problem.is_some() {
            Some(pod_cgroups(&config.host.cgroup).unwrap_or_default())
        } else if watched.problem.is_some() {
            pod_cgroups(&config.host.cgroup)
        } else {
            None
        };

        let mut allocations = self.listing.join(JoinInput {
            pods: &pods,
            lookups: &self.lookups,
            kai_namespaces: &config.owners.kai_namespaces,
            with_cgroup,
            problem: kubelet_problem.or(watched.problem),
        });
        if !is_listed {
            allocations.coverage = Coverage::Partial;
        }
        allocations
    }

    /// Without an answer, the adapters say which GPUs that leaves in doubt.
    async fn update_offer(&mut self) {
        let awaiting = self.listing.awaiting_offer();
        let is_due = !awaiting.is_subset(&self.offer_asked_for)
            || (!awaiting.is_empty() && self.offer_asked_at.elapsed() > ASK_FOR_OFFER_EVERY);
        if is_due {
            self.offer_asked_at = Instant::now();
            self.offer_asked_for = awaiting;
            if let Ok(offer) = self.kubelet.offer().await {
                self.listing.offer.update(offer);
            }
        }
    }
}
