//! How the other threads reach the engine's.

use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use gpuwarden_config::{Config, NodeLabels};
use gpuwarden_engine::{DriverRole, PhaseMark};
use gpuwarden_model::allocation::Allocations;
use gpuwarden_model::cordon::{CordonOutcome, DesiredState};
use gpuwarden_model::job::JobId;
use gpuwarden_model::reaper::ReaperReply;
use gpuwarden_model::xid::{XidOrigin, XidReport};
use gpuwarden_sampler::Notice;
use tokio::sync::oneshot;

use super::pending_xids::Inbox;
use crate::kernel_log::{EarlierFaults, KernelLogEvent, KernelLogPosition};

/// Marks of phases between two steps.
const MAX_MARKS: usize = 256;

/// These wake the engine at once.
pub(super) enum Message {
    Notice(DriverRole, Notice),
    KernelLog(Result<(), String>),
    EarlierFaults(EarlierFaults),
    Settings(Box<Config>),
    Allocations(Allocations),
    Xids,
    Acted(DesiredState, CordonOutcome),
    Answered(JobId, ReaperReply),
    Labels(NodeLabels),
    /// The sender is dropped once the ledger is saved.
    Save(oneshot::Sender<()>),
    /// The sender is dropped once a page shows what has come of it.
    Uncordon {
        accept: bool,
        taken: oneshot::Sender<()>,
    },
    /// The sender is dropped once all is saved.
    Stop(Sender<()>),
}

#[derive(Clone)]
pub(super) struct Post {
    messages: Sender<Message>,
    xids: Arc<Xids>,
    pub(super) marks: SyncSender<PhaseMark>,
}

#[derive(Default)]
pub(super) struct Xids {
    pub(super) inbox: Inbox,
    /// It is held while an Xid goes in or out, so that it is never ahead of them or behind.
    position: Mutex<Option<KernelLogPosition>>,
}

impl Xids {
    pub(super) fn take(&self) -> (Vec<XidReport>, Option<KernelLogPosition>) {
        let mut position = self.position.lock().unwrap_or_else(PoisonError::into_inner);
        (self.inbox.take(), position.take())
    }
}

pub(super) struct Mailbox(
    pub(super) Receiver<Message>,
    pub(super) Arc<Xids>,
    pub(super) Receiver<PhaseMark>,
);

impl Post {
    pub(super) fn new() -> (Self, Mailbox) {
        let ((messages, received), xids) = (mpsc::channel(), Arc::<Xids>::default());
        let (marks, marked) = mpsc::sync_channel(MAX_MARKS);
        (Self { messages, xids: xids.clone(), marks }, Mailbox(received, xids, marked))
    }

    pub(super) fn notice(&self, role: DriverRole, notice: Notice) {
        match notice {
            Notice::Xid { uuid, code, .. } => {
                self.xid(XidReport {
                    origin: XidOrigin::Event { uuid },
                    code,
                    count: 1,
                    fatal: None,
                    pid: None,
                    line: None,
                });
            }
            notice => self.send(Message::Notice(role, notice)),
        }
    }

    pub(super) fn kernel_log(&self, news: KernelLogEvent) {
        match news {
            KernelLogEvent::State(state) => self.send(Message::KernelLog(state)),
            KernelLogEvent::FailedStart(address) => {
                if self.xids.inbox.put_failed_start(address) {
                    self.send(Message::Xids);
                }
            }
            KernelLogEvent::Earlier(faults) => self.send(Message::EarlierFaults(faults)),
            KernelLogEvent::Read(report, position) => {
                self.xids.inbox.wait_for_room();
                let mut known = self.xids.position.lock().unwrap_or_else(PoisonError::into_inner);
                *known = Some(position);
                report.into_iter().for_each(|report| self.xid(report));
            }
        }
    }

    pub(super) fn allocations(&self, allocations: Allocations) {
        self.send(Message::Allocations(allocations));
    }

    pub(super) fn settings(&self, config: &Config) {
        self.send(Message::Settings(Box::new(config.clone())));
    }

    fn xid(&self, report: XidReport) {
        if self.xids.inbox.put(report) {
            self.send(Message::Xids);
        }
    }

    /// Waits at most `patience` for the store. Returns whether it has finished.
    pub(super) fn stop(&self, patience: Duration) -> bool {
        let (saved, waiting) = mpsc::channel();
        self.send(Message::Stop(saved));
        waiting.recv_timeout(patience) != Err(mpsc::RecvTimeoutError::Timeout)
    }

    pub(super) fn send(&self, message: Message) {
        // The engine's thread ends only with the process.
        let _ = self.messages.send(message);
    }
}
