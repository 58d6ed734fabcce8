//! Sums the ledger's rows by job and GPU. Every grouping is made of those sums, so all have one total.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use gpuwarden_model::finding::Finding;
use gpuwarden_model::job::is_unnamed;
use gpuwarden_model::ledger::{Amounts, LedgerFilter, LedgerRow};
use gpuwarden_model::time::UnixTime;

use super::contents::{Grouping, Report, ReportGpu, ReportJob, ReportRow};
use super::phases::InactiveByPhase;
use super::sums::UsageSums;
use crate::time_range::{HOUR_SECONDS, TimeRange};

/// The time of one job, or of nobody, on one GPU, for one team and in one currency.
struct Subtotal {
    /// An index into `ReportBuilder::gpus`.
    gpu: usize,
    team: Option<String>,
    /// An index into `ReportBuilder::currencies`.
    currency: Option<usize>,
    sums: UsageSums,
    inactive_by_phase: InactiveByPhase,
}

/// The newest findings that one node has about a job.
struct NodeFindings {
    /// The index of one of the node's GPUs, which takes less memory than the node's name.
    gpu: usize,
    as_of: UnixTime,
    findings: Arc<[Finding]>,
}

/// All that the rows have said of one job so far.
struct JobTally {
    job: ReportJob,
    uid: Option<u32>,
    subtotals: Vec<Subtotal>,
    findings: Vec<NodeFindings>,
}

#[derive(PartialEq, Eq, Hash)]
struct ScheduledId {
    scheduler: String,
    id: String,
}

struct Currency {
    name: String,
    /// The end of the newest row that has a price in it.
    last_used_at: UnixTime,
}

/// Takes the ledger's rows in any order, and makes a report of them.
#[derive(Default)]
pub struct ReportBuilder {
    filter: LedgerFilter,
    jobs: Vec<JobTally>,
    /// Ids come round again, so an id has one job for each user who has had it.
    job_indices: HashMap<ScheduledId, Vec<usize>>,
    user_name_by_uid: HashMap<u32, String>,
    unheld: Vec<Subtotal>,
    gpus: Vec<ReportGpu>,
    gpu_index_by_uuid: HashMap<String, usize>,
    currencies: Vec<Currency>,
    period: Option<TimeRange>,
    by_hour: BTreeMap<i64, Amounts>,
    unpriced_models: BTreeSet<String>,
    jobs_ended: usize,
    is_daily: bool,
}

impl ReportBuilder {
    pub fn new(filter: LedgerFilter) -> Self {
        Self { filter, ..Self::default() }
    }

    pub fn add(&mut self, row: LedgerRow) {
        let Some((range, amounts)) = self.selected_part(&row) else { return };
        self.add_to_timeline(range, &amounts);
        self.jobs_ended += usize::from(amounts.recovered_seconds > 0.0);

        let currency = self.register_price(&row);
        let gpu = self.register_gpu(&row);
        let subtotals = match self.register_job(&row, range) {
            Some(index) => {
                let tally = &mut self.jobs[index];
                tally.keep_newest_findings(&row, gpu, &self.gpus);
                &mut tally.subtotals
            }
            None => &mut self.unheld,
        };

        let sums = UsageSums::new(amounts, row.gpu_hour_price);
        let existing = subtotals.iter_mut().find(|subtotal| {
            subtotal.gpu == gpu && subtotal.team == row.team && subtotal.currency == currency
        });
        let subtotal = match existing {
            Some(subtotal) => {
                subtotal.sums.add(&sums);
                subtotal
            }
            None => subtotals.push_mut(Subtotal {
                gpu,
                team: row.team,
                currency,
                sums,
                inactive_by_phase: InactiveByPhase::default(),
            }),
        };

        let inactive_share = (amounts.inactive_seconds / row.amounts.inactive_seconds).min(1.0);
        for (phase, seconds) in &row.inactive_seconds_by_phase {
            subtotal.inactive_by_phase.add(phase, seconds * inactive_share);
        }
    }

    /// The part of a row that lies in the period. Its time is taken to be spread evenly, and its events
    /// to be at its end.
    fn selected_part(&self, row: &LedgerRow) -> Option<(TimeRange, Amounts)> {
        if self.filter.job.is_some() && self.filter.job != row.job_id {
            return None;
        }

        let since = self.filter.since.unwrap_or(UnixTime::MIN);
        let until = self.filter.until.unwrap_or(UnixTime::MAX);
        let range = TimeRange { start: row.started_at.max(since), end: row.ended_at.min(until) };
        let row_seconds = row.ended_at - row.started_at;
        let ends_within = since < row.ended_at && row.ended_at <= until;
        let share =
            if row_seconds > 0.0 { range.seconds() / row_seconds } else { ends_within.into() };

        let mut amounts = Amounts::default();
        amounts.add(&row.amounts, share);
        if !ends_within {
            amounts.near_oom_events = 0;
        }
        (share > 0.0).then_some((range, amounts))
    }

    fn add_to_timeline(&mut self, range: TimeRange, amounts: &Amounts) {
        self.period = Some(self.period.map_or(range, |period| period.joined(range)));
        self.is_daily |= range.seconds() > 2.0 * HOUR_SECONDS;

        self.by_hour.entry(range.middle().hour()).or_default().add(amounts, 1.0);
    }

    /// Returns the index of the row's currency, if the row has a price.
    fn register_price(&mut self, row: &LedgerRow) -> Option<usize> {
        if row.gpu_hour_price.is_none() {
            let model = row.model.as_deref().unwrap_or("GPUs of no known model");
            if !self.unpriced_models.contains(model) {
                self.unpriced_models.insert(model.into());
            }
            return None;
        }

        let existing = self.currencies.iter().position(|currency| currency.name == row.currency);
        let Some(index) = existing else {
            self.currencies
                .push(Currency { name: row.currency.clone(), last_used_at: row.ended_at });
            return Some(self.currencies.len() - 1);
        };
        let currency = &mut self.currencies[index];
        currency.last_used_at = currency.last_used_at.max(row.ended_at);
        Some(index)
    }

    /// Returns the index of the row's GPU.
    fn register_gpu(&mut self, row: &LedgerRow) -> usize {
        if let Some(&index) = self.gpu_index_by_uuid.get(&row.uuid) {
            return index;
        }

        let index = self.gpus.len();
        self.gpu_index_by_uuid.insert(row.uuid.clone(), index);
        self.gpus.push(ReportGpu {
            uuid: row.uuid.clone(),
            node: row.node.clone(),
            index: row.gpu,
            model: row.model.clone(),
        });
        index
    }

    /// Returns the index of the row's job, if it has one. The job's newest row names it.
    fn register_job(&mut self, row: &LedgerRow, range: TimeRange) -> Option<usize> {
        let index = self.find_or_add_job(row, range.start)?;
        let job = &mut self.jobs[index].job;
        job.started_at = job.started_at.min(range.start);
        if range.end >= job.ended_at {
            job.ended_at = range.end;
            job.name.clone_from(&row.job_name);
            job.team.clone_from(&row.team);
            job.pod_namespace.clone_from(&row.pod_namespace);
            job.idle_limit_seconds = row.idle_limit_seconds;
        }
        Some(index)
    }

    fn find_or_add_job(&mut self, row: &LedgerRow, started_at: UnixTime) -> Option<usize> {
        let scheduler = row.scheduler.as_ref()?;
        let id = row.job_id.as_ref()?;

        // A row from before uids were stored has one only where it has no name.
        let uid = row.uid.or_else(|| row.user.as_deref()?.parse().ok());
        if let Some(uid) = uid
            && let Some(name) = &row.user
            && !is_unnamed(name, uid)
        {
            self.user_name_by_uid.entry(uid).or_insert_with(|| name.clone());
        }

        let key = ScheduledId { scheduler: scheduler.clone(), id: id.clone() };
        let indices = self.job_indices.entry(key).or_default();
        for &index in indices.iter() {
            let tally = &mut self.jobs[index];
            if tally.job.user == row.user || (uid.is_some() && tally.uid == uid) {
                tally.uid = tally.uid.or(uid);
                return Some(index);
            }
        }

        let job = ReportJob {
            scheduler: scheduler.clone(),
            id: id.clone(),
            user: row.user.clone(),
            started_at,
            ..ReportJob::default()
        };
        let index = self.jobs.len();
        indices.push(index);
        // Most jobs have one GPU, and a growing list would reserve room for four.
        self.jobs.push(JobTally {
            job,
            uid,
            subtotals: Vec::with_capacity(1),
            findings: Vec::new(),
        });
        Some(index)
    }

    /// Gives a job whose user's name could not be looked up the name that other rows have for the uid.
    fn name_users(&mut self) {
        for JobTally { job, uid, .. } in &mut self.jobs {
            if let Some(uid) = *uid
                && let Some(user) = &mut job.user
                && is_unnamed(user, uid)
                && let Some(name) = self.user_name_by_uid.get(&uid)
            {
                user.clone_from(name);
            }
        }
    }

    pub fn finish(mut self, grouping: Grouping, low_utilization: f64) -> Report {
        self.name_users();
        let last_used_at = |index: usize| self.currencies[index].last_used_at;
        let newest_currency = (0..self.currencies.len())
            .max_by(|&left, &right| last_used_at(left).total_cmp(&last_used_at(right)));

        let mut grouper = RowGrouper {
            grouping,
            low_utilization,
            currency: newest_currency,
            gpus: &self.gpus,
            rows: Vec::new(),
            row_index_by_key: HashMap::new(),
            total: ReportRow::default(),
        };
        let mut jobs = Vec::with_capacity(self.jobs.len());
        for JobTally { mut job, subtotals, findings, .. } in self.jobs {
            job.findings = merge_findings(&findings);
            for subtotal in subtotals {
                if !job.gpus.contains(&subtotal.gpu) {
                    job.gpus.push(subtotal.gpu);
                }
                grouper.add_held(subtotal, &job, jobs.len());
            }
            jobs.push(job);
        }
        for subtotal in self.unheld {
            grouper.add_unheld(subtotal);
        }
        let RowGrouper { mut rows, total, .. } = grouper;
        sort_by_waste(&mut rows, &total);

        let currency = newest_currency.map(|index| self.currencies.remove(index).name);
        Report {
            grouping,
            rows,
            total,
            jobs,
            gpus: self.gpus,
            period: self.period,
            by_hour: self.by_hour,
            currency,
            other_currencies: self.currencies.into_iter().map(|currency| currency.name).collect(),
            unpriced_models: self.unpriced_models,
            jobs_ended: self.jobs_ended,
            is_daily: self.is_daily,
            remarks: Vec::new(),
        }
    }
}

impl JobTally {
    fn keep_newest_findings(&mut self, row: &LedgerRow, gpu: usize, gpus: &[ReportGpu]) {
        let candidate = NodeFindings { gpu, as_of: row.ended_at, findings: row.findings.clone() };
        match self.findings.iter_mut().find(|kept| gpus[kept.gpu].node == gpus[gpu].node) {
            Some(kept) if candidate.as_of > kept.as_of => *kept = candidate,
            Some(_) => {}
            None => self.findings.push(candidate),
        }
    }
}

/// One finding of each kind, with the hours at stake on all the nodes.
fn merge_findings(nodes: &[NodeFindings]) -> Vec<Finding> {
    let mut merged: Vec<Finding> = Vec::new();
    for finding in nodes.iter().flat_map(|node| node.findings.iter()) {
        match merged.iter_mut().find(|earlier| earlier.kind == finding.kind) {
            Some(earlier) => earlier.gpu_hours += finding.gpu_hours,
            None => merged.push(finding.clone()),
        }
    }
    merged
}

/// The worst comes first. Money ranks the rows only if all the time has a price.
fn sort_by_waste(rows: &mut [ReportRow], total: &ReportRow) {
    let is_all_priced = total.held.unpriced_seconds + total.unheld.unpriced_seconds == 0.0;
    rows.sort_by_cached_key(|row| {
        let waste_cost = row.waste_cost().filter(|_| is_all_priced).unwrap_or(0.0);
        let ranks = [waste_cost, row.waste_seconds(), row.held.amounts.seconds()];
        // The bits of positive numbers sort as the numbers do.
        Reverse(ranks.map(|rank| rank.abs().to_bits()))
    });
}

/// Adds subtotals to the rows of one grouping, and to the total.
struct RowGrouper<'a> {
    grouping: Grouping,
    low_utilization: f64,
    /// Costs in any other currency are left out.
    currency: Option<usize>,
    gpus: &'a [ReportGpu],
    rows: Vec<ReportRow>,
    row_index_by_key: HashMap<Option<String>, usize>,
    total: ReportRow,
}

impl RowGrouper<'_> {
    /// Call it with all of one job's subtotals before the next job's.
    fn add_held(&mut self, subtotal: Subtotal, job: &ReportJob, job_index: usize) {
        let sums = self.final_sums(&subtotal);
        self.total.held.add(&sums);
        add_phases(&mut self.total, &subtotal);

        let row = match self.grouping {
            Grouping::Job => self.job_row(job, job_index),
            Grouping::User => self.row_with_key(job.user.clone()),
            Grouping::Team => self.row_with_key(subtotal.team.clone()),
            Grouping::Gpu => self.gpu_row(subtotal.gpu),
        };
        row.held.add(&sums);
        add_phases(row, &subtotal);
        if row.jobs.last() != Some(&job_index) {
            row.jobs.push(job_index);
        }
    }

    fn add_unheld(&mut self, subtotal: Subtotal) {
        let sums = self.final_sums(&subtotal);
        self.total.unheld.add(&sums);
        add_phases(&mut self.total, &subtotal);

        if self.grouping == Grouping::Gpu {
            let row = self.gpu_row(subtotal.gpu);
            row.unheld.add(&sums);
            add_phases(row, &subtotal);
        }
    }

    fn final_sums(&self, subtotal: &Subtotal) -> UsageSums {
        let mut sums = subtotal.sums;
        sums.count_underuse(self.low_utilization);
        if subtotal.currency != self.currency {
            sums.drop_costs();
        }
        sums
    }

    /// Two jobs can have one id, so a job's row is found by the job's index.
    fn job_row(&mut self, job: &ReportJob, job_index: usize) -> &mut ReportRow {
        if job_index == self.rows.len() {
            self.rows.push(ReportRow { key: Some(job.id.clone()), ..ReportRow::default() });
        }
        &mut self.rows[job_index]
    }

    fn gpu_row(&mut self, gpu: usize) -> &mut ReportRow {
        let row = self.row_with_key(Some(self.gpus[gpu].uuid.clone()));
        row.gpu = Some(gpu);
        row
    }

    fn row_with_key(&mut self, key: Option<String>) -> &mut ReportRow {
        let index = *self.row_index_by_key.entry(key.clone()).or_insert(self.rows.len());
        if index == self.rows.len() {
            self.rows.push(ReportRow { key, ..ReportRow::default() });
        }
        &mut self.rows[index]
    }
}

fn add_phases(row: &mut ReportRow, subtotal: &Subtotal) {
    for (phase, seconds) in subtotal.inactive_by_phase.iter() {
        row.inactive_by_phase.add(phase, seconds);
    }
}
