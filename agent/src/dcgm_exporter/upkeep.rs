//! What goes on between scrapes: the counts of events, the list's file, DCGM, and the pods.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuwarden_config::SourceName;
use gpuwarden_engine::DriverState;
use gpuwarden_sampler::{Signal, Unknown};
use gpuwarden_schedulers::kubernetes::containers::{Containers, Holder};
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::Exporter;
use super::list::List;
use crate::export::{PublishedSnapshot, SharedSnapshot};
use crate::samplers::Samplers;

/// As the engine's own step.
const LOOK_EVERY: Duration = Duration::from_millis(500);
const READ_LIST_EVERY: Duration = Duration::from_secs(2);
const LIST_PODS_EVERY: Duration = Duration::from_secs(2);

fn lacks_dcgm(PublishedSnapshot { about, snapshot, .. }: &PublishedSnapshot) -> bool {
    let role = [Some(about.source), about.supplement]
        .iter()
        .position(|&own| own == Some(SourceName::Dcgm));
    role.is_none_or(|role| matches!(snapshot.sources.drivers[role], DriverState::Down { .. }))
}

fn lacks_profiling(PublishedSnapshot { snapshot, .. }: &PublishedSnapshot) -> bool {
    let mut parts =
        snapshot.gpus.iter().flat_map(|board| match board.readings.value(Signal::MigMode) {
            Some(1.0) => &board.instances[..],
            _ => std::slice::from_ref(board),
        });
    parts.any(|own| own.readings.get(Signal::GraphicsActive) == Some(Err(Unknown::Unsupported)))
}

impl Exporter {
    pub(super) async fn follow_node(&self, board: &SharedSnapshot, samplers: &Samplers) {
        let mut told = BTreeSet::new();
        loop {
            self.look(&board.load(), samplers, &mut told);
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    pub(super) async fn follow_list(&self) {
        loop {
            tokio::time::sleep(READ_LIST_EVERY).await;
            match List::renew(&self.list).await {
                Some(Ok(())) => {
                    self.want_fields();
                    info!("reloaded the list of counters");
                }
                Some(Err(cause)) => warn!("keeping the old list of counters: {cause}"),
                None => {}
            }
        }
    }

    fn look(&self, page: &PublishedSnapshot, samplers: &Samplers, told: &mut BTreeSet<String>) {
        let list = self.list.borrow();
        self.events.borrow_mut().observe(&page.snapshot, &self.style);
        for row in list.skipped.iter().filter(|&own| told.insert(own.clone())) {
            warn!("{row} is skipped, since it is no field of a GPU that we know");
        }
        let needy = || list.rows.iter().filter(|row| row.field.needs_dcgm());
        for row in needy().filter(|row| lacks_dcgm(page) && told.insert(row.name.clone())) {
            warn!("{} is skipped, since only DCGM has it, and that is not loaded", row.name);
        }
        // DCGM is most of dcgm-exporter's memory, so it is loaded only for what NVML lacks.
        let is_profiled = list.rows.iter().any(|row| row.field.is_profiled());
        if self.style.stands_alone
            && (needy().next().is_some() || (is_profiled && lacks_profiling(page)))
        {
            samplers.resume();
        }
    }

    /// The pods are listed on a thread of their own, since that reads credentials from files and
    /// parses large answers.
    pub(super) async fn follow_pods(&self, board: &SharedSnapshot) {
        let Some(pods) = self.style.pods.clone() else { return };
        let node = board.load().about.node.clone();
        let (sender, mut lists) = mpsc::channel(1);
        let thread = gpuwarden_net::runtime().and_then(|runtime| {
            std::thread::Builder::new().name("pods".into()).spawn(move || {
                let containers = Containers::new(&pods.socket, node, pods.wanted);
                runtime.block_on(list_pods(containers, sender));
            })
        });
        if let Err(error) = thread {
            warn!("pods' labels are missing, since no thread can be started: {error}");
        }
        while let Some(holders) = lists.recv().await {
            self.holders.replace(holders);
        }
    }
}

async fn list_pods(mut containers: Containers, lists: mpsc::Sender<Vec<Holder>>) {
    let mut told = None;
    loop {
        let (holders, problem) = containers.read().await;
        if lists.send(holders).await.is_err() {
            return;
        }
        if std::mem::replace(&mut told, problem) != told {
            told.iter().for_each(|problem| warn!("pods' labels may be missing: {problem}"));
        }
        tokio::time::sleep(LIST_PODS_EVERY).await;
    }
}
