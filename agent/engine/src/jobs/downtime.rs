//! Puts the time in which the agent was down into the ledger, as unknown time.
//!
//! A job is billed for it if it held the GPU before and still does, or from when its scheduler says
//! that it started. The rest is time of the GPU that nobody is billed. The length comes from the
//! machine's uptime, so a wrong wall clock cannot stretch it, and a reboot leaves no gap.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::allocation::Coverage;
use gpuwarden_model::job::{JobId, SchedulerKind};
use gpuwarden_model::ledger::{Amounts, LedgerRow};
use serde::{Deserialize, Serialize};

use super::tenancy::Hold;
use super::{Carried, Jobs, Moment, stored_name};
use crate::GpuSnapshot;
use crate::idle::MAX_UNKNOWN;
use crate::ledger::Ledger;

const HOUR: f64 = 3_600.0;
const DAY: f64 = 24.0 * HOUR;

/// For an agent that keeps stopping before it has learned who holds its GPUs.
const MAX_OPEN_GAPS: usize = 1_000;

/// Where the scheduler does not answer in full, it gets this long to name the jobs that are back.
const NAMING_TIME: Duration = Duration::from_secs(5);

/// What one run hands to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Handover {
    /// The machine's uptime up to which the ledger is complete.
    uptime: f64,
    /// By the board's UUID.
    holders: BTreeMap<String, Holders>,
    open_gaps: Vec<Gap>,
}

/// By `stored_name`.
type Holders = BTreeMap<String, Holder>;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Holder {
    /// Of the board.
    share: f64,
    pids: Vec<u32>,
}

/// Time of one board that is in no row yet. It is in Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Gap {
    board: String,
    started_at: f64,
    ended_at: f64,
    /// Those from before it.
    holders: Holders,
    /// Whether the board's holders were known at the last step. A job has its row a step later.
    #[serde(skip)]
    is_ready: bool,
}

#[derive(Default)]
pub(crate) struct Downtime {
    /// The machine's uptime when the engine's clock was at zero.
    pub(crate) uptime_at_start: f64,
    first_step: Option<Duration>,
    last_step: Duration,
    /// Until the next step.
    received: Option<Handover>,
    gaps: Vec<Gap>,
}

impl Handover {
    pub(crate) fn is_missing(&self) -> bool {
        self.uptime <= 0.0
    }

    /// In place of one that is damaged, or for a database of schema 2, which has none. `carried` says
    /// who held what, and `uptime` is worked out from the wall clock.
    pub(crate) fn reconstruct<'a>(
        uptime: f64,
        boards: impl Iterator<Item = &'a str>,
        carried: &Carried,
    ) -> Self {
        let mut holders = BTreeMap::new();
        for board in boards {
            let names =
                carried.uncredited.keys().filter(|name| name.contains(&format!(" on {board}")));
            let share = 1.0 / names.clone().count() as f64;
            let holder = |name: &String| (name.clone(), Holder { share, pids: Vec::new() });
            holders.insert(board.to_owned(), names.map(holder).collect());
        }
        Self { uptime, holders, open_gaps: Vec::new() }
    }
}

impl Downtime {
    pub(crate) fn receive(&mut self, mut handover: Handover, is_same_boot: bool) {
        self.gaps = std::mem::take(&mut handover.open_gaps);
        self.received = (is_same_boot && !handover.is_missing()).then_some(handover);
    }

    fn open_gaps(&mut self, moment: &Moment) {
        self.last_step = moment.now;
        let first_step = *self.first_step.get_or_insert(moment.now);
        let Some(handover) = self.received.take() else { return };
        let length = self.uptime_at_start + first_step.as_secs_f64() - handover.uptime;
        let ended_at = moment.time - (moment.now - first_step).as_secs_f64();
        for (board, holders) in handover.holders {
            if length > 0.0 && self.gaps.len() < MAX_OPEN_GAPS {
                let started_at = ended_at - length;
                self.gaps.push(Gap { board, started_at, ended_at, holders, is_ready: false });
            }
        }
    }
}

impl Holder {
    /// A scheduler's job runs once. Any other name, such as a user's, may have come and gone.
    fn has_stayed(&self, job: &JobId, hold: &Hold) -> bool {
        let is_scheduled = hold.allocated || job.scheduler == SchedulerKind::Slurm;
        is_scheduled || self.pids.iter().any(|pid| hold.pids.contains(pid))
    }
}

impl Jobs {
    pub(crate) fn handover(&self) -> Handover {
        let mut holders: BTreeMap<String, Holders> =
            self.boards.keys().map(|board| (board.clone(), Holders::new())).collect();
        // Until its gap is closed, a holder from before it may only not have been seen yet.
        for gap in &self.downtime.gaps {
            holders.entry(gap.board.clone()).or_default().extend(gap.holders.clone());
        }
        for (id, job) in &self.running {
            for (key, line) in &job.lines {
                let pids = self.hold(id, key).map(|hold| hold.pids.clone()).unwrap_or_default();
                let holder = Holder { share: line.share, pids };
                let of_board = holders.entry(line.entry.uuid.clone()).or_default();
                of_board.insert(stored_name(id, Some(key)), holder);
            }
        }
        Handover {
            uptime: self.downtime.uptime_at_start + self.downtime.last_step.as_secs_f64(),
            holders,
            open_gaps: self.downtime.gaps.clone(),
        }
    }

    fn hold(&self, job: &JobId, key: &str) -> Option<&Hold> {
        self.tenancies.get(key)?.holds.get(job)
    }

    /// Call it at the end of a step, when the jobs' rows have their names.
    pub(super) fn account_for_downtime(&mut self, moment: &Moment, boards: &[&mut GpuSnapshot]) {
        self.downtime.open_gaps(moment);
        for mut gap in std::mem::take(&mut self.downtime.gaps) {
            if gap.is_ready {
                self.close_gap(&gap);
                continue;
            }
            let board = boards.iter().find(|board| board.key == gap.board);
            gap.is_ready = moment.now > MAX_UNKNOWN
                || board.is_some_and(|board| self.knows_holders(&gap, board, moment.now));
            self.downtime.gaps.push(gap);
        }
    }

    fn knows_holders(&self, gap: &Gap, board: &GpuSnapshot, now: Duration) -> bool {
        if board.parts().iter().any(|part| part.processes.is_none()) {
            return false;
        }
        if self.placements.allocations.coverage != Coverage::Partial {
            return true;
        }
        let present: Vec<String> = (self.running.iter())
            .flat_map(|(id, job)| job.lines.keys().map(|key| stored_name(id, Some(key))))
            .collect();
        now > NAMING_TIME
            && !gap.holders.is_empty()
            && gap.holders.keys().all(|name| present.contains(name))
    }

    fn close_gap(&mut self, gap: &Gap) {
        let length = gap.ended_at - gap.started_at;
        let mut unbilled = length;
        let mut bills = Vec::new();
        for (id, job) in &self.running {
            for (key, line) in job.lines.iter().filter(|(_, line)| line.entry.uuid == gap.board) {
                let Some(hold) = self.hold(id, key) else { continue };
                let before = gap.holders.get(&stored_name(id, Some(key)));
                let job_start = job.allocation.as_ref().and_then(|given| given.details.started_at);
                let (since, share) = match (before, job_start) {
                    (Some(before), _) if before.has_stayed(id, hold) => {
                        (gap.started_at, before.share.min(line.share))
                    }
                    (_, Some(start)) if hold.allocated => {
                        (start.max(gap.started_at).min(gap.ended_at), line.share)
                    }
                    _ => continue,
                };
                unbilled -= share * (gap.ended_at - since);
                bills.push((&line.entry, since, share));
            }
        }
        for (row, since, share) in bills {
            add_unknown_time(&mut self.ledger, row, since, gap.ended_at, share);
        }
        if let Some(books) = self.boards.get(&gap.board) {
            let row = &books.unheld.entry;
            add_unknown_time(
                &mut self.ledger,
                row,
                gap.started_at,
                gap.ended_at,
                unbilled / length,
            );
        }
    }
}

/// Adds rows like `row` for that share of the time: one an hour, or for a long time one a day.
fn add_unknown_time(ledger: &mut Ledger, row: &LedgerRow, since: f64, until: f64, share: f64) {
    // What rounding leaves of a board that is billed in full.
    if share < 1e-6 {
        return;
    }
    let period = if until - since > 2.0 * DAY { DAY } else { HOUR };
    let mut started_at = since;
    while started_at < until {
        let ended_at = (((started_at / period).floor() + 1.0) * period).min(until);
        if ended_at <= started_at {
            break;
        }
        let amounts =
            Amounts { unknown_seconds: share * (ended_at - started_at), ..Amounts::default() };
        ledger.add(LedgerRow { started_at, ended_at, is_downtime: true, ..row.with(amounts) });
        started_at = ended_at;
    }
}
