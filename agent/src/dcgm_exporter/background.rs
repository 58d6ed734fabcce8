//! The checks that run between scrapes: whether DCGM is needed, which counters are skipped, and
//! which pods hold GPUs.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuwarden_config::SourceName;
use gpuwarden_engine::{DriverState, GpuSnapshot, Snapshot};
use gpuwarden_sampler::{Signal, Unknown};
use gpuwarden_schedulers::kubernetes::containers::{ContainerGpu, ContainerReader};
use tokio::sync::mpsc;
use tracing::warn;

use super::counter_list::CounterList;
use super::options::PodOptions;
use crate::published::PublishedSnapshot;

const LIST_PODS_EVERY: Duration = Duration::from_secs(2);

/// Whether the list has a counter that NVML cannot supply on this node.
pub(super) fn needs_dcgm(list: &CounterList, snapshot: &Snapshot) -> bool {
    list.counters.iter().any(|counter| counter.field.needs_dcgm())
        || (list.needs_profiling() && snapshot.gpus.iter().any(lacks_profiling))
}

fn lacks_profiling(gpu: &GpuSnapshot) -> bool {
    let is_unsupported = |device: &GpuSnapshot| {
        device.readings.get(Signal::GraphicsActive) == Some(Err(Unknown::Unsupported))
    };
    if gpu.readings.value(Signal::MigMode) == Some(1.0) {
        gpu.instances.iter().any(is_unsupported)
    } else {
        is_unsupported(gpu)
    }
}

fn lacks_dcgm(published: &PublishedSnapshot) -> bool {
    let libraries = [Some(published.build_info.source), published.build_info.supplement];
    let role = libraries.iter().position(|&library| library == Some(SourceName::Dcgm));
    role.is_none_or(|role| {
        matches!(published.snapshot.sources.drivers[role], DriverState::Down { .. })
    })
}

/// Logs each counter that cannot be served, once.
#[derive(Default)]
pub(super) struct SkippedCounterLog {
    logged: BTreeSet<String>,
}

impl SkippedCounterLog {
    pub(super) fn warn_of_new(&mut self, list: &CounterList, published: &PublishedSnapshot) {
        for unknown in &list.unknown {
            self.warn_once(unknown, "it is not a GPU field that gpuwarden knows");
        }
        if lacks_dcgm(published) {
            for counter in list.counters.iter().filter(|counter| counter.field.needs_dcgm()) {
                self.warn_once(&counter.name, "only DCGM has it, and DCGM is not loaded");
            }
        }
    }

    fn warn_once(&mut self, counter: &str, reason: &str) {
        if !self.logged.contains(counter) {
            self.logged.insert(counter.into());
            warn!("{counter} is skipped, since {reason}");
        }
    }
}

/// Lists the pods again and again. It has a thread to itself, because it reads credentials from
/// files and parses large answers.
pub(super) fn watch_pods(options: PodOptions, node: String) -> mpsc::Receiver<Vec<ContainerGpu>> {
    let (sender, updates) = mpsc::channel(1);
    let thread = gpuwarden_net::runtime().and_then(|runtime| {
        std::thread::Builder::new().name("pods".into()).spawn(move || {
            let containers = ContainerReader::new(&options.kubelet_socket, node, options.wanted);
            runtime.block_on(list_pods(containers, sender));
        })
    });
    if let Err(error) = thread {
        warn!("pods' labels are missing, since no thread can be started: {error}");
    }
    updates
}

async fn list_pods(mut containers: ContainerReader, updates: mpsc::Sender<Vec<ContainerGpu>>) {
    let mut last_problem = None;
    loop {
        let (holders, problem) = containers.read().await;
        if updates.send(holders).await.is_err() {
            return;
        }
        if problem != last_problem
            && let Some(problem) = &problem
        {
            warn!("pods' labels may be missing: {problem}");
        }
        last_problem = problem;
        tokio::time::sleep(LIST_PODS_EVERY).await;
    }
}
