//! Gives each second and each joule of one GPU to a state, and to those who held it.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_model::job::JobId;
use gpuwarden_model::ledger::Amounts;
use gpuwarden_sampler::Signal;

use super::Moment;
use super::spend::{GpuTime, GpuUsage, IdleCredit};
use super::tenancy::{Hold, Tenancy};
use crate::activity::Activity;
use crate::idle::Mark;
use crate::ledger::Line;
use crate::{GpuSnapshot, Severity};

/// Of every GPU that has MIG but the smallest, which say so themselves.
const USUAL_SLICES: u32 = 7;

/// The slices of a divided board that are in no instance.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Spare {
    #[default]
    Unknown,
    Free,
    /// By whoever has the whole board.
    Held,
}

/// One job's part of one step, on one GPU or instance.
pub(super) struct Charge<'a> {
    /// `None` for work that nobody is known to own.
    pub(super) holder: Option<(&'a JobId, &'a Hold)>,
    pub(super) part: &'a GpuSnapshot,
    pub(super) is_shared: bool,
    pub(super) spend: GpuUsage,
    pub(super) elapsed: f64,
}

#[derive(Default)]
pub(super) struct Books {
    /// The ledger's rows of the time that nobody held, and of the work that nobody owns.
    pub(super) unheld: Line,
    pub(super) unowned: Line,
    pub(super) spare: Spare,
    pub(super) time: GpuTime,
    /// By code: those that have been counted against jobs.
    pub(super) xids: BTreeMap<u32, u64>,
    settled_at: Option<Duration>,
    busy_seconds: Option<f64>,
    joules: Option<f64>,
    /// By key.
    meters: BTreeMap<String, Meter>,
}

/// Samples tell of the past, so the clock's time is paid out of what they have shown so far.
/// What they cannot cover is unknown.
#[derive(Default)]
struct Meter {
    seen: Option<Mark>,
    active: Duration,
    inactive: Duration,
    credit: IdleCredit,
}

impl Meter {
    fn take(&mut self, elapsed: Duration, mark: Mark) -> GpuUsage {
        let before = self.seen.replace(mark).unwrap_or(mark);
        self.active += mark.active.saturating_sub(before.active);
        self.inactive += mark.inactive.saturating_sub(before.inactive);
        let active = self.active.min(elapsed);
        let inactive = self.inactive.min(elapsed - active);
        (self.active, self.inactive) = (self.active - active, self.inactive - inactive);
        let [active, inactive, unknown] =
            [active, inactive, elapsed - active - inactive].map(|own| own.as_secs_f64());
        GpuUsage { active, inactive, unknown, ..GpuUsage::default() }
    }
}

/// What a counter has gained. One that fell or could not be read starts again.
fn gain(last: &mut Option<f64>, now: Option<f64>) -> Option<f64> {
    let before = std::mem::replace(last, now);
    now.map(|now| (now - before.unwrap_or(now)).max(0.0))
}

/// The board, or else its instances, each with its share of the board. Then the share that is left.
fn parts(board: &GpuSnapshot, spare: Spare) -> (Vec<(&GpuSnapshot, f64)>, f64) {
    let all = || board.instances.iter().filter_map(|own| Some((own, own.mig.as_ref()?)));
    let used: u32 = all().map(|(_, mig)| mig.slices.unwrap_or(1)).sum();
    if used == 0 {
        return (vec![(board, 1.0)], 0.0);
    }
    let slices = all().find_map(|(_, mig)| mig.board_slices).unwrap_or(USUAL_SLICES).max(used);
    let slices = if spare == Spare::Held { used } else { slices };
    let share = |count| f64::from(count) / f64::from(slices);
    (all().map(|(own, mig)| (own, share(mig.slices.unwrap_or(1)))).collect(), share(slices - used))
}

impl Books {
    pub(super) fn forget(&mut self, key: &str) {
        self.meters.remove(key);
    }

    /// Accounts for the time up to `now`. Returns how long that was, and what nobody is charged.
    pub(super) fn settle(
        &mut self,
        &Moment { now, gpus, config, is_cordoned, .. }: &Moment,
        board: &GpuSnapshot,
        tenancies: &mut BTreeMap<String, Tenancy>,
        mut bill: impl FnMut(Charge),
    ) -> (f64, Amounts) {
        let idle_after = config.idle.after;
        let elapsed = now.saturating_sub(self.settled_at.replace(now).unwrap_or(now));
        let (busy, joules) = (
            gain(&mut self.busy_seconds, board.busy_seconds),
            gain(&mut self.joules, board.energy_joules),
        );
        let (parts, spare) = parts(board, self.spare);
        self.meters.retain(|key, _| parts.iter().any(|(part, _)| part.key == *key));
        let (mut free, mut unknown, mut unheld_joules) = (0.0, 0.0, joules);
        *(if board.up && self.spare == Spare::Free { &mut free } else { &mut unknown }) +=
            elapsed.as_secs_f64() * spare;

        for (part, share) in parts {
            let Some(gpu) = gpus.all.get(&part.key) else { continue };
            let clock = &gpu.idle_clock;
            let meter = self.meters.entry(part.key.clone()).or_default();
            let of_instance =
                || Some(part.readings.value(Signal::GraphicsActive)? * elapsed.as_secs_f64());
            let busy = if part.mig.is_some() { of_instance() } else { busy };
            let whole = GpuUsage { busy, joules, ..meter.take(elapsed, clock.mark) };
            let spend = whole.times(share);
            self.time.active += spend.active;
            let is_shared = tenancies.get(&part.key).is_some_and(Tenancy::is_shared);
            let mut charge = |holder: Option<(&JobId, &Hold)>, spend: GpuUsage| {
                unheld_joules =
                    unheld_joules.map(|left| (left - spend.joules.unwrap_or(0.0)).max(0.0));
                bill(Charge { holder, part, is_shared, spend, elapsed: elapsed.as_secs_f64() });
            };
            match tenancies.get_mut(&part.key) {
                Some(tenancy) if !tenancy.holds.is_empty() => {
                    let stretch = clock
                        .stretch
                        .min(meter.credit.stretch + Duration::from_secs_f64(whole.inactive));
                    self.time.idle += meter.credit.add(spend.inactive, stretch, idle_after);
                    self.time.inactive += spend.inactive;
                    self.time.unknown += spend.unknown;
                    divide(spend, tenancy, idle_after, &mut charge);
                }
                tenancy => {
                    meter.credit = IdleCredit::default();
                    let is_free = tenancy.is_some_and(|own| own.is_free);
                    *(if is_free { &mut free } else { &mut unknown }) +=
                        spend.inactive + spend.unknown;
                    if spend.active > 0.0 {
                        let joules =
                            spend.joules.map(|joules| joules * spend.active / spend.held());
                        charge(None, GpuUsage { inactive: 0.0, unknown: 0.0, joules, ..spend });
                    }
                }
            }
        }
        let is_critical = board.anomalies.iter().any(|own| own.severity == Severity::Critical);
        let (unhealthy, unallocated) =
            if is_critical || is_cordoned { (free, 0.0) } else { (0.0, free) };
        self.time.unhealthy += unhealthy;
        self.time.unallocated += unallocated;
        self.time.unknown += unknown;
        let unheld = Amounts {
            unhealthy_seconds: unhealthy,
            unallocated_seconds: unallocated,
            unknown_seconds: unknown,
            energy_joules: unheld_joules,
            ..Amounts::default()
        };
        (elapsed.as_secs_f64(), unheld)
    }
}

/// Time is split equally. Work and energy follow utilization where that is known.
fn divide(
    spend: GpuUsage,
    tenancy: &mut Tenancy,
    idle_after: Duration,
    charge: &mut impl FnMut(Option<(&JobId, &Hold)>, GpuUsage),
) {
    let equal = 1.0 / tenancy.holds.len() as f64;
    let load: f64 = tenancy.holds.values().map(|hold| hold.load).sum();
    let roles: Vec<_> = tenancy.holds.values().map(|hold| tenancy.role(hold)).collect();
    for ((job, hold), role) in tenancy.holds.iter_mut().zip(roles) {
        let GpuUsage { busy, joules, .. } =
            spend.times(if load > 0.0 && spend.active > 0.0 { hold.load / load } else { equal });
        let mut own = GpuUsage { busy, joules, ..spend.times(equal) };
        match role {
            Activity::Active => {}
            Activity::Inactive => own.inactive += std::mem::take(&mut own.active),
            Activity::Unknown => own.unknown += std::mem::take(&mut own.active),
        }
        own.idle = hold.credit.add(own.inactive, hold.stretch, idle_after);
        charge(Some((job, hold)), own);
    }
}
