//! A report in words and rounded figures, for the terminal and for the page.

use std::collections::BTreeMap;

use gpuwarden_model::format::{gibibytes, hours, percent, span, time};

use super::{Grouping, Report, ReportRow, WASTE};

/// A table whose first `labels` columns are text, and whose others are figures.
pub struct Grid {
    pub labels: usize,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

pub(super) fn money(amount: Option<f64>) -> String {
    or_dash(amount.map(|own| format!("{own:.2}")))
}

impl Report {
    pub fn title(&self) -> String {
        match self.period {
            Some((start, end)) => format!("GPU use from {} to {}", time(start), time(end)),
            None => "The ledger has nothing of that time".into(),
        }
    }

    /// The four classes of waste and the rest, which add up to all the time. Each with its cost.
    pub(super) fn classes(&self) -> Vec<(&'static str, f64, Option<f64>)> {
        let mut all = self.total.held;
        all.add(&self.total.unheld);
        let (waste, amounts) = (all.waste(), all.amounts);
        let used = amounts.seconds() - amounts.unknown_seconds - waste.iter().sum::<f64>();
        let rest = [("used", used.max(0.0), None), ("unknown", amounts.unknown_seconds, None)];
        (0..4)
            .map(|class| (WASTE[class], waste[class], all.waste_cost[class]))
            .chain(rest)
            .collect()
    }

    /// With the columns of costs, if anything has a price.
    fn grid(
        &self,
        labels: &[&str],
        figures: &[&str],
        costs: &[&str],
        mut rows: Vec<Vec<String>>,
    ) -> Grid {
        let costs = self
            .currency
            .iter()
            .flat_map(|unit| costs.iter().map(move |own| format!("{own} {unit}")));
        let header: Vec<_> =
            labels.iter().chain(figures).map(|own| own.to_string()).chain(costs).collect();
        rows.iter_mut().for_each(|row| row.truncate(header.len()));
        Grid { labels: labels.len(), header, rows }
    }

    pub fn class_grid(&self) -> Grid {
        let classes = self.classes();
        let sum = |count| classes[..count].iter().map(|own| own.1).sum::<f64>();
        let ReportRow { held, unheld, .. } = &self.total;
        let cost = [held.cost, unheld.cost].into_iter().flatten().reduce(|a, b| a + b);
        let lines = [
            &classes[..4],
            &[("all waste", sum(4), self.total.waste_cost())],
            &classes[4..],
            &[("total", sum(6), cost)],
        ]
        .concat();
        let row = |(name, seconds, cost): (&str, f64, _)| {
            vec![
                name.into(),
                hours(seconds),
                percent(seconds / sum(6).max(f64::MIN_POSITIVE)),
                money(cost),
            ]
        };
        self.grid(
            &["TIME"],
            &["GPU-HOURS", "SHARE"],
            &["COST"],
            lines.into_iter().map(row).collect(),
        )
    }

    /// The `top` phases with the most inactive time, and the rest of it.
    pub fn phase_grid(&self, top: usize) -> Option<Grid> {
        let mut phases: Vec<_> =
            self.total.inactive_by_phase.iter().map(|(name, &own)| (&**name, own)).collect();
        phases.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (whole, rest) = (
            self.total.held.amounts.inactive_seconds,
            if phases.len() > top { "(others)" } else { "(unmarked)" },
        );
        phases.truncate(top);
        phases.push((rest, whole - phases.iter().map(|own| own.1).sum::<f64>()));
        let row = |&(name, seconds): &(&str, f64)| {
            vec![name.into(), hours(seconds), percent((seconds / whole).max(0.0))]
        };
        (phases.len() > 1 && whole > 0.0).then(|| {
            self.grid(&["PHASE"], &["INACTIVE H", "SHARE"], &[], phases.iter().map(row).collect())
        })
    }

    pub(super) fn labels(&self, row: &ReportRow) -> Vec<String> {
        let mut labels = vec![row.key.clone()];
        if let Some(gpu) = row.gpu.map(|place| &self.gpus[place]) {
            labels = vec![Some(format!("{} GPU {}", gpu.node, gpu.index)), row.key.clone()];
        } else if self.by == Grouping::Job {
            let job = &self.jobs[row.jobs[0]];
            labels.extend([&job.name, &job.user, &job.team].map(Clone::clone));
        }
        labels.into_iter().map(or_dash).collect()
    }

    /// The first `top` rows, the others as one, and their total.
    pub fn row_grid(&self, top: usize) -> Grid {
        let names: &[_] = match self.by {
            Grouping::Job => &["JOB", "NAME", "USER", "TEAM"],
            Grouping::User => &["USER"],
            Grouping::Team => &["TEAM"],
            Grouping::Gpu => &["GPU", "UUID"],
        };
        let is_gpu = self.by == Grouping::Gpu;
        let line = |mut cells: Vec<String>, row: &ReportRow| {
            let (held, unheld) = (&row.held.amounts, &row.unheld.amounts);
            let known = Some(held.active_seconds + held.inactive_seconds).filter(|&own| own > 0.0);
            cells.resize(names.len(), String::new());
            cells
                .extend([held.seconds(), held.idle_seconds, row.held.underused_seconds].map(hours));
            cells.extend(
                [unheld.unallocated_seconds, unheld.unhealthy_seconds]
                    .map(hours)
                    .into_iter()
                    .filter(|_| is_gpu),
            );
            cells.extend([
                or_dash(
                    held.busy_seconds
                        .zip(known)
                        .map(|(busy, known)| percent((busy / known).min(1.0))),
                ),
                or_dash(held.peak_memory_bytes.map(gibibytes)),
                or_dash(held.energy_joules.map(|joules| format!("{:.2}", joules / 3.6e6))),
                money(row.held.cost),
                money(row.waste_cost()),
            ]);
            cells
        };
        let sum = |name: String, rows: &[ReportRow]| {
            let mut sum = ReportRow::default();
            rows.iter().for_each(|row| sum.add(row));
            line(vec![name], &sum)
        };
        let (shown, rest) = self.rows.split_at(top.min(self.rows.len()));
        let mut rows: Vec<_> = shown.iter().map(|row| line(self.labels(row), row)).collect();
        rows.extend((!rest.is_empty()).then(|| sum(format!("{} more", rest.len()), rest)));
        rows.extend((self.rows.len() > 1).then(|| sum("total".into(), &self.rows)));
        let unheld: &[_] = if is_gpu { &["UNALLOCATED H", "UNHEALTHY H"] } else { &[] };
        let figures =
            [&["HELD H", "IDLE H", "UNDERUSED H"], unheld, &["UTIL", "PEAK MEMORY", "KWH"]]
                .concat();
        self.grid(names, &figures, &["COST", "WASTE"], rows)
    }

    /// Those with the most at stake, each as its job and kind, its evidence and its fix.
    pub fn findings(&self, top: usize) -> Vec<[String; 3]> {
        let mut all: Vec<_> = self
            .jobs
            .iter()
            .flat_map(|job| job.findings.iter().map(move |own| (job, own)))
            .collect();
        all.sort_by(|a, b| b.1.gpu_hours.total_cmp(&a.1.gpu_hours));
        let word = |&(job, finding): &(&super::ReportJob, &gpuwarden_model::finding::Finding)| {
            let names: Vec<_> = [&job.name, &job.user]
                .into_iter()
                .flatten()
                .map(|own| format!(" {own},"))
                .collect();
            let stake = hours(finding.gpu_hours * 3_600.0);
            [
                format!(
                    "{}: job {},{} {stake} GPU-hours at stake",
                    finding.kind,
                    job.id,
                    names.concat()
                ),
                finding.evidence.clone(),
                finding.fix.clone(),
            ]
        };
        all.iter().take(top).map(word).collect()
    }

    /// What the reaper has done, which limits jobs have chosen, and what the figures leave out.
    pub fn notes(&self) -> Vec<String> {
        let mut limits = BTreeMap::<_, usize>::new();
        for seconds in self.jobs.iter().filter_map(|job| job.idle_limit_seconds) {
            *limits.entry(seconds as u64).or_default() += 1;
        }
        let limits: Vec<_> = limits
            .iter()
            .map(|(&limit, jobs)| format!("{} ({jobs})", span(limit as f64)))
            .collect();
        let recovered = hours(self.total.held.amounts.recovered_seconds);
        let ended = (self.jobs_ended > 0).then(|| {
            format!(
                "Idle jobs ended: {}, which recovered up to {recovered} GPU-hours.",
                self.jobs_ended
            )
        });
        let chosen = (!limits.is_empty())
            .then(|| format!("Idle limits chosen, and by how many jobs: {}.", limits.join(", ")));
        ended.into_iter().chain(chosen).chain(self.cautions()).collect()
    }
}
