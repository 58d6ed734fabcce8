//! The one watch on this node's pods.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client};
use tokio::sync::watch::Sender;

use super::api::{self, in_time};
use super::pod::{Pod, PodName, PodObject};
use crate::owners::Problem;
use crate::owners::backoff::{Backoff, jittered};

const LONGEST_WAIT: Duration = Duration::from_mins(1);

/// The client gives a silent watch up just after this.
const LONGEST_WATCH: Duration = Duration::from_secs(290);

#[derive(Default)]
pub(super) struct Pods {
    /// `None` before the first list.
    pub(super) by_name: Option<BTreeMap<PodName, Pod>>,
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
        let api = Api::<PodObject>::all(client.clone());
        let since = match version {
            Some(since) => since.clone(),
            None => {
                let list = list(client.clone(), &self.node).await?;
                let by_name =
                    list.items.into_iter().map(|pod| pod.reduce(&self.team_label)).collect();
                self.pods.send_modify(|pods| pods.by_name = Some(by_name));
                version.insert(list.metadata.resource_version.unwrap_or_default()).clone()
            }
        };
        let seconds = jittered(LONGEST_WATCH).as_secs() as u32;
        let params = WatchParams::default().fields(&on(&self.node)).timeout(seconds);
        let mut events = std::pin::pin!(in_time(api.watch(&params, &since)).await?);
        // A refusal comes as the first event.
        let mut next =
            tokio::time::timeout(Duration::from_millis(200), events.try_next()).await.ok();
        if !matches!(next, Some(Err(_) | Ok(Some(WatchEvent::Error(_))))) {
            self.pods.send_modify(|pods| (pods.problem, pods.client) = (None, Some(client)));
        }
        loop {
            let event = match next.take() {
                Some(event) => event?,
                None => events.try_next().await?,
            };
            let (object, exists) = match event {
                Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => (object, true),
                Some(WatchEvent::Deleted(object)) => (object, false),
                Some(WatchEvent::Bookmark(mark)) => {
                    *version = Some(mark.metadata.resource_version);
                    continue;
                }
                Some(WatchEvent::Error(status)) => {
                    *version = None;
                    return if status.code == 410 { Ok(()) } else { Err(kube::Error::Api(status)) };
                }
                None => return Ok(()),
            };
            version.clone_from(&object.metadata.resource_version);
            let (name, pod) = object.reduce(&self.team_label);
            self.pods.send_modify(|pods| {
                let by_name = pods.by_name.get_or_insert_default();
                if exists {
                    by_name.insert(name, pod)
                } else {
                    by_name.remove(&name)
                };
            });
        }
    }
}

fn on(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// From the API server's cache, so that a fleet's restart does not reach etcd.
pub(super) async fn list(
    client: Client,
    node: &str,
) -> kube::Result<kube::api::ObjectList<PodObject>> {
    in_time(Api::all(client).list(&ListParams::default().fields(&on(node)).match_any())).await
}
