//! One GPU's processes: what the driver last said of them, and when to ask again.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::subscription::Subscription;
use crate::driver::{ListAnswer, ListKind, ListedProcess, ProcessSource, ProcessUtilization};
use crate::feed::ProcessCounts;
use crate::{Clock, Feed, ProcessList, Signal, Unknown};

/// The readers enter the kernel for every GPU at these times, which makes them the safest for us.
pub(super) const ROUND: Duration = Duration::from_millis(500);

const PERIOD: Duration = Duration::from_secs(5);

/// For the graphics and MPS lists, while they are empty.
const EMPTY_LIST_PERIOD: Duration = Duration::from_secs(10);

/// For utilization on a GPU that jobs share, where it tells whose the work is.
const SHARED_PERIOD: Duration = Duration::from_secs(1);

/// Memory use may change all the time. This gap still shows a new process within two seconds.
const MIN_URGENT_GAP: Duration = Duration::from_millis(1_500);

/// Older utilization may not be of the same work.
const MAX_UTILIZATION_AGE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    List(ListKind),
    Utilization,
}

#[derive(Clone, Copy)]
pub(super) struct CallRequest {
    pub(super) call: Call,
    pub(super) due_at: Duration,
    /// Whether it goes before the others, and may borrow from the rate limit.
    pub(super) is_urgent: bool,
}

struct List {
    kind: ListKind,
    processes: Vec<ListedProcess>,
    /// `None` before the first call.
    answer: Option<Result<(), Unknown>>,
    due_at: Duration,
    /// Whether it may hold the process that has changed a quiet GPU's memory use.
    is_suspected: bool,
}

#[derive(Default)]
struct Utilization {
    /// The driver's samples of the processes that have worked.
    samples: Vec<ProcessUtilization>,
    /// The utilization of every process that was listed at the time, if the samples explained all the work.
    by_pid: Vec<ProcessUtilization>,
    answer: Option<Result<(), Unknown>>,
    read_at: Duration,
    /// Whether a process has appeared since.
    is_incomplete: bool,
}

pub(super) struct GpuLists {
    source: Box<dyn ProcessSource>,
    subscription: Arc<Subscription>,
    board: Feed,
    instances: Vec<(u32, Feed)>,
    /// In the order of `ListKind::ALL`.
    lists: [List; 3],
    utilization: Utilization,
    /// When the compute list is to follow a change of memory use, and the earliest for the next time.
    urgent_at: Option<Duration>,
    next_urgent_from: Duration,
    has_unpublished_call: bool,
    republish_at: Duration,
    driver_time: Duration,
    /// Room to work in, so that nothing is allocated later.
    previous: Vec<ListedProcess>,
    merged: ProcessList,
}

/// That long after the start of the present round.
fn after(now: Duration, period: Duration) -> Duration {
    Clock::next_deadline(now, ROUND) - ROUND + period
}

fn with_room<T>() -> Vec<T> {
    Vec::with_capacity(ProcessList::CAPACITY)
}

impl GpuLists {
    pub(super) fn new(
        source: Box<dyn ProcessSource>,
        subscription: Arc<Subscription>,
        board: Feed,
        instances: Vec<(u32, Feed)>,
    ) -> Self {
        let list = |kind| List {
            kind,
            processes: with_room(),
            answer: None,
            due_at: Duration::ZERO,
            is_suspected: false,
        };
        Self {
            source,
            subscription,
            board,
            instances,
            lists: ListKind::ALL.map(list),
            utilization: Utilization {
                samples: with_room(),
                by_pid: with_room(),
                ..Utilization::default()
            },
            urgent_at: None,
            next_urgent_from: Duration::ZERO,
            has_unpublished_call: false,
            republish_at: Duration::ZERO,
            driver_time: Duration::ZERO,
            previous: with_room(),
            merged: ProcessList::with_room(),
        }
    }

    pub(super) fn is_subscribed(&self) -> bool {
        Arc::strong_count(&self.subscription) > 1
    }

    fn is_alive(&self) -> bool {
        self.subscription.is_alive.load(Relaxed)
    }

    pub(super) fn note_memory_change(&mut self, now: Duration) {
        let memory_has_changed = self.subscription.memory_has_changed.swap(false, SeqCst);
        let has_been_listed = self.lists[ListKind::Compute as usize].answer.is_some();
        if memory_has_changed && has_been_listed {
            self.urgent_at.get_or_insert(self.next_urgent_from.max(now));
        }
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = CallRequest> {
        let lists = self.lists.iter().map(|list| {
            let urgent_at = self.urgent_at.filter(|_| list.kind == ListKind::Compute);
            CallRequest {
                call: Call::List(list.kind),
                due_at: urgent_at.unwrap_or(list.due_at),
                is_urgent: urgent_at.is_some() || list.is_suspected,
            }
        });
        lists.chain(self.utilization_request()).filter(|_| self.is_alive())
    }

    fn utilization_request(&self) -> Option<CallRequest> {
        // The driver cannot tell it under MIG.
        if self.source.is_divided() || self.processes().next().is_none() {
            return None;
        }
        let Utilization { read_at, is_incomplete, answer, .. } = self.utilization;
        let is_shared = self.board.is_shared() && answer != Some(Err(Unknown::Unsupported));
        let period = if is_shared { SHARED_PERIOD } else { PERIOD };
        let due_at = if is_incomplete { read_at } else { after(read_at, period) };
        Some(CallRequest { call: Call::Utilization, due_at, is_urgent: is_incomplete && is_shared })
    }

    pub(super) fn due_at(&self) -> Option<Duration> {
        self.requests().map(|request| request.due_at).min()
    }

    fn processes(&self) -> impl Iterator<Item = &ListedProcess> + Clone {
        self.lists.iter().flat_map(|list| &list.processes)
    }

    /// Returns how many times it took the driver's lock.
    pub(super) fn call(&mut self, request: CallRequest, now: Duration) -> u32 {
        self.has_unpublished_call = true;
        match request.call {
            Call::List(kind) => self.read_list(kind, now),
            Call::Utilization => {
                self.read_utilization(now);
                1
            }
        }
    }

    fn read_list(&mut self, kind: ListKind, now: Duration) -> u32 {
        let list = &mut self.lists[kind as usize];
        std::mem::swap(&mut list.processes, &mut self.previous);
        list.processes.clear();
        let ListAnswer { calls, result: answer } = self.source.list(kind, &mut list.processes);
        if answer.is_err() {
            list.processes.clear();
        }
        list.processes.sort_unstable();
        list.answer = Some(answer);
        list.is_suspected = false;
        if kind == ListKind::Mps && !list.processes.is_empty() {
            self.utilization.by_pid.clear();
        }

        let is_usually_empty = kind != ListKind::Compute && list.processes.is_empty();
        let period = match answer {
            Ok(()) | Err(Unknown::Unsupported) if is_usually_empty => EMPTY_LIST_PERIOD,
            _ => PERIOD,
        };
        list.due_at = after(now, period);

        let was_listed =
            |process: &ListedProcess| self.previous.iter().any(|old| old.pid == process.pid);
        let has_new_process = !list.processes.iter().all(was_listed);
        self.utilization.is_incomplete |= has_new_process;
        let has_same_pids = !has_new_process && list.processes.len() == self.previous.len();
        let explains_change = has_same_pids && list.processes != self.previous;

        if kind == ListKind::Compute && self.urgent_at.is_some() {
            self.finish_urgent_call(explains_change, now);
        }
        calls
    }

    /// `explains_change` says whether the compute list accounts for the change of memory use.
    fn finish_urgent_call(&mut self, explains_change: bool, now: Duration) {
        // Where memory use changes all the time, three urgent calls at every change would
        // leave none for the other GPUs.
        let was_quiet = now >= self.next_urgent_from + PERIOD;
        self.urgent_at = None;
        self.next_urgent_from = after(now, MIN_URGENT_GAP);
        // The memory may be a graphics process's, and a new process may be an MPS server.
        if !explains_change {
            for other in &mut self.lists[1..] {
                other.due_at = other.due_at.min(now);
                other.is_suspected = was_quiet;
            }
        }
    }

    fn read_utilization(&mut self, now: Duration) {
        let listed = self.lists.iter().flat_map(|list| &list.processes);
        let Utilization { samples, by_pid, .. } = &mut self.utilization;
        samples.clear();
        by_pid.clear();
        let answer = self.source.utilization(samples);
        let is_listed = |pid| listed.clone().any(|process| process.pid == pid);
        // An MPS server is credited with its clients' work.
        let has_mps_clients = !self.lists[ListKind::Mps as usize].processes.is_empty();
        if answer.is_ok() && !has_mps_clients && samples.iter().all(|sample| is_listed(sample.pid))
        {
            for process in listed.clone().take(ProcessList::CAPACITY) {
                let of_process = samples.iter().filter(|sample| sample.pid == process.pid);
                let ratio = of_process.map(|sample| sample.ratio).fold(0.0, f64::max);
                by_pid.push(ProcessUtilization { pid: process.pid, ratio });
            }
        }

        self.utilization.answer = Some(answer);
        self.utilization.read_at = now;
        self.utilization.is_incomplete = false;
    }

    pub(super) fn record_time(&mut self, request: CallRequest, took: Duration) {
        let signal = match request.call {
            Call::List(kind) => kind.signal(),
            Call::Utilization => Signal::ActiveProcesses,
        };
        self.board.record_call(signal, took);
        self.driver_time += took;
    }

    /// A process takes memory, so the lists stay true for as long as memory use does not change.
    /// They are therefore published again even while no call can be made.
    pub(super) fn publish_if_due(&mut self, now: Duration) {
        let is_still_true = now >= self.republish_at && self.urgent_at.is_none();
        let is_whole = self.lists.iter().all(|list| list.answer.is_some());
        if !(self.has_unpublished_call || is_still_true) || !is_whole || !self.is_alive() {
            return;
        }
        self.has_unpublished_call = false;
        self.republish_at = after(now, PERIOD);

        let driver_time = std::mem::take(&mut self.driver_time);
        if !self.source.is_divided() {
            self.publish(&self.board.clone(), None, now, driver_time);
            return;
        }
        let counts = [Some(Err(Unknown::Unsupported)); _];
        self.board.replace_process_counts(ProcessCounts { counts, driver_time });
        for place in 0..self.instances.len() {
            let (id, feed) = self.instances[place].clone();
            self.publish(&feed, Some(id), now, Duration::ZERO);
        }
    }

    fn publish(
        &mut self,
        feed: &Feed,
        instance: Option<u32>,
        now: Duration,
        driver_time: Duration,
    ) {
        let is_here = |process: &&ListedProcess| instance.is_none() || process.instance == instance;
        let count = |list: &List| {
            Some(list.answer?.map(|()| list.processes.iter().filter(is_here).count() as f64))
        };
        let [mut compute, graphics, mps] = self.lists.each_ref().map(count);

        let is_fresh = now <= self.utilization.read_at + MAX_UTILIZATION_AGE;
        self.merged.clear(now);
        for process in self.lists.iter().flat_map(|list| &list.processes).filter(is_here) {
            let credited = self.utilization.by_pid.iter().find(|share| share.pid == process.pid);
            let utilization = credited.filter(|_| is_fresh).map(|share| share.ratio);
            if let Err(cause) = self.merged.add(process.pid, process.memory_bytes, utilization) {
                compute = Some(Err(cause));
            }
        }
        let is_known = |count| matches!(count, Some(Ok(_) | Err(Unknown::Unsupported)));
        if matches!(compute, Some(Ok(_))) && is_known(graphics) && is_known(mps) {
            feed.replace_processes(&self.merged);
        }

        let active = match self.utilization.answer {
            _ if instance.is_some() => None,
            // With no process there is nothing to ask the driver.
            _ if self.merged.processes().is_empty() => compute,
            Some(answer) if is_fresh => {
                Some(answer.map(|()| self.utilization.samples.len() as f64))
            }
            _ => None,
        };
        let counts = [compute, graphics, mps, active];
        feed.replace_process_counts(ProcessCounts { counts, driver_time });
    }
}
