//! What the API server is asked beyond the pods themselves: their Namespaces, owners and claims, and the
//! node's ResourceSlices. Each is asked for when a pod needs it, and then remembered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuwarden_model::allocation::{JobDetails, Problem};
use kube::Client;

use super::claims::{self, ClaimResult};
use super::metadata::OwnerReference;
use super::pod::{Pod, PodName};
use super::rights::pods_problem;
use super::slices::{self, SliceDevices};
use super::{namespaces, owners};
use crate::backoff::{Backoff, jittered};

const RETRY_WITHIN: Duration = Duration::from_mins(5);

/// For a Namespace that has a pod with GPUs here. It is also read again when such a pod comes.
const READ_NAMESPACE_EVERY: Duration = Duration::from_mins(10);

struct NamespaceTeam {
    team: Option<String>,
    read_again_at: Instant,
}

/// A kind of request that has failed is left alone for a while, and does not hold up the others.
#[derive(Default)]
struct Attempts {
    problem: Option<Problem>,
    backoff: Backoff,
    quiet_until: Option<Instant>,
}

impl Attempts {
    async fn make<T>(&mut self, request: impl Future<Output = Result<T, Problem>>) -> Option<T> {
        if self.quiet_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        let outcome = request.await;
        match &outcome {
            Ok(_) => *self = Self::default(),
            Err(problem) => {
                self.problem = Some(problem.clone());
                self.quiet_until = Some(Instant::now() + self.backoff.next(RETRY_WITHIN));
            }
        }
        outcome.ok()
    }
}

#[derive(Default)]
pub(super) struct Lookups {
    node: String,
    team_label: String,
    teams: BTreeMap<String, NamespaceTeam>,
    /// These three are by the pod's UID.
    workloads: BTreeMap<String, Option<OwnerReference>>,
    claims: BTreeMap<String, Vec<ClaimResult>>,
    slices_read_for: BTreeSet<String>,
    slices: Option<SliceDevices>,
    for_teams: Attempts,
    for_workloads: Attempts,
    for_claims: Attempts,
    for_slices: Attempts,
}

impl Lookups {
    pub(super) fn new(node: &str, team_label: &str) -> Self {
        Self { node: node.into(), team_label: team_label.into(), ..Self::default() }
    }

    /// `pods` are those that the kubelet has admitted, and that have not ended.
    pub(super) async fn update(&mut self, client: &Client, pods: &[(&PodName, &Pod)]) {
        let uids: BTreeSet<&String> = pods.iter().map(|(_, pod)| &pod.uid).collect();
        let namespaces: BTreeSet<&String> = pods.iter().map(|(name, _)| &name.namespace).collect();
        self.teams.retain(|namespace, _| namespaces.contains(namespace));
        self.workloads.retain(|uid, _| uids.contains(uid));
        self.claims.retain(|uid, _| uids.contains(uid));
        self.slices_read_for.retain(|uid| uids.contains(uid));

        for (name, pod) in pods {
            self.update_claims(client, &name.namespace, pod).await;
            self.update_workload(client, &name.namespace, pod).await;
            self.update_team(client, &name.namespace, pod).await;
        }

        // A failure no longer matters once the pods that it was for have gone.
        let claimants = || pods.iter().map(|(_, pod)| pod).filter(|pod| !pod.claims.is_empty());
        if claimants().all(|pod| self.claims.contains_key(&pod.uid)) {
            self.for_claims = Attempts::default();
        }
        if claimants().next().is_none() {
            self.for_slices = Attempts::default();
        }
        if pods.iter().all(|(_, pod)| !pod.may_use_gpus() || self.workloads.contains_key(&pod.uid))
        {
            self.for_workloads = Attempts::default();
        }
        if pods.is_empty() {
            self.for_teams = Attempts::default();
        }
    }

    async fn update_claims(&mut self, client: &Client, namespace: &str, pod: &Pod) {
        if pod.claims.is_empty() {
            return;
        }
        if !self.claims.contains_key(&pod.uid)
            && let Some(results) =
                self.for_claims.make(claims::fetch(client, namespace, &pod.claims)).await
        {
            self.claims.insert(pod.uid.clone(), results);
        }

        let may_have_gpus = self.claims.get(&pod.uid).is_none_or(|results| !results.is_empty());
        if may_have_gpus
            && !self.slices_read_for.contains(&pod.uid)
            && let Some(devices) = self.for_slices.make(slices::fetch(client, &self.node)).await
        {
            self.slices = Some(devices);
            self.slices_read_for.insert(pod.uid.clone());
        }
    }

    async fn update_workload(&mut self, client: &Client, namespace: &str, pod: &Pod) {
        if !pod.may_use_gpus() || self.workloads.contains_key(&pod.uid) {
            return;
        }
        let request = async {
            let chain = owners::chain(client, namespace, pod.controller.as_deref()).await;
            chain.map_err(|error| pods_problem("read a pod's owner", &error))
        };
        let Some(chain) = self.for_workloads.make(request).await else { return };
        self.workloads.insert(pod.uid.clone(), owners::topmost(&chain).cloned());

        if let Some(known) = self.teams.get_mut(namespace) {
            known.read_again_at = Instant::now();
        }
    }

    async fn update_team(&mut self, client: &Client, namespace: &str, pod: &Pod) {
        let is_due =
            |known: &NamespaceTeam| pod.may_use_gpus() && known.read_again_at <= Instant::now();
        if self.teams.get(namespace).is_none_or(is_due)
            && let Some(team) =
                self.for_teams.make(namespaces::team(client, namespace, &self.team_label)).await
        {
            let read_again_at = Instant::now() + jittered(READ_NAMESPACE_EVERY);
            self.teams.insert(namespace.into(), NamespaceTeam { team, read_again_at });
        }
    }

    pub(super) fn claimed(&self, pod: &Pod) -> Option<&[ClaimResult]> {
        self.claims.get(&pod.uid).map(Vec::as_slice)
    }

    pub(super) fn slices(&self, pod: &Pod) -> Option<&SliceDevices> {
        self.slices.as_ref().filter(|_| self.slices_read_for.contains(&pod.uid))
    }

    /// The pod's details, with its Namespace's team and its topmost owner.
    pub(super) fn details(&self, name: &PodName, pod: &Pod) -> Arc<JobDetails> {
        let team = self.teams.get(&name.namespace).and_then(|known| known.team.clone());
        let topmost = self.workloads.get(&pod.uid).and_then(Option::as_ref);
        if team.is_none() && topmost.is_none() {
            return pod.details.clone();
        }
        let mut details = JobDetails { namespace_team: team, ..JobDetails::clone(&pod.details) };
        owners::set_workload(&mut details, topmost);
        details.into()
    }

    pub(super) fn problem(&self) -> Option<Problem> {
        let attempts = [&self.for_claims, &self.for_slices, &self.for_teams, &self.for_workloads];
        attempts.into_iter().find_map(|attempts| attempts.problem.clone())
    }
}
