//! The engine's thread: drains the rings into the engine, and publishes what comes out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use arc_swap::ArcSwap;
use gpuwarden_sampler::{Clock, Feed, Notice};

use super::journal::Journal;
use super::lookup::{Listed, Lookup};
use super::readiness::Readiness;
use crate::config::Config;
use crate::engine::{Driver, Engine, Input};
use crate::export::{About, Board, Page};

/// No sample wakes the engine, since waking is most of what the agent costs.
const STEP: Duration = Duration::from_millis(500);

/// Each step comes this long after the samplers' shared deadline, so that it finds their work.
const STEP_DELAY: Duration = Duration::from_millis(40);

/// These wake the engine at once.
pub(super) enum Message {
    Notice(Notice),
    Settings(Box<Config>),
}

/// The thread ends when the last sender is dropped.
pub(super) fn spawn(
    config: Config,
    about: Arc<About>,
    clock: Clock,
) -> std::io::Result<(Sender<Message>, Board)> {
    let mut engine = Engine::new(config.clone());
    let board =
        Arc::new(ArcSwap::from_pointee(Page::new(about.clone(), engine.step(clock.now()), false)));
    let pump = Pump {
        lookup: Lookup::spawn(&config)?,
        engine,
        config,
        about,
        clock,
        board: board.clone(),
        feeds: BTreeMap::new(),
        journal: Journal::default(),
        readiness: Readiness::WaitingForDriver,
    };
    let (sender, messages) = mpsc::channel();
    std::thread::Builder::new().name("engine".into()).spawn(move || pump.run(&messages))?;
    Ok((sender, board))
}

struct Pump {
    engine: Engine,
    config: Config,
    about: Arc<About>,
    clock: Clock,
    board: Board,
    /// By UUID.
    feeds: BTreeMap<Arc<str>, Feed>,
    lookup: Lookup,
    journal: Journal,
    readiness: Readiness,
}

impl Pump {
    fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let now = self.clock.now();
            let deadline = Clock::next_deadline(now.saturating_sub(STEP_DELAY), STEP) + STEP_DELAY;
            let first = match messages.recv_timeout(deadline - now) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            for message in first.into_iter().chain(messages.try_iter()) {
                // Samples from before a fault must not arrive after it, and pass for a recovery.
                self.drain();
                self.receive(message);
            }
            self.drain();
            self.publish();
        }
    }

    fn drain(&mut self) {
        let mut lists = Vec::new();
        for (uuid, feed) in &self.feeds {
            while let Some(sample) = feed.take_sample() {
                self.engine.apply(Input::Sample { uuid, sample: &sample });
            }
            self.engine.apply(Input::SamplesDropped(feed.take_dropped()));
            if let Some(list) = feed.take_processes() {
                lists.push(Listed {
                    uuid: uuid.clone(),
                    at: list.at(),
                    processes: list.processes().into(),
                });
            }
        }
        self.lookup.collect(&mut self.engine);
        self.lookup.ask(lists, &self.config.owners);
    }

    fn receive(&mut self, message: Message) {
        let notice = match message {
            Message::Notice(notice) => notice,
            Message::Settings(config) => {
                self.config = (*config).clone();
                return self.engine.apply(Input::Settings(config));
            }
        };
        self.journal.notice(&notice);
        self.readiness.notice(&notice, self.clock.now() + self.config.sampling.stale_after);
        match notice {
            Notice::DriverUp { version, gpus, .. } => {
                self.engine.apply(Input::Driver(Driver::Up { version, gpus }))
            }
            Notice::DriverDown { reason, .. } => {
                self.feeds.clear();
                self.engine.apply(Input::Driver(Driver::Down { reason }));
            }
            Notice::GpuFound { info, feed, .. } => {
                self.feeds.insert(info.uuid.as_str().into(), feed);
                self.engine.apply(Input::GpuFound(info));
            }
            Notice::GpuFailed { index, uuid, cause, .. } => {
                self.engine.apply(Input::GpuFailed { index, uuid: uuid.as_deref(), cause });
            }
            _ => {}
        }
    }

    fn publish(&mut self) {
        let snapshot = self.engine.step(self.clock.now());
        let ready = self.readiness.update(&snapshot);
        let page = Arc::new(Page::new(self.about.clone(), snapshot, ready));
        self.board.store(page.clone());
        self.journal.snapshot(&page.snapshot, &self.config.sampling);
        self.engine.take_events().iter().for_each(Journal::event);
    }
}
