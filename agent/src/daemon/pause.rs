//! Lets go of the driver on request, and remembers that across a restart of the agent.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpuwarden_store::state_dir::PauseRecord as Record;
use tracing::warn;

use crate::export::ControlReply;
use crate::samplers::Samplers;

/// How long an order to pause waits for the libraries to shut down.
pub(crate) const PAUSE_PATIENCE: Duration = Duration::from_secs(10);

/// And for the pause's file to be written.
const FILE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum Wish {
    Pause(Option<Duration>),
    Resume,
}

pub(super) struct Pause {
    samplers: Arc<Samplers>,
    state_dir: PathBuf,
    current: Option<Record>,
    file: Arc<PauseFile>,
    has_had_order: bool,
}

/// The state folder can hang, so the file is written on other threads, each time as it should be by then.
#[derive(Default)]
struct PauseFile {
    wanted: Mutex<Option<Record>>,
    /// Held while the file is written.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl PauseFile {
    async fn update(self: Arc<Self>, dir: PathBuf) -> io::Result<()> {
        let turn = self.turn.clone().lock_owned().await;
        let write = move || {
            let _turn = turn;
            let wanted = self.wanted.lock().unwrap_or_else(PoisonError::into_inner).clone();
            wanted.map_or_else(|| Record::remove(&dir), |record| record.save(&dir))
        };
        tokio::task::spawn_blocking(write).await?
    }
}

impl Pause {
    /// `current` is what the samplers were started with.
    pub(super) fn new(samplers: Arc<Samplers>, state_dir: &Path, current: Option<Record>) -> Self {
        let file = Arc::default();
        Self { samplers, state_dir: state_dir.into(), current, file, has_had_order: false }
    }

    /// The state folder has become usable, for the first time or again, and holds `stored`.
    pub(super) fn reconcile(&mut self, stored: Option<Record>) {
        if self.current.is_none() && stored.is_some() && !self.has_had_order {
            self.current = stored;
            self.samplers.pause();
        } else if self.current.is_some() != stored.is_some() {
            drop(self.store());
        }
    }

    /// Starts to write the file. What is returned waits for that, and says what went wrong.
    fn store(&self) -> impl Future<Output = Option<String>> + use<> {
        *self.file.wanted.lock().unwrap_or_else(PoisonError::into_inner) = self.current.clone();
        let dir = self.state_dir.clone();
        let written = tokio::spawn(self.file.clone().update(dir.clone()));
        async move {
            let error = match tokio::time::timeout(FILE_TIMEOUT, written).await {
                Ok(Ok(Ok(()))) => return None,
                Ok(Ok(Err(error))) => error,
                Ok(Err(_)) | Err(_) => io::ErrorKind::TimedOut.into(),
            };
            let dir = dir.display();
            let caution = format!(
                "a restart of the agent will undo this, since {dir} cannot be written: {error}"
            );
            warn!("{caution}");
            Some(caution)
        }
    }

    /// Completes when a pause has run its time.
    pub(super) async fn ends(&self) {
        match self.current.as_ref().and_then(Record::left) {
            Some(left) => tokio::time::sleep(left).await,
            None => std::future::pending().await,
        }
    }

    /// Acts at once. What is returned waits for the effect.
    pub(super) fn obey(&mut self, wish: Wish) -> impl Future<Output = ControlReply> + use<> {
        self.has_had_order = true;
        let done = match wish {
            Wish::Pause(span) => {
                self.current = Some(Record::new(span));
                self.samplers.pause();
                let until = span.map(|span| format!("for {}", humantime::format_duration(span)));
                let until = until.unwrap_or_else(|| "until `gpuwarden resume` or a reboot".into());
                format!("paused {until}: the agent has let go of the driver")
            }
            Wish::Resume => {
                self.samplers.resume();
                self.current.take().map_or("the agent was not paused", |_| "resumed").into()
            }
        };
        let stored = self.store();
        let samplers = self.current.is_some().then(|| self.samplers.clone());
        async move {
            let caution = stored.await;
            if let Some(samplers) = samplers {
                released(&samplers).await?;
            }
            Ok([done].into_iter().chain(caution).collect::<Vec<_>>().join(". But "))
        }
    }
}

async fn released(samplers: &Samplers) -> Result<(), String> {
    let began = Instant::now();
    while samplers.hold_driver() {
        if began.elapsed() > PAUSE_PATIENCE {
            let stuck: Vec<_> = samplers
                .stuck_calls(Duration::from_secs(1))
                .iter()
                .map(ToString::to_string)
                .collect();
            return Err(match &*stuck {
                [] => "the agent still holds the driver. See `gpuwarden status`: it may have been resumed".into(),
                _ => format!(
                    "the agent is paused, but still holds the driver: {}. It lets go when that returns",
                    stuck.join("; ")
                ),
            });
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}
