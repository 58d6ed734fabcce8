//! The one watch on this node's pods.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_io::input::Budget;
use gpuwarden_model::allocation::Problem;
use kube::Client;
use kube::api::{ListParams, WatchParams};
use tokio::sync::watch::Sender;

use super::api;
use super::pod::{Pod, PodName, PodObject};
use super::read::{self, Event, Events};
use crate::owners::backoff::{Backoff, jittered};

const LONGEST_WAIT: Duration = Duration::from_mins(1);

const PODS: &str = "/api/v1/pods";

/// A finished pod takes about 300 bytes of this, and a running one about 1,500.
const MAX_KEPT_BYTES: usize = 16 << 20;

/// The client gives a silent watch up just after this.
const LONGEST_WATCH: Duration = Duration::from_secs(290);

pub(super) struct PodTable {
    pub(super) by_name: Arc<BTreeMap<PodName, Pod>>,
    budget: Budget,
}

impl Default for PodTable {
    fn default() -> Self {
        let budget = Budget::new("the memory for this node's pods", MAX_KEPT_BYTES);
        Self { by_name: Arc::default(), budget }
    }
}

impl PodTable {
    fn insert(&mut self, name: PodName, pod: Pod) -> io::Result<()> {
        self.remove(&name);
        self.budget.spend(pod.footprint(&name))?;
        Arc::make_mut(&mut self.by_name).insert(name, pod);
        Ok(())
    }

    fn remove(&mut self, name: &PodName) {
        if let Some(pod) = Arc::make_mut(&mut self.by_name).remove(name) {
            self.budget.refund(pod.footprint(name));
        }
    }
}

#[derive(Default)]
pub(super) struct Pods {
    /// `None` before the first list.
    pub(super) table: Option<PodTable>,
    pub(super) problem: Option<Problem>,
    pub(super) client: Option<Client>,
}

pub(super) struct Watch {
    pub(super) node: String,
    pub(super) team_label: String,
    pub(super) pods: Sender<Pods>,
}

impl Watch {
    pub(super) async fn run(self) {
        let (mut backoff, mut version) = (Backoff::default(), None);
        loop {
            // Connecting anew picks up a certificate that has been rotated.
            let outcome = match api::connect().await {
                Ok(client) => self
                    .watch(client, &mut version)
                    .await
                    .map_err(|error| api::problem("watch this node's pods", &error)),
                Err(problem) => Err(problem),
            };
            match outcome {
                Ok(()) => backoff = Backoff::default(),
                Err(problem) => self.pods.send_modify(|pods| pods.problem = Some(problem)),
            }
            tokio::time::sleep(backoff.next(LONGEST_WAIT)).await;
        }
    }

    /// Returns when the server ends the watch. Lists first, unless there is a `version` to go on from.
    async fn watch(&self, client: Client, version: &mut Option<String>) -> kube::Result<()> {
        let since = match version {
            Some(since) => since.clone(),
            None => {
                let team_label = self.team_label.clone();
                let keep = move |table: &mut PodTable, object: PodObject| {
                    let (name, pod) = object.reduce(&team_label);
                    table.insert(name, pod)
                };
                let (table, listed_at) = list(&client, &self.node, keep).await?;
                self.pods.send_modify(|pods| pods.table = Some(table));
                version.insert(listed_at).clone()
            }
        };
        let seconds = jittered(LONGEST_WATCH).as_secs() as u32;
        let params = WatchParams::default().fields(&on(&self.node)).timeout(seconds);
        let mut events = Events::open(&client, PODS, &params, &since).await?;
        // A refusal comes as the first event.
        let mut next = tokio::time::timeout(Duration::from_millis(200), events.next()).await.ok();
        if !matches!(next, Some(Err(_) | Ok(Some(Event::Error(_))))) {
            self.pods.send_modify(|pods| (pods.problem, pods.client) = (None, Some(client)));
        }
        loop {
            let event = match next.take() {
                Some(event) => event,
                None => events.next().await,
            };
            let Some(event) = event.transpose() else { return Ok(()) };
            match event.and_then(|event| self.apply(event)) {
                Ok(newer) => *version = Some(newer),
                Err(error) => {
                    // Going on from the same version would only meet the same event.
                    *version = None;
                    let is_expired =
                        matches!(&error, kube::Error::Api(status) if status.code == 410);
                    return if is_expired { Ok(()) } else { Err(error) };
                }
            }
        }
    }

    /// Returns the version to go on from.
    fn apply(&self, event: Event<PodObject>) -> kube::Result<String> {
        let object = match event {
            Event::Changed(object) => {
                let (name, pod) = object.reduce(&self.team_label);
                let mut inserted = Ok(());
                self.pods.send_modify(|pods| {
                    inserted = pods.table.get_or_insert_default().insert(name, pod);
                });
                inserted.map_err(read::unreadable)?;
                object
            }
            Event::Deleted(object) => {
                let name = object.name();
                self.pods.send_modify(|pods| pods.table.get_or_insert_default().remove(&name));
                object
            }
            Event::Bookmark(object) => object,
            Event::Error(status) => return Err(kube::Error::Api(status)),
        };
        Ok(object.metadata.resource_version)
    }
}

fn on(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// Gives each of the node's pods to `keep`. Returns what it has kept, and the list's version.
pub(super) async fn list<Kept: Default + Send + 'static>(
    client: &Client,
    node: &str,
    keep: impl FnMut(&mut Kept, PodObject) -> io::Result<()> + Send + 'static,
) -> kube::Result<(Kept, String)> {
    // From the API server's cache, so that a fleet's restart does not reach etcd.
    let params = ListParams::default().fields(&on(node)).match_any();
    let (kept, metadata) = read::list(client, PODS, &params, Kept::default(), keep).await?;
    Ok((kept, metadata.resource_version))
}
