//! Finds the job of each GPU process. That is done on a thread of its own, since `/proc` can block.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use gpuwarden_config::{Config, OwnersSettings, SourceName};
use gpuwarden_engine::{Engine, Input, SourceCost};
use gpuwarden_io::worker_status::WorkerStatus;
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_model::job::OwnedProcess;
use gpuwarden_sampler::Process;
use gpuwarden_schedulers::cgroup::Resolver;
use gpuwarden_schedulers::simulated_owner;

/// How many requests may wait for the thread. Later ones are dropped, and their lists go stale.
const MAX_WAITING_REQUESTS: usize = 16;

/// A reply that takes longer is picked up at a later step.
const REPLY_TIMEOUT: Duration = Duration::from_millis(20);

pub(super) static STATUS: WorkerStatus = WorkerStatus::working("reading processes in host.proc");

/// The processes on one GPU or MIG instance.
pub(super) struct DeviceProcesses<P> {
    pub(super) device: GpuKey,
    pub(super) listed_at: Duration,
    pub(super) processes: Arc<[P]>,
}

struct LookupRequest {
    lists: Vec<DeviceProcesses<Process>>,
    settings: OwnersSettings,
}

struct LookupReply {
    lists: Vec<DeviceProcesses<OwnedProcess>>,
    cost: SourceCost,
}

/// The engine's end of the thread.
pub(super) struct OwnerLookup {
    requests: SyncSender<LookupRequest>,
    replies: Receiver<LookupReply>,
    unanswered_requests: usize,
    /// A request has just been sent to a thread that had nothing else to do.
    expects_quick_reply: bool,
}

impl OwnerLookup {
    pub(super) fn spawn(config: &Config) -> std::io::Result<Self> {
        let is_simulated = config.sampling.source == SourceName::Sim;
        if !is_simulated && !config.host.proc.is_dir() {
            let proc = config.host.proc.display();
            tracing::warn!(
                "host.proc is {proc}, which is not a folder, so every job will be unknown"
            );
        }

        let (requests, request_receiver) = mpsc::sync_channel(MAX_WAITING_REQUESTS);
        let (reply_sender, replies) = mpsc::channel();
        let resolver = Resolver::new(config.host.proc.clone());
        let mut worker = LookupWorker { resolver, is_simulated };
        std::thread::Builder::new().name("owners".into()).spawn(move || {
            for request in request_receiver {
                let _ = reply_sender.send(worker.answer(request));
            }
        })?;
        Ok(Self { requests, replies, unanswered_requests: 0, expects_quick_reply: false })
    }

    pub(super) fn request(
        &mut self,
        lists: Vec<DeviceProcesses<Process>>,
        settings: &OwnersSettings,
    ) {
        if lists.is_empty() {
            return;
        }
        let sent = self.requests.try_send(LookupRequest { lists, settings: settings.clone() });
        if sent.is_ok() {
            self.unanswered_requests += 1;
            self.expects_quick_reply = self.unanswered_requests == 1;
        }
    }

    /// Gives the engine the replies that are ready. It waits a moment for one that is expected, so
    /// that a new process shows in this step.
    pub(super) fn drain_into(&mut self, engine: &mut Engine) {
        let mut quick_reply = None;
        if self.expects_quick_reply {
            self.expects_quick_reply = false;
            quick_reply = self.replies.recv_timeout(REPLY_TIMEOUT).ok();
        }

        for reply in quick_reply.into_iter().chain(self.replies.try_iter()) {
            self.unanswered_requests -= 1;
            for DeviceProcesses { device, listed_at, processes } in reply.lists {
                engine.apply(Input::Processes { key: &device, at: listed_at, processes });
            }
            engine.apply(Input::OwnersCost(reply.cost));
        }
    }
}

/// What runs on the thread.
struct LookupWorker {
    resolver: Resolver,
    is_simulated: bool,
}

impl LookupWorker {
    fn answer(&mut self, LookupRequest { lists, settings }: LookupRequest) -> LookupReply {
        let started_at = Instant::now();
        let lists = STATUS
            .during(|| lists.into_iter().map(|list| self.find_owners(list, &settings)).collect());
        let cost = SourceCost { time: started_at.elapsed(), errors: self.resolver.take_errors() };
        LookupReply { lists, cost }
    }

    /// A process for which the resolver has no answer is left out.
    fn find_owners(
        &mut self,
        list: DeviceProcesses<Process>,
        settings: &OwnersSettings,
    ) -> DeviceProcesses<OwnedProcess> {
        let DeviceProcesses { device, listed_at, processes } = list;
        self.resolver.begin_round(listed_at, settings);

        let mut owned_processes = Vec::new();
        for &Process { pid, memory_bytes, utilization } in processes.iter() {
            let owner = if self.is_simulated {
                simulated_owner(pid).map(Into::into)
            } else {
                self.resolver.owner(pid, listed_at)
            };
            if let Some(owner) = owner {
                owned_processes.push(OwnedProcess { pid, memory_bytes, utilization, owner });
            }
        }
        DeviceProcesses { device, listed_at, processes: owned_processes.into() }
    }
}
