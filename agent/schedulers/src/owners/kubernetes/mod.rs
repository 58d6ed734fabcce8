//! Kubernetes's allocations: devices from the kubelet, and pods from the API server.

pub mod api;
pub mod containers;
mod join;
mod kubelet;
pub mod labels;
pub mod metadata;
mod pod;
mod pod_resources;
pub mod read;
mod slices;
mod watch;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpuwarden_config::Config;
use gpuwarden_model::allocation::{Allocations, Coverage, Problem};

use self::join::Listing;
use self::kubelet::Kubelet;
pub use self::pod::PodObject;
use self::slices::Uuids;
use self::watch::{Pods, Watch};
use super::backoff::Backoff;
use super::schedulers::{Diagnosis, Reporter};

/// The kubelet has no watch. It is also asked after each change to a pod, but no more than this often.
const LIST_EVERY: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(2);

/// The ResourceSlices are read when a pod with a claim comes, and at no other time.
#[derive(Default)]
struct Claims {
    uuids: Uuids,
    read_for: BTreeSet<String>,
    problem: Option<Problem>,
    backoff: Backoff,
    quiet_until: Option<Instant>,
}

impl Claims {
    async fn update(
        &mut self,
        claimants: BTreeSet<String>,
        client: Option<kube::Client>,
        node: &str,
    ) {
        if claimants.is_subset(&self.read_for) {
            (self.read_for, self.problem) = (claimants, None);
        } else if let Some(client) = client.filter(|_| self.quiet_until < Some(Instant::now())) {
            match slices::fetch(&client, node).await {
                Ok(uuids) => *self = Self { uuids, read_for: claimants, ..Self::default() },
                Err(problem) => {
                    self.problem = Some(problem);
                    self.quiet_until =
                        Some(Instant::now() + self.backoff.next(Duration::from_mins(5)));
                }
            }
        }
    }
}

pub(super) async fn follow(config: &Config, reporter: &mut Reporter) {
    let (node, (sender, mut pods)) =
        (config.node_name(), tokio::sync::watch::channel(Pods::default()));
    tokio::spawn(
        Watch { node: node.clone(), team_label: config.owners.team_label.clone(), pods: sender }
            .run(),
    );
    let mut kubelet = Kubelet::new(&config.host.kubelet_socket, &[]);
    let mut listing = Listing::default();
    let mut claims = Claims::default();
    loop {
        let resources = kubelet.list().await;
        let (known, watch_problem, client) = {
            let pods = pods.borrow_and_update();
            let known = pods.table.as_ref().map(|table| table.by_name.clone());
            (known, pods.problem.clone(), pods.client.clone())
        };
        let is_listed = known.is_some();
        let known = known.unwrap_or_default();
        let kubelet_problem = resources.map(|own| listing.renew(own, &known)).err();
        claims.update(listing.claimants(), client, &node).await;

        let alive = match (&kubelet_problem, &watch_problem) {
            (Some(_), _) => Some(join::pod_cgroups(&config.host.cgroup).unwrap_or_default()),
            (None, Some(_)) => join::pod_cgroups(&config.host.cgroup),
            (None, None) => None,
        };
        let problem = kubelet_problem.or(watch_problem).or(claims.problem.clone());
        let joined = listing.join(&known, &claims.uuids, alive.as_ref(), problem);
        let coverage = if is_listed { joined.coverage } else { Coverage::Partial };
        reporter.report(Allocations { coverage, ..joined });
        // The watch would have to copy a table that is still shared.
        drop(known);

        tokio::time::sleep(LIST_EVERY.start).await;
        let _ = tokio::time::timeout(LIST_EVERY.end - LIST_EVERY.start, pods.changed()).await;
    }
}

pub(super) async fn examine(config: &Config) -> Vec<Diagnosis> {
    let node = config.node_name();
    let resources = Kubelet::new(&config.host.kubelet_socket, &[]).list().await;
    let has_pods = resources.as_ref().is_ok_and(|own| !own.is_empty());
    let has_claims = resources.iter().flatten().any(|own| !own.claimed_gpus().is_empty());
    let ask_api = async {
        let client = api::connect().await?;
        let counted = watch::list(&client, &node, |count: &mut usize, _| {
            *count += 1;
            Ok(())
        });
        let (count, _) =
            counted.await.map_err(|error| api::problem("list this node's pods", &error))?;
        if count == 0 && has_pods {
            let fix = "Set NODE_NAME or host.node_name to the Node's name";
            return Err(Problem::new(format!("the API server lists no pod on {node}"), fix));
        }
        if has_claims {
            slices::fetch(&client, &node).await?;
        }
        Ok(format!("the API server lists {count} pods on {node}"))
    };
    let mut findings = vec![
        Diagnosis::of(resources.map(|own| format!("the kubelet lists {} pods", own.len()))),
        Diagnosis::of(ask_api.await),
    ];
    if join::pod_cgroups(&config.host.cgroup).is_none() {
        findings.push(Diagnosis::Advice(Problem::new(
            format!(
                "no pod's cgroup is under {}, so allocations are lost while the kubelet is down",
                config.host.cgroup.display()
            ),
            "Mount the host's /sys/fs/cgroup, and name it in host.cgroup",
        )));
    }
    findings
}
