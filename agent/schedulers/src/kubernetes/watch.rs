//! The one watch on this node's pods.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_io::input::Budget;
use gpuwarden_model::allocation::Problem;
use hyper::StatusCode;
use kube::Client;
use kube::api::{ListParams, WatchParams};
use tokio::sync::watch::{self, Receiver, Sender};

use super::api::{connect, has_status};
use super::pod::{Pod, PodName, PodObject, PodReading};
use super::read::{self, EventStream, WatchUpdate};
use super::rights::pods_problem;
use crate::backoff::{Backoff, jittered};

const RETRY_WITHIN: Duration = Duration::from_mins(1);

const PODS_PATH: &str = "/api/v1/pods";

/// A finished pod takes about 400 bytes of this, and a running one about 2,500.
const MAX_KEPT_BYTES: usize = 16 << 20;

/// The client gives a silent watch up just after this.
const LONGEST_WATCH: Duration = Duration::from_secs(290);

/// The API server sends a refusal as the first event. With none in this time, the watch works.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(200);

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
    fn insert(&mut self, name: PodName, mut pod: Pod) -> io::Result<()> {
        // What a plugin recorded as the pod was bound stands, whatever the pod's maker writes later.
        if let Some(earlier) = self.by_name.get(&name)
            && earlier.uid == pod.uid
            && !pod.has_ended
            && !earlier.sharing.is_empty()
        {
            pod.sharing.clone_from(&earlier.sharing);
        }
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
pub(super) struct WatchState {
    /// `None` before the first list.
    pub(super) table: Option<PodTable>,
    pub(super) problem: Option<Problem>,
    pub(super) client: Option<Client>,
}

/// Watches for as long as the current runtime lasts.
pub(super) fn spawn(node: &str, reading: PodReading) -> Receiver<WatchState> {
    let (state, receiver) = watch::channel(WatchState::default());
    let watcher = PodWatcher { node: node.into(), reading, state, version: None };
    tokio::spawn(watcher.run());
    receiver
}

struct PodWatcher {
    node: String,
    reading: PodReading,
    state: Sender<WatchState>,
    /// From which the next watch goes on. Without one, the pods are listed first.
    version: Option<String>,
}

impl PodWatcher {
    async fn run(mut self) {
        let mut backoff = Backoff::default();
        loop {
            match self.connect_and_watch().await {
                Ok(()) => backoff = Backoff::default(),
                Err(problem) => self.state.send_modify(|state| state.problem = Some(problem)),
            }
            tokio::time::sleep(backoff.next(RETRY_WITHIN)).await;
        }
    }

    /// Connecting anew picks up a certificate that has been rotated.
    async fn connect_and_watch(&mut self) -> Result<(), Problem> {
        let client = connect().await?;
        self.watch(client).await.map_err(|error| pods_problem("watch this node's pods", &error))
    }

    /// Replaces the table, and returns the list's version.
    async fn list_again(&self, client: &Client) -> kube::Result<String> {
        let (table, version) = list_table(client, &self.node, self.reading.clone()).await?;
        self.state.send_modify(|state| state.table = Some(table));
        Ok(version)
    }

    /// Returns when the server ends the watch.
    async fn watch(&mut self, client: Client) -> kube::Result<()> {
        let since = match &self.version {
            Some(version) => version.clone(),
            None => self.list_again(&client).await?,
        };
        self.version = Some(since.clone());

        let seconds = jittered(LONGEST_WATCH).as_secs() as u32;
        let params = WatchParams::default().fields(&node_selector(&self.node)).timeout(seconds);
        let mut events = EventStream::open(&client, PODS_PATH, &params, &since).await?;

        let first = tokio::time::timeout(REFUSAL_TIMEOUT, events.next()).await;
        let is_refused = matches!(first, Ok(Err(_) | Ok(Some(WatchUpdate::Error(_)))));
        if !is_refused {
            self.state.send_modify(|state| {
                state.problem = None;
                state.client = Some(client);
            });
        }

        let mut next = match first {
            Ok(first) => first,
            Err(_elapsed) => events.next().await,
        };
        while let Some(update) = next.transpose() {
            match update.and_then(|update| self.apply(update)) {
                Ok(version) => self.version = Some(version),
                Err(error) => {
                    // Going on from the same version would only meet the same event.
                    self.version = None;
                    let is_expired = has_status(&error, StatusCode::GONE);
                    return if is_expired { Ok(()) } else { Err(error) };
                }
            }
            next = events.next().await;
        }
        Ok(())
    }

    /// Returns the version to go on from.
    fn apply(&self, update: WatchUpdate<PodObject>) -> kube::Result<String> {
        let object = match update {
            WatchUpdate::Changed(object) => {
                let pod = object.summarize(&self.reading);
                let mut inserted = Ok(());
                self.state.send_modify(|state| {
                    inserted = state.table.get_or_insert_default().insert(object.name(), pod);
                });
                inserted.map_err(read::unreadable)?;
                object
            }
            WatchUpdate::Deleted(object) => {
                let name = object.name();
                self.state.send_modify(|state| state.table.get_or_insert_default().remove(&name));
                object
            }
            WatchUpdate::Bookmark(object) => object,
            WatchUpdate::Error(status) => return Err(kube::Error::Api(status)),
        };
        Ok(object.metadata.resource_version)
    }
}

fn node_selector(node: &str) -> String {
    format!("spec.nodeName={node}")
}

pub(super) async fn list_table(
    client: &Client,
    node: &str,
    reading: PodReading,
) -> kube::Result<(PodTable, String)> {
    let keep = move |table: &mut PodTable, object: PodObject| {
        table.insert(object.name(), object.summarize(&reading))
    };
    list(client, node, keep).await
}

/// Gives each of the node's pods to `keep`. Returns what it has kept, and the list's version.
pub(super) async fn list<Kept: Default + Send + 'static>(
    client: &Client,
    node: &str,
    keep: impl FnMut(&mut Kept, PodObject) -> io::Result<()> + Send + 'static,
) -> kube::Result<(Kept, String)> {
    // From the API server's cache, so that a fleet's restart does not reach etcd.
    let params = ListParams::default().fields(&node_selector(node)).match_any();
    let (kept, metadata) = read::list(client, PODS_PATH, &params, Kept::default(), keep).await?;
    Ok((kept, metadata.resource_version))
}
