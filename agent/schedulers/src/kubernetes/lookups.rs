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

/// One pass makes no further request after this long, so that pods' ends are still seen.
const LONGEST_PASS: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    /// These three are by the pod's UID.
    Claims(String),
    Slices(String),
    Owners(String),
    Namespace(String),
}

struct Failure {
    problem: Problem,
    backoff: Backoff,
    quiet_until: Instant,
}

/// A request that has failed is left alone for a while, and does not hold up the others.
#[derive(Default)]
struct Failures(BTreeMap<Subject, Failure>);

impl Failures {
    async fn attempt<T>(
        &mut self,
        subject: Subject,
        request: impl Future<Output = Result<T, Problem>>,
    ) -> Option<T> {
        if self.0.get(&subject).is_some_and(|failure| Instant::now() < failure.quiet_until) {
            return None;
        }
        let outcome = request.await;
        let mut backoff =
            self.0.remove(&subject).map(|failure| failure.backoff).unwrap_or_default();
        match outcome {
            Ok(answer) => Some(answer),
            Err(problem) => {
                let quiet_until = Instant::now() + backoff.next(RETRY_WITHIN);
                self.0.insert(subject, Failure { problem, backoff, quiet_until });
                None
            }
        }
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
    slices: BTreeMap<String, SliceDevices>,
    failures: Failures,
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
        self.slices.retain(|uid, _| uids.contains(uid));
        self.failures.0.retain(|subject, _| match subject {
            Subject::Claims(uid) | Subject::Slices(uid) | Subject::Owners(uid) => {
                uids.contains(uid)
            }
            Subject::Namespace(name) => namespaces.contains(name),
        });

        let began = Instant::now();
        for (name, pod) in pods.iter().take_while(|_| began.elapsed() < LONGEST_PASS) {
            self.update_claims(client, &name.namespace, pod).await;
            self.update_slices(client, pod).await;
            self.update_workload(client, &name.namespace, pod).await;
            self.update_team(client, &name.namespace, pod).await;
        }
    }

    async fn update_claims(&mut self, client: &Client, namespace: &str, pod: &Pod) {
        if pod.claims.is_empty() || self.claims.contains_key(&pod.uid) {
            return;
        }
        let request = claims::fetch(client, namespace, &pod.claims);
        if let Some(results) =
            self.failures.attempt(Subject::Claims(pod.uid.clone()), request).await
        {
            self.claims.insert(pod.uid.clone(), results);
            self.slices.remove(&pod.uid);
        }
    }

    /// Keeps the devices that the pod has claimed, or all of them if its claims cannot be read.
    async fn update_slices(&mut self, client: &Client, pod: &Pod) {
        let claimed = self.claims.get(&pod.uid);
        let needs_them = claimed.map_or(pod.has_started, |results| !results.is_empty());
        if pod.claims.is_empty() || !needs_them || self.slices.contains_key(&pod.uid) {
            return;
        }

        let request = async {
            let mut devices = slices::fetch(client, &self.node).await?;
            let Some(claimed) = claimed else { return Ok(devices) };
            let wanted: BTreeSet<_> = claimed.iter().map(ClaimResult::device).collect();
            devices.retain(|name, _| wanted.contains(name));
            if devices.len() < wanted.len() {
                let found = "a pod has claimed a GPU that is in none of this node's ResourceSlices";
                return Err(Problem::new(
                    found,
                    "See whether NVIDIA's DRA plugin runs on the node",
                ));
            }
            Ok(devices)
        };
        if let Some(devices) =
            self.failures.attempt(Subject::Slices(pod.uid.clone()), request).await
        {
            self.slices.insert(pod.uid.clone(), devices);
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
        let Some(chain) = self.failures.attempt(Subject::Owners(pod.uid.clone()), request).await
        else {
            return;
        };
        self.workloads.insert(pod.uid.clone(), owners::topmost(&chain).cloned());

        if let Some(known) = self.teams.get_mut(namespace) {
            known.read_again_at = Instant::now();
        }
    }

    async fn update_team(&mut self, client: &Client, namespace: &str, pod: &Pod) {
        let is_due =
            |known: &NamespaceTeam| pod.may_use_gpus() && known.read_again_at <= Instant::now();
        if !self.teams.get(namespace).is_none_or(is_due) {
            return;
        }
        let request = namespaces::team(client, namespace, &self.team_label);
        if let Some(team) =
            self.failures.attempt(Subject::Namespace(namespace.into()), request).await
        {
            let read_again_at = Instant::now() + jittered(READ_NAMESPACE_EVERY);
            self.teams.insert(namespace.into(), NamespaceTeam { team, read_again_at });
        }
    }

    pub(super) fn claimed(&self, pod: &Pod) -> Option<&[ClaimResult]> {
        self.claims.get(&pod.uid).map(Vec::as_slice)
    }

    pub(super) fn slices(&self, pod: &Pod) -> Option<&SliceDevices> {
        self.slices.get(&pod.uid)
    }

    /// The pod's details, with its Namespace's team and its topmost owner.
    pub(super) fn details(&self, name: &PodName, pod: &Pod) -> Arc<JobDetails> {
        let mut details = JobDetails::clone(&pod.details);
        match self.teams.get(&name.namespace) {
            Some(known) => details.namespace_team.clone_from(&known.team),
            // The pod's own label counts only once its Namespace is known to have none.
            None => details.team_label = None,
        }
        owners::set_workload(&mut details, self.workloads.get(&pod.uid).and_then(Option::as_ref));

        // Most pods add nothing, and a node can have thousands.
        if details == *pod.details { pod.details.clone() } else { details.into() }
    }

    /// A pod that has not started may just be waiting for its claim.
    pub(super) fn problem(&self, pods: &BTreeMap<PodName, Pod>) -> Option<Problem> {
        let has_started =
            |uid: &String| pods.values().any(|pod| pod.uid == *uid && pod.has_started);
        let mut failures = self.failures.0.iter();
        let (_, failure) = failures.find(|(subject, _)| match subject {
            Subject::Claims(uid) => has_started(uid),
            Subject::Slices(_) | Subject::Owners(_) | Subject::Namespace(_) => true,
        })?;
        Some(failure.problem.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_request_that_has_failed_waits_and_holds_up_no_other() {
        let mut failures = Failures::default();
        let claims = |uid: &str| Subject::Claims(uid.into());
        assert_eq!(
            failures.attempt::<u8>(claims("a"), async { Err(Problem::new("gone", "")) }).await,
            None
        );
        assert_eq!(failures.attempt(claims("a"), async { Ok(1) }).await, None);
        assert_eq!(failures.attempt(claims("b"), async { Ok(2) }).await, Some(2));
    }

    #[test]
    fn a_pods_own_label_names_no_team_until_its_namespace_has_been_read() {
        let details = JobDetails { team_label: Some("search".into()), ..JobDetails::default() };
        let pod = Pod { details: details.into(), ..Pod::default() };
        let name = PodName { namespace: "dev".into(), name: "pod".into() };
        assert_eq!(Lookups::default().details(&name, &pod).team_label, None);
    }
}
