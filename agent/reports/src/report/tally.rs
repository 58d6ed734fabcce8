//! Sums rows by job and GPU. Every grouping is then made of those sums, so all have one total.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use gpuwarden_model::finding::Finding;
use gpuwarden_model::job::is_unnamed;
use gpuwarden_model::ledger::{Amounts, LedgerFilter, LedgerRow};

use super::{Gpu, Grouping, Phases, Report, ReportJob, ReportRow, Sums};

/// One job, or nobody, on one GPU, for one team and in one currency. These are places in lists.
struct Stay {
    gpu: usize,
    team: Option<String>,
    currency: Option<usize>,
    sums: Sums,
    phases: Phases,
}

#[derive(Default)]
struct Account {
    job: ReportJob,
    uid: Option<u32>,
    stays: Vec<Stay>,
    /// The newest from each node, by the place of one of its GPUs, with their time.
    findings: Vec<(usize, f64, Arc<[Finding]>)>,
}

#[derive(Default)]
pub struct ReportBuilder {
    selection: LedgerFilter,
    /// By scheduler and id. Ids come round again, so each user's has its own place.
    places: HashMap<String, Vec<usize>>,
    /// By uid.
    user_names: HashMap<u32, String>,
    accounts: Vec<Account>,
    unheld: Vec<Stay>,
    gpu_places: HashMap<String, usize>,
    gpus: Vec<Gpu>,
    /// Each with the time of its newest price.
    currencies: Vec<(String, f64)>,
    period: Option<(f64, f64)>,
    hours: BTreeMap<i64, Amounts>,
    unpriced_models: BTreeSet<String>,
    jobs_ended: usize,
    is_daily: bool,
}

impl ReportBuilder {
    pub fn new(selection: LedgerFilter) -> Self {
        Self { selection, ..Self::default() }
    }

    /// The part of a row that lies in the period, taken to be spread evenly. Events are at its end.
    fn cut(&self, entry: &LedgerRow) -> Option<(f64, f64, Amounts)> {
        let (since, until) =
            (self.selection.since.unwrap_or(f64::MIN), self.selection.until.unwrap_or(f64::MAX));
        let (start, end) = (entry.started_at.max(since), entry.ended_at.min(until));
        let (length, ends_within) =
            (entry.ended_at - entry.started_at, since < entry.ended_at && entry.ended_at <= until);
        let share = if length > 0.0 { (end - start) / length } else { ends_within.into() };
        let mut amounts = Amounts::default();
        amounts.add(&entry.amounts, share);
        amounts.near_oom_events *= u32::from(ends_within);
        let is_wanted = self.selection.job.is_none() || self.selection.job == entry.job_id;
        (share > 0.0 && is_wanted).then_some((start, end, amounts))
    }

    fn price(&mut self, entry: &LedgerRow, amounts: Amounts) -> (Option<usize>, Sums) {
        let mut sums = Sums { amounts, ..Sums::default() };
        let Some(price) = entry.gpu_hour_price.map(|own| own / 3_600.0) else {
            let model = entry.model.as_deref().unwrap_or("GPUs of no known model");
            if !self.unpriced_models.contains(model) {
                self.unpriced_models.insert(model.into());
            }
            return (None, Sums { unpriced_seconds: amounts.seconds(), ..sums });
        };
        (sums.cost, sums.waste_cost) =
            (Some(price * amounts.seconds()), sums.waste().map(|own| Some(price * own)));
        let place =
            self.currencies.iter().position(|own| own.0 == entry.currency).unwrap_or_else(|| {
                self.currencies.push((entry.currency.clone(), f64::MIN));
                self.currencies.len() - 1
            });
        self.currencies[place].1 = self.currencies[place].1.max(entry.ended_at);
        (Some(place), sums)
    }

    pub fn add(&mut self, entry: LedgerRow) {
        let Some((start, end, amounts)) = self.cut(&entry) else { return };
        self.period = Some(self.period.map_or((start, end), |(a, b)| (a.min(start), b.max(end))));
        self.hours.entry(((start + end) / 7_200.0) as i64).or_default().add(&amounts, 1.0);
        self.jobs_ended += usize::from(amounts.recovered_seconds > 0.0);
        self.is_daily |= end - start > 7_200.0;
        let (currency, sums) = self.price(&entry, amounts);
        let (mut phases, share) = (
            entry.inactive_seconds_by_phase,
            amounts.inactive_seconds / entry.amounts.inactive_seconds,
        );
        phases.values_mut().for_each(|own| *own *= share.min(1.0));
        let LedgerRow {
            uuid,
            node,
            gpu: index,
            model,
            job_name: name,
            user,
            uid,
            team,
            pod_namespace,
            ..
        } = entry;
        let gpu = *self.gpu_places.entry(uuid).or_insert_with_key(|uuid| {
            self.gpus.push(Gpu { uuid: uuid.clone(), node, index, model });
            self.gpus.len() - 1
        });

        let stays = match entry.scheduler.zip(entry.job_id) {
            None => &mut self.unheld,
            Some((scheduler, id)) => {
                let job =
                    ReportJob { scheduler, id, user, started_at: start, ..ReportJob::default() };
                let place = self.place_of(job, uid);
                let Account { job, stays, findings, .. } = &mut self.accounts[place];
                if end >= job.ended_at {
                    (job.name, job.team, job.pod_namespace) = (name, team.clone(), pod_namespace);
                    (job.ended_at, job.idle_limit_seconds) = (end, entry.idle_limit_seconds);
                }
                job.started_at = job.started_at.min(start);
                match findings.iter_mut().find(|own| self.gpus[own.0].node == self.gpus[gpu].node) {
                    Some(known) if entry.ended_at > known.1 => {
                        *known = (gpu, entry.ended_at, entry.findings)
                    }
                    Some(_) => {}
                    None => findings.push((gpu, entry.ended_at, entry.findings)),
                }
                stays
            }
        };
        let stay = match stays
            .iter_mut()
            .find(|own| own.gpu == gpu && own.team == team && own.currency == currency)
        {
            Some(stay) => {
                stay.sums.add(&sums);
                stay
            }
            None => stays.push_mut(Stay { gpu, team, currency, sums, phases: Phases::default() }),
        };
        stay.phases.add(&phases);
    }

    /// Finds or opens the job's account.
    fn place_of(&mut self, job: ReportJob, uid: Option<u32>) -> usize {
        // A row from before uids were stored has one only where it has no name.
        let uid = uid.or_else(|| job.user.as_deref()?.parse().ok());
        if let (Some(uid), Some(name)) = (uid, &job.user)
            && !is_unnamed(name, uid)
        {
            self.user_names.entry(uid).or_insert_with(|| name.clone());
        }
        let places = self.places.entry(format!("{}\n{}", job.scheduler, job.id)).or_default();
        let is_same_user = |&place: &usize| {
            let account = &self.accounts[place];
            account.job.user == job.user || (uid.is_some() && account.uid == uid)
        };
        if let Some(place) = places.iter().copied().find(is_same_user) {
            self.accounts[place].uid = self.accounts[place].uid.or(uid);
            return place;
        }
        places.push(self.accounts.len());
        self.accounts.push(Account {
            job,
            uid,
            stays: Vec::with_capacity(1),
            findings: Vec::new(),
        });
        self.accounts.len() - 1
    }

    /// Gives a job whose user's name could not be looked up the name that other rows have for the uid.
    fn name_users(&mut self) {
        for Account { job, uid, .. } in &mut self.accounts {
            if let (Some(uid), Some(user)) = (*uid, &mut job.user)
                && is_unnamed(user, uid)
                && let Some(name) = self.user_names.get(&uid)
            {
                user.clone_from(name);
            }
        }
    }

    pub fn finish(mut self, by: Grouping, low_utilization: f64) -> Report {
        self.name_users();
        let Self {
            accounts,
            unheld,
            gpus,
            mut currencies,
            period,
            hours,
            unpriced_models,
            jobs_ended,
            is_daily,
            ..
        } = self;
        let newest =
            (0..currencies.len()).max_by(|&a, &b| currencies[a].1.total_cmp(&currencies[b].1));
        let (mut rows, mut places) = (Vec::<ReportRow>::new(), HashMap::new());
        let (mut total, mut jobs) = (ReportRow::default(), Vec::with_capacity(accounts.len()));
        let mut count = |stay: Stay, job: Option<&ReportJob>, place: usize| {
            let sums = stay.settle(newest, low_utilization);
            let side = |row: &mut ReportRow| {
                row.inactive_by_phase.add(stay.phases.iter());
                if job.is_some() { row.held.add(&sums) } else { row.unheld.add(&sums) }
            };
            side(&mut total);
            let key = match (by, job) {
                (Grouping::Gpu, _) => Some(gpus[stay.gpu].uuid.clone()),
                (_, None) => return,
                (Grouping::User, Some(job)) => job.user.clone(),
                (Grouping::Team, Some(_)) => stay.team,
                (Grouping::Job, Some(job)) => Some(job.id.clone()),
            };
            let at = if by == Grouping::Job {
                place
            } else {
                *places.entry(key.clone()).or_insert(rows.len())
            };
            if at == rows.len() {
                rows.push(ReportRow {
                    key,
                    gpu: (by == Grouping::Gpu).then_some(stay.gpu),
                    ..ReportRow::default()
                });
            }
            side(&mut rows[at]);
            if job.is_some() && rows[at].jobs.last() != Some(&place) {
                rows[at].jobs.push(place);
            }
        };
        for Account { mut job, stays, findings, .. } in accounts {
            for stay in stays {
                job.gpus.extend(Some(stay.gpu).filter(|gpu| !job.gpus.contains(gpu)));
                count(stay, Some(&job), jobs.len());
            }
            for finding in findings.iter().flat_map(|own| own.2.iter()) {
                match job.findings.iter_mut().find(|own| own.kind == finding.kind) {
                    Some(known) => known.gpu_hours += finding.gpu_hours,
                    None => job.findings.push(finding.clone()),
                }
            }
            jobs.push(job);
        }
        unheld.into_iter().for_each(|stay| count(stay, None, 0));

        // Money ranks them only if all have a price. The bits of positive numbers sort as they do.
        let is_priced = total.held.unpriced_seconds + total.unheld.unpriced_seconds == 0.0;
        rows.sort_by_cached_key(|row| {
            let ranks = [
                row.waste_cost().filter(|_| is_priced).unwrap_or(0.0),
                row.waste_seconds(),
                row.held.amounts.seconds(),
            ];
            std::cmp::Reverse(ranks.map(|own| own.abs().to_bits()))
        });
        let currency = newest.map(|place| currencies.remove(place).0);
        let other_currencies = currencies.into_iter().map(|own| own.0).collect();
        Report {
            by,
            rows,
            total,
            jobs,
            gpus,
            period,
            hours,
            currency,
            other_currencies,
            unpriced_models,
            jobs_ended,
            is_daily,
            remarks: Vec::new(),
        }
    }
}

impl Stay {
    fn settle(&self, currency: Option<usize>, low_utilization: f64) -> Sums {
        let mut sums = self.sums;
        let Amounts { active_seconds, inactive_seconds, idle_seconds, busy_seconds, .. } =
            sums.amounts;
        let awake = active_seconds + inactive_seconds - idle_seconds;
        if let Some(busy) = busy_seconds.filter(|&busy| busy < low_utilization * awake) {
            sums.underused_seconds = awake - busy;
            sums.waste_cost[3] =
                sums.cost.map(|cost| cost * (awake - busy) / sums.amounts.seconds());
        }
        if self.currency != currency {
            (sums.cost, sums.waste_cost, sums.unpriced_seconds) =
                (None, [None; 4], sums.amounts.seconds());
        }
        sums
    }
}
