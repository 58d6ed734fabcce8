//! The engine's thread: drains the rings into the engine, and publishes what comes out.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use arc_swap::ArcSwap;
use gpuwarden_config::{Config, SourceName};
use gpuwarden_engine::{DriverRole, DriverState, Engine, Input, PhaseMark};
use gpuwarden_sampler::{Clock, Notice, Unknown};
use tokio::sync::oneshot;

use super::feeds::Feeds;
use super::journal::Journal;
use super::keeper::Keeper;
use super::lookup::Lookup;
use super::pci_scanner::PciScanner;
use super::post::{Mailbox, Message, Xids};
use super::readiness::Readiness;
use super::workers::WorkerWatch;
use crate::export::{BuildInfo, PublishedSnapshot, SharedSnapshot};
use crate::samplers::Samplers;

/// No sample wakes the engine, since waking is most of what the agent costs.
const STEP: Duration = Duration::from_millis(500);

/// Each step comes this long after the samplers' shared deadline, so that it finds their work.
const STEP_DELAY: Duration = Duration::from_millis(40);

/// However low `sampling.stale_after` is, a wait for events is not a stuck call.
const MIN_STUCK: Duration = Duration::from_secs(2);

/// While a GPU is not listed, to see whether it has been given to a virtual machine.
const SCAN_PCI_EVERY: Duration = Duration::from_secs(4);

/// The Unix time at which the clock was at zero.
pub(super) fn epoch(clock: Clock) -> f64 {
    gpuwarden_io::clock::unix_time().as_secs_f64() - clock.now().as_secs_f64()
}

pub(super) fn spawn(
    config: Config,
    about: Arc<BuildInfo>,
    clock: Clock,
    samplers: Arc<Samplers>,
    (mut engine, keeper): (Engine, Keeper),
    Mailbox(messages, xids, marks): Mailbox,
) -> std::io::Result<SharedSnapshot> {
    let first = PublishedSnapshot::new(about.clone(), engine.step(clock.now()), false);
    let board = Arc::new(ArcSwap::from_pointee(first));
    let pump = Pump {
        lookup: Lookup::spawn(&config)?,
        pci: PciScanner::spawn(config.host.sys.clone())?,
        workers: WorkerWatch::default(),
        journal: Journal::new(about.clone()),
        engine,
        config,
        about,
        clock,
        board: board.clone(),
        samplers,
        feeds: Feeds::default(),
        xids,
        marks,
        keeper,
        answers: Vec::new(),
        readiness: Readiness::WaitingForDriver,
        pci_scanned_at: Duration::ZERO,
    };
    std::thread::Builder::new().name("engine".into()).spawn(move || pump.run(&messages))?;
    Ok(board)
}

struct Pump {
    engine: Engine,
    config: Config,
    about: Arc<BuildInfo>,
    clock: Clock,
    board: SharedSnapshot,
    samplers: Arc<Samplers>,
    feeds: Feeds,
    xids: Arc<Xids>,
    marks: Receiver<PhaseMark>,
    keeper: Keeper,
    /// Those who wait for the next page.
    answers: Vec<oneshot::Sender<()>>,
    lookup: Lookup,
    pci: PciScanner,
    workers: WorkerWatch,
    journal: Journal,
    readiness: Readiness,
    pci_scanned_at: Duration,
}

impl Pump {
    fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let now = self.clock.now();
            let deadline = Clock::next_deadline(now.saturating_sub(STEP_DELAY), STEP) + STEP_DELAY;
            let first = match messages.recv_timeout(deadline - now) {
                Ok(first) => Some(first),
                Err(RecvTimeoutError::Timeout) => {
                    self.xids.inbox.forget_quiet();
                    None
                }
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let mut stop = None;
            for message in first.into_iter().chain(messages.try_iter()) {
                // Samples from before a fault must not arrive after it, and pass for a recovery.
                self.drain();
                match message {
                    Message::Stop(saved) => stop = Some(saved),
                    message => self.receive(message),
                }
            }
            self.drain();
            let (reports, position) = self.xids.take();
            self.keeper.kernel_log = position.or(self.keeper.kernel_log.take());
            for address in self.xids.inbox.take_failed_starts() {
                self.engine.apply(Input::FailedStart(address));
            }
            for report in reports {
                let xid = gpuwarden_nvidia::xid::classify(report);
                self.engine.apply(Input::Xid { at: self.clock.now(), xid });
            }
            self.marks.try_iter().for_each(|mark| self.engine.apply(Input::Phase(mark)));
            self.engine.take_rechecks().iter().for_each(|uuid| self.feeds.recheck(uuid));
            self.publish(stop.is_some());
            if stop.is_some() {
                return self.keeper.close();
            }
        }
    }

    fn drain(&mut self) {
        let lists = self.feeds.drain(&mut self.engine);
        self.lookup.ask(lists, &self.config.owners);
        self.lookup.collect(&mut self.engine);
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Notice(role, notice) => self.notice(role, notice),
            Message::KernelLog(state) => {
                Journal::kernel_log(&state);
                self.engine.apply(Input::KernelLog(state));
            }
            Message::EarlierFaults(faults) => {
                for address in faults.failed_starts {
                    self.engine.apply(Input::FailedStart(address));
                }
                self.engine.apply(Input::EarlierXids(faults.xids));
            }
            Message::Settings(config) => {
                self.config = (*config).clone();
                self.engine.apply(Input::Settings(config));
            }
            Message::Allocations(allocations) => self.engine.apply(Input::Allocations(allocations)),
            Message::Acted(goal, standing) => {
                self.engine.apply(Input::CordonOutcome(goal, standing))
            }
            Message::Answered(job, answer) => self.engine.apply(Input::ReaperReply(job, answer)),
            Message::Labels(labels) => self.engine.apply(Input::Labels(labels)),
            Message::Save(saved) => self.keeper.readers.push(saved),
            Message::Uncordon { accept, taken } => {
                self.engine.apply(Input::Uncordon { accept });
                self.answers.push(taken);
            }
            Message::Xids | Message::Stop(_) => {}
        }
    }

    /// Only the main source says which GPUs and instances there are.
    fn notice(&mut self, role: DriverRole, notice: Notice) {
        let is_main = role == DriverRole::Main;
        self.journal.notice(role, &notice);
        if is_main {
            self.readiness.notice(&notice, self.clock.now() + self.config.sampling.stale_after);
        }
        match notice {
            Notice::DriverUp { version, gpus, .. } => {
                self.driver(role, DriverState::Up { version, gpus })
            }
            Notice::DriverDown { reason, .. } => self.driver(role, DriverState::Down { reason }),
            Notice::Paused => self.driver(role, DriverState::Paused),
            Notice::Resumed => self.driver(role, DriverState::Starting),
            Notice::GpuFound { info, feed, .. } => {
                self.feeds.found(role, &info.uuid, feed);
                if is_main {
                    self.engine.apply(Input::GpuFound(info));
                }
            }
            Notice::GpuFailed { index, uuid, cause, .. } => {
                // DCGM's cache can go on answering for a GPU that NVML knows to be dead.
                let is_dead = self.config.sampling.source == SourceName::Dcgm
                    && matches!(cause, Unknown::Lost | Unknown::ResetRequired);
                if is_main || is_dead {
                    let uuid = uuid.as_deref();
                    self.engine.apply(Input::GpuFailed { role, index, uuid, cause });
                }
            }
            Notice::MigLayout { uuid, instances, .. } => {
                self.feeds.divide(role, &uuid, &instances);
                if is_main {
                    let instances = instances.into_iter().map(|(mig, _)| mig).collect();
                    self.engine.apply(Input::MigLayout { uuid: &uuid, instances });
                }
            }
            Notice::GpuChanged { uuid, .. } => self.feeds.recheck(&uuid),
            _ => {}
        }
    }

    fn driver(&mut self, role: DriverRole, driver: DriverState) {
        self.feeds.clear(role);
        self.engine.apply(Input::Driver(role, driver));
        if role == DriverRole::Main {
            self.scan_pci();
        }
    }

    fn scan_pci(&mut self) {
        self.pci_scanned_at = self.clock.now();
        if self.config.sampling.source != SourceName::Sim
            && let Some(gpus) = self.pci.scan()
        {
            self.engine.apply(Input::PciGpus(gpus));
        }
    }

    fn publish(&mut self, is_last: bool) {
        // Only a clock that has been set moves it, or what is stored would change at every step.
        let epoch = epoch(self.clock);
        if (epoch - self.board.load().snapshot.epoch).abs() > 1.0 {
            self.engine.apply(Input::Epoch(epoch));
        }
        self.keeper.restore_when_loaded(&mut self.engine);
        self.engine.apply(Input::Workers(self.workers.look(self.keeper.store.as_ref())));
        if let Some(gpus) = self.pci.take_late_scan() {
            self.engine.apply(Input::PciGpus(gpus));
        }
        if self.engine.lacks_gpus() && self.clock.now() >= self.pci_scanned_at + SCAN_PCI_EVERY {
            self.scan_pci();
        }
        let stuck = self.samplers.stuck_calls(self.config.sampling.stale_after.max(MIN_STUCK));
        self.engine.apply(Input::StuckCalls(stuck));
        let snapshot = self.engine.step(self.clock.now());
        self.feeds.mark_shared(&snapshot.jobs);
        let ready = self.readiness.update(&snapshot);
        let page = Arc::new(PublishedSnapshot::new(self.about.clone(), snapshot, ready));
        self.board.store(page.clone());
        self.journal.snapshot(&page.snapshot);
        self.engine.take_flag_changes().iter().for_each(Journal::event);
        self.keeper.keep(&mut self.engine, &self.board, &self.config, is_last);
        self.answers.clear();
    }
}
