//! Usage, waste and cost, summed from the ledger's rows, and the forms in which they are shown.

mod audit;
mod columns;
mod downtime;
mod future;
mod html;
mod log_line;
mod log_row;
mod merge;
mod phases;
mod runs;
mod summary;
mod tally;

use std::collections::{BTreeMap, BTreeSet};

use gpuwarden_model::finding::Finding;
use gpuwarden_model::ledger::{Amounts, add_known};

pub use self::audit::{Audit, Demand, GpuNow};
pub use self::future::FutureRows;
pub use self::html::html;
pub use self::merge::merge;
use self::phases::Phases;
pub use self::summary::Grid;
pub use self::tally::ReportBuilder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Grouping {
    Job,
    User,
    Team,
    Gpu,
}

/// Of jobs, or of the time that nobody held.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sums {
    pub amounts: Amounts,
    /// What jobs left unused of GPUs on which they averaged under `findings.low_utilization`.
    underused_seconds: f64,
    unpriced_seconds: f64,
    pub cost: Option<f64>,
    /// Of each of `WASTE`.
    waste_cost: [Option<f64>; 4],
}

const WASTE: [&str; 4] = ["unhealthy", "unallocated", "idle", "underused"];

impl Sums {
    fn add(&mut self, more: &Self) {
        self.amounts.add(&more.amounts, 1.0);
        self.underused_seconds += more.underused_seconds;
        self.unpriced_seconds += more.unpriced_seconds;
        add_known(&mut self.cost, more.cost);
        self.waste_cost
            .iter_mut()
            .zip(more.waste_cost)
            .for_each(|(sum, more)| add_known(sum, more));
    }

    /// In the order of `WASTE`.
    fn waste(&self) -> [f64; 4] {
        let Amounts { unhealthy_seconds, unallocated_seconds, idle_seconds, .. } = self.amounts;
        [unhealthy_seconds, unallocated_seconds, idle_seconds, self.underused_seconds]
    }
}

#[derive(Clone, Debug, Default)]
pub struct ReportJob {
    scheduler: String,
    pub id: String,
    name: Option<String>,
    user: Option<String>,
    team: Option<String>,
    pod_namespace: Option<String>,
    idle_limit_seconds: Option<f64>,
    started_at: f64,
    ended_at: f64,
    /// Places in `Report::gpus`.
    gpus: Vec<usize>,
    findings: Vec<Finding>,
}

#[derive(Clone, Debug)]
struct Gpu {
    uuid: String,
    node: String,
    index: u32,
    model: Option<String>,
}

/// One job, user, team or GPU.
#[derive(Clone, Debug, Default)]
pub struct ReportRow {
    /// `None` for the jobs that have no user.
    key: Option<String>,
    /// Places in `Report::jobs`.
    jobs: Vec<usize>,
    /// Its place in `Report::gpus`.
    gpu: Option<usize>,
    pub held: Sums,
    pub unheld: Sums,
    inactive_by_phase: Phases,
}

impl ReportRow {
    fn add(&mut self, more: &Self) {
        self.held.add(&more.held);
        self.unheld.add(&more.unheld);
    }

    fn waste_seconds(&self) -> f64 {
        self.held.waste().into_iter().chain(self.unheld.waste()).sum()
    }

    fn waste_cost(&self) -> Option<f64> {
        self.held
            .waste_cost
            .into_iter()
            .chain(self.unheld.waste_cost)
            .flatten()
            .reduce(|a, b| a + b)
    }
}

pub struct Report {
    by: Grouping,
    /// The worst waste first.
    pub rows: Vec<ReportRow>,
    pub total: ReportRow,
    pub jobs: Vec<ReportJob>,
    gpus: Vec<Gpu>,
    /// The first and the last time that the rows cover.
    period: Option<(f64, f64)>,
    /// By hours since 1970.
    hours: BTreeMap<i64, Amounts>,
    /// Whether some rows are of a whole day, as Prometheus's can be.
    is_daily: bool,
    /// What is to be said of the data.
    pub remarks: Vec<String>,
    /// That of the newest price.
    currency: Option<String>,
    other_currencies: BTreeSet<String>,
    unpriced_models: BTreeSet<String>,
    jobs_ended: usize,
}

impl Report {
    /// What the figures leave out.
    pub fn cautions(&self) -> Vec<String> {
        let list =
            |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(", ");
        let unpriced = (!self.unpriced_models.is_empty()).then(|| {
            format!("No price in cost.gpu_hour, so only hours: {}.", list(&self.unpriced_models))
        });
        let others = (!self.other_currencies.is_empty()).then(|| {
            format!("Earlier prices in {} are left out of the costs.", list(&self.other_currencies))
        });
        self.remarks.iter().cloned().chain(unpriced).chain(others).collect()
    }
}
