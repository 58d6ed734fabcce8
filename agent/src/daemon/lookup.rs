//! The owners' thread. `/proc` can block, and the engine must not.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use gpuwarden_config::{Config, OwnersSettings, SourceName};
use gpuwarden_engine::{Engine, Input, SourceCost};
use gpuwarden_io::worker_status::WorkerStatus;
use gpuwarden_model::job::OwnedProcess;
use gpuwarden_sampler::Process;
use gpuwarden_schedulers::cgroup::Resolver;
use gpuwarden_schedulers::simulated_owner;

/// Rounds that may wait for the thread. Later ones are dropped, and their lists go stale.
const BACKLOG: usize = 16;

const MAX_WAIT: Duration = Duration::from_millis(20);

pub(super) static STATUS: WorkerStatus = WorkerStatus::working("reading processes in host.proc");

/// The processes on one GPU or MIG instance.
pub(super) struct Listed<P> {
    pub(super) key: Arc<str>,
    pub(super) at: Duration,
    pub(super) processes: Arc<[P]>,
}

pub(super) struct Lookup {
    questions: SyncSender<(Vec<Listed<Process>>, OwnersSettings)>,
    answers: Receiver<(Vec<Listed<OwnedProcess>>, SourceCost)>,
    unanswered: usize,
    may_wait: bool,
}

impl Lookup {
    pub(super) fn spawn(config: &Config) -> std::io::Result<Self> {
        let (questions, asked) =
            mpsc::sync_channel::<(Vec<Listed<Process>>, OwnersSettings)>(BACKLOG);
        let (answer, answers) = mpsc::channel();
        let simulated = config.sampling.source == SourceName::Sim;
        if !simulated && !config.host.proc.is_dir() {
            let proc = config.host.proc.display();
            tracing::warn!(
                "host.proc is {proc}, which is not a folder, so every job will be unknown"
            );
        }
        let mut resolver = Resolver::new(config.host.proc.clone());
        std::thread::Builder::new().name("owners".into()).spawn(move || {
            for (lists, settings) in asked {
                let began = Instant::now();
                let resolve = |Listed { key, at, processes }: Listed<Process>| {
                    resolver.begin_round(at, &settings);
                    let own = |&Process { pid, memory_bytes, utilization, .. }: &Process| {
                        let owner = if simulated {
                            simulated_owner(pid)?.into()
                        } else {
                            resolver.owner(pid, at)?
                        };
                        Some(OwnedProcess { pid, memory_bytes, utilization, owner })
                    };
                    Listed { key, at, processes: processes.iter().filter_map(own).collect() }
                };
                let owned = STATUS.during(|| lists.into_iter().map(resolve).collect());
                drop(answer.send((
                    owned,
                    SourceCost { time: began.elapsed(), errors: resolver.take_errors() },
                )));
            }
        })?;
        Ok(Self { questions, answers, unanswered: 0, may_wait: false })
    }

    pub(super) fn ask(&mut self, lists: Vec<Listed<Process>>, settings: &OwnersSettings) {
        if !lists.is_empty() && self.questions.try_send((lists, settings.clone())).is_ok() {
            self.unanswered += 1;
            self.may_wait = self.unanswered == 1;
        }
    }

    /// Gives the engine the answers that are ready. It waits a moment for a question just asked, so
    /// that a new process shows in this step, unless the thread is still busy with an earlier one.
    pub(super) fn collect(&mut self, engine: &mut Engine) {
        let awaited = if self.may_wait { self.answers.recv_timeout(MAX_WAIT).ok() } else { None };
        self.may_wait = false;
        for (lists, cost) in awaited.into_iter().chain(self.answers.try_iter()) {
            self.unanswered -= 1;
            for Listed { key, at, processes } in lists {
                engine.apply(Input::Processes { key: &key, at, processes });
            }
            engine.apply(Input::OwnersCost(cost));
        }
    }
}
