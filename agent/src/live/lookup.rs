//! The owners' thread. `/proc` and the user database can block, and the engine must not.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use gpuwarden_sampler::Process;

use crate::config::{Config, Owners, SourceName};
use crate::engine::{Cost, Engine, Input};
use crate::owners::{OwnedProcess, Resolver, simulated_owner};

/// Rounds that may wait for the thread. Later ones are dropped, and their lists go stale.
const BACKLOG: usize = 16;

/// The processes on one GPU or MIG instance.
pub(super) struct Listed<P> {
    pub(super) key: Arc<str>,
    pub(super) at: Duration,
    pub(super) processes: Arc<[P]>,
}

pub(super) struct Lookup {
    questions: SyncSender<(Vec<Listed<Process>>, Owners)>,
    answers: Receiver<(Vec<Listed<OwnedProcess>>, Cost)>,
}

impl Lookup {
    pub(super) fn spawn(config: &Config) -> std::io::Result<Self> {
        let (questions, asked) = mpsc::sync_channel::<(Vec<Listed<Process>>, Owners)>(BACKLOG);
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
                let owned = lists.into_iter().map(resolve).collect();
                drop(
                    answer.send((
                        owned,
                        Cost { time: began.elapsed(), errors: resolver.take_errors() },
                    )),
                );
            }
        })?;
        Ok(Self { questions, answers })
    }

    pub(super) fn ask(&self, lists: Vec<Listed<Process>>, settings: &Owners) {
        if !lists.is_empty() {
            drop(self.questions.try_send((lists, settings.clone())));
        }
    }

    /// Gives the engine the answers that are ready.
    pub(super) fn collect(&self, engine: &mut Engine) {
        for (lists, cost) in self.answers.try_iter() {
            for Listed { key, at, processes } in lists {
                engine.apply(Input::Processes { key: &key, at, processes });
            }
            engine.apply(Input::OwnersCost(cost));
        }
    }
}
