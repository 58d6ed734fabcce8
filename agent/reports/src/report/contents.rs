//! What a finished report holds.

use std::collections::{BTreeMap, BTreeSet};

use gpuwarden_model::finding::Finding;
use gpuwarden_model::ledger::Amounts;
use gpuwarden_model::time::UnixTime;
use strum::{EnumString, IntoEnumIterator, VariantNames};

use super::phases::InactiveByPhase;
use super::sums::{UsageSums, WasteClass};
use crate::time_range::TimeRange;

/// What a report has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Grouping {
    Job,
    User,
    Team,
    Gpu,
}

#[derive(Clone, Debug, Default)]
pub struct ReportJob {
    pub(super) scheduler: String,
    pub id: String,
    pub(super) name: Option<String>,
    pub(super) user: Option<String>,
    pub(super) team: Option<String>,
    pub(super) pod_namespace: Option<String>,
    pub(super) idle_limit_seconds: Option<f64>,
    pub(super) started_at: UnixTime,
    pub(super) ended_at: UnixTime,
    /// Indices into `Report::gpus`.
    pub(super) gpus: Vec<usize>,
    pub(crate) findings: Vec<Finding>,
}

#[derive(Clone, Debug)]
pub(super) struct ReportGpu {
    pub(super) uuid: String,
    pub(super) node: String,
    pub(super) index: u32,
    pub(super) model: Option<String>,
}

/// One job, user, team or GPU.
#[derive(Clone, Debug, Default)]
pub struct ReportRow {
    /// `None` for the jobs that have no user.
    pub(crate) key: Option<String>,
    /// Indices into `Report::jobs`.
    pub(super) jobs: Vec<usize>,
    /// An index into `Report::gpus`, in a report by GPU.
    pub(super) gpu: Option<usize>,
    /// The time that jobs held.
    pub held: UsageSums,
    /// The time that nobody held.
    pub unheld: UsageSums,
    pub(super) inactive_by_phase: InactiveByPhase,
}

impl ReportRow {
    /// Whether held or not.
    pub fn seconds(&self) -> f64 {
        self.held.amounts.seconds() + self.unheld.amounts.seconds()
    }

    pub(crate) fn waste_seconds(&self) -> f64 {
        let held = WasteClass::iter().map(|class| self.held.waste_seconds(class));
        let unheld = WasteClass::iter().map(|class| self.unheld.waste_seconds(class));
        held.chain(unheld).sum()
    }

    pub(crate) fn waste_cost(&self) -> Option<f64> {
        let held = WasteClass::iter().filter_map(|class| self.held.waste_cost(class));
        let unheld = WasteClass::iter().filter_map(|class| self.unheld.waste_cost(class));
        held.chain(unheld).reduce(|sum, cost| sum + cost)
    }
}

pub struct Report {
    pub(super) grouping: Grouping,
    /// The worst waste comes first.
    pub rows: Vec<ReportRow>,
    pub total: ReportRow,
    pub jobs: Vec<ReportJob>,
    pub(super) gpus: Vec<ReportGpu>,
    /// From the first to the last time that the ledger's rows cover.
    pub(crate) period: Option<TimeRange>,
    /// The key counts hours since 1970.
    pub(crate) by_hour: BTreeMap<i64, Amounts>,
    /// Whether some rows are of a whole day, as Prometheus's can be.
    pub(super) is_daily: bool,
    /// What the reader should know about the source of the data.
    pub remarks: Vec<String>,
    /// The currency of the newest price.
    pub(crate) currency: Option<String>,
    pub(super) other_currencies: BTreeSet<String>,
    pub(super) unpriced_models: BTreeSet<String>,
    /// How many jobs the reaper ended.
    pub(super) jobs_ended: usize,
}

impl Report {
    /// The job of a row, in a report by job.
    pub(super) fn job_of(&self, row: &ReportRow) -> &ReportJob {
        &self.jobs[row.jobs[0]]
    }

    /// What the figures leave out.
    pub fn cautions(&self) -> Vec<String> {
        let mut cautions = self.remarks.clone();
        if !self.unpriced_models.is_empty() {
            let models = comma_separated(&self.unpriced_models);
            cautions.push(format!("No price in cost.gpu_hour, so only hours: {models}."));
        }
        if !self.other_currencies.is_empty() {
            let currencies = comma_separated(&self.other_currencies);
            cautions.push(format!("Earlier prices in {currencies} are left out of the costs."));
        }
        cautions
    }
}

fn comma_separated(names: &BTreeSet<String>) -> String {
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    names.join(", ")
}
