//! The questions that a budget's owner asks, each answered in a line or two, or said to be beyond the data.

use std::collections::BTreeMap;

use gpuwarden_model::format::{hours, percent, span};
use gpuwarden_model::job::UNTAGGED;

use super::summary::money;
use super::{Report, ReportRow};

const POWER_DOWN_SECONDS: f64 = 48.0 * 3_600.0;

/// So that it fits on one screen.
const MAX_NAMED: usize = 3;

#[derive(Default)]
pub struct GpuNow {
    pub node: String,
    pub index: u32,
    pub idle: Option<bool>,
    pub allocated: Option<bool>,
    pub inactive_seconds: Option<f64>,
    /// By the agent that is running now.
    pub watched_seconds: f64,
}

/// In GPUs held.
pub struct Demand {
    pub peak: f64,
    pub mean: f64,
    /// A peak shorter than this, in seconds, may be missed.
    pub grain: f64,
}

pub struct Audit {
    /// These are by team.
    pub whole: Report,
    pub halves: [Report; 2],
    /// Or why they are not known.
    pub gpus: Result<Vec<GpuNow>, String>,
    /// With none, it is taken from the ledger's hours.
    pub demand: Option<Demand>,
}

type Answer = Result<String, String>;

fn some_of(names: impl Iterator<Item = String>) -> String {
    let names: Vec<_> = names.collect();
    let more = names.len().saturating_sub(MAX_NAMED);
    names[..names.len() - more].join(", ")
        + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

fn seconds(row: &ReportRow) -> f64 {
    row.held.amounts.seconds() + row.unheld.amounts.seconds()
}

fn known_seconds(row: &ReportRow) -> Option<f64> {
    Some(seconds(row) - row.held.amounts.unknown_seconds - row.unheld.amounts.unknown_seconds)
        .filter(|&own| own > 0.0)
}

fn waste_ratio(report: &Report) -> Option<f64> {
    Some((report.total.waste_seconds() / known_seconds(&report.total)?).min(1.0))
}

impl Audit {
    pub fn answers(&self) -> [(&'static str, String); 8] {
        [
            ("Utilization", self.utilization()),
            ("Waste", self.waste()),
            ("Idle now", self.idle_now()),
            ("Idle 48 h", self.idle_nodes()),
            ("Demand", self.demand()),
            ("Oversized", self.oversized()),
            ("Untagged", self.untagged()),
            ("Top costs", self.costs()),
        ]
        .map(|(question, answer)| {
            (question, answer.unwrap_or_else(|why| format!("Cannot tell: {why}")))
        })
    }

    fn held(&self) -> Result<f64, String> {
        Some(self.whole.total.held.amounts.seconds())
            .filter(|&own| own > 0.0)
            .ok_or("no job has held a GPU in that time".into())
    }

    fn utilization(&self) -> Answer {
        let (total, unread) = (&self.whole.total, "no GPU's utilization was read");
        let (all, held) = (known_seconds(total).ok_or(unread)?, &total.held.amounts);
        let Some(in_jobs) =
            Some(held.active_seconds + held.inactive_seconds).filter(|&own| own > 0.0)
        else {
            return Ok("0%, since no job is known to have held a GPU".into());
        };
        let [of_all, of_held] = [all, in_jobs]
            .map(|own| held.busy_seconds.map(|busy| percent((busy / own).min(1.0))).ok_or(unread));
        Ok(format!("{} on average, and {} while held", of_all?, of_held?))
    }

    fn waste(&self) -> Answer {
        let ratio = waste_ratio(&self.whole).ok_or("nothing is known of that time")?;
        let all = known_seconds(&self.whole.total).unwrap_or_default();
        let classes = self.whole.classes().into_iter().take(4).filter(|own| own.1 > 0.0);
        let classes =
            Vec::from_iter(classes.map(|(name, own, _)| format!("{name} {}", percent(own / all))))
                .join(", ");
        let trend = match self.halves.each_ref().map(waste_ratio) {
            [Some(before), Some(after)] => {
                let way = [(after > before + 0.01, "Rising"), (after < before - 0.01, "Falling")]
                    .into_iter()
                    .find(|own| own.0);
                format!(
                    "{}: {} in the first half of the period, and {} in the second",
                    way.map_or("Steady", |own| own.1),
                    percent(before),
                    percent(after)
                )
            }
            _ => "No trend, since there is no data of each half of the period".into(),
        };
        let cost = self.whole.total.waste_cost().zip(self.whole.currency.as_ref());
        let cost =
            cost.map(|(own, unit)| format!(", or {} {unit}", money(Some(own)))).unwrap_or_default();
        let lines = [format!("{} of the time{cost}", percent(ratio)), classes, trend];
        Ok(Vec::from_iter(lines.into_iter().filter(|own| !own.is_empty())).join("\n"))
    }

    fn gpus(&self) -> Result<&[GpuNow], String> {
        Some(&self.gpus.as_ref()?[..])
            .filter(|own| !own.is_empty())
            .ok_or("no GPU reports now".into())
    }

    fn idle_now(&self) -> Answer {
        let gpus = self.gpus()?;
        let mut idle: Vec<_> = gpus.iter().filter(|own| own.idle == Some(true)).collect();
        idle.sort_by_key(|own| {
            (
                own.allocated != Some(true),
                std::cmp::Reverse(own.inactive_seconds.map(|own| own as u64)),
            )
        });
        let (held, unknown) = (
            idle.iter().filter(|own| own.allocated == Some(true)).count(),
            gpus.iter().filter(|own| own.idle.is_none()).count(),
        );
        let name = |own: &&GpuNow| {
            format!(
                "{} GPU {}{}",
                own.node,
                own.index,
                if own.allocated == Some(true) { " (held)" } else { "" }
            )
        };
        let unknown =
            if unknown > 0 { format!(". {unknown} cannot be judged") } else { String::new() };
        Ok(format!(
            "{} of {} GPUs, of which jobs hold {held}{unknown}\n{}",
            idle.len(),
            gpus.len(),
            some_of(idle.iter().map(name))
        ))
    }

    fn idle_nodes(&self) -> Answer {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        self.gpus()?.iter().for_each(|gpu| nodes.entry(&gpu.node).or_default().push(gpu));
        // `None` if it may have been.
        let has_rested = |gpu: &GpuNow| match (gpu.allocated, gpu.inactive_seconds) {
            (Some(true), _) => Some(false),
            // Its clock began with the agent, and not with the end of some work.
            (_, Some(own)) if own < POWER_DOWN_SECONDS => {
                (own < 0.9 * gpu.watched_seconds - 5.0 || own == 0.0).then_some(false)
            }
            (allocated, own) => allocated.and(own).map(|_| true),
        };
        let any = |gpus: &[&GpuNow], verdict| gpus.iter().any(|own| has_rested(own) == verdict);
        nodes.retain(|_, gpus| !any(gpus, Some(false)));
        let (unknown, idle): (Vec<_>, Vec<_>) =
            nodes.into_iter().partition(|(_, gpus)| any(gpus, None));
        let verdict = match idle.len() {
            0 => "No node is known to have been free and inactive for that long".into(),
            count => format!(
                "{count} could be powered down: {}",
                some_of(idle.iter().map(|own| own.0.clone()))
            ),
        };
        Ok(match unknown.len() {
            0 => verdict,
            count => format!(
                "{verdict}\nCannot tell of {count}, unreadable or not watched for that long"
            ),
        })
    }

    fn demand(&self) -> Answer {
        let Report { hours, period, .. } = &self.whole;
        let by_hour = || {
            let (start, end) = (*period)?;
            let length =
                |hour: i64| end.min((hour + 1) as f64 * 3_600.0) - start.max(hour as f64 * 3_600.0);
            let held = hours
                .iter()
                .map(|(&hour, own)| (own.active_seconds + own.inactive_seconds, length(hour)));
            let held = Vec::from_iter(held.filter(|own| own.1 >= 1.0));
            let peak = held.iter().map(|own| own.0 / own.1).reduce(f64::max)?;
            let sum = held.iter().fold((0.0, 0.0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
            Some(Demand { peak, mean: sum.0 / sum.1, grain: 3_600.0 })
        };
        let by_hour = by_hour();
        let Demand { peak, mean, grain } =
            self.demand.as_ref().or(by_hour.as_ref()).ok_or("nothing is known of that time")?;
        Ok(format!(
            "{peak:.1} GPUs held at the peak and {mean:.1} on average, in steps of {}",
            span(*grain)
        ))
    }

    fn oversized(&self) -> Answer {
        self.held()?;
        let mut by_profile = BTreeMap::<_, (usize, f64)>::new();
        for own in self
            .whole
            .jobs
            .iter()
            .flat_map(|job| &job.findings)
            .filter(|own| own.kind == "oversized")
        {
            let (jobs, gpu_hours) = by_profile.entry(own.profile.as_deref()).or_default();
            (*jobs, *gpu_hours) = (*jobs + 1, *gpu_hours + own.gpu_hours);
        }
        let mut all: Vec<_> = by_profile.into_iter().collect();
        all.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
        let (jobs, stake) =
            all.iter().fold((0, 0.0), |sum, (_, own)| (sum.0 + own.0, sum.1 + own.1));
        let fits = all.iter().map(|(profile, (jobs, _))| {
            format!("{jobs} would fit {}", profile.unwrap_or("a smaller or shared GPU"))
        });
        Ok(match jobs {
            0 => "No job".into(),
            _ => format!(
                "Jobs: {jobs}, with {} GPU-hours at stake\n{}",
                hours(stake * 3_600.0),
                some_of(fits)
            ),
        })
    }

    fn untagged(&self) -> Answer {
        let untagged = self.whole.rows.iter().find(|row| row.key.as_deref() == Some(UNTAGGED));
        Ok(format!(
            "{} of the held time has no team",
            percent(untagged.map_or(0.0, seconds) / self.held()?)
        ))
    }

    fn costs(&self) -> Answer {
        self.held()?;
        let Report { rows, total, currency, .. } = &self.whole;
        let unit = currency.as_ref().filter(|_| total.held.unpriced_seconds == 0.0);
        let weight =
            |row: &ReportRow| row.held.cost.filter(|_| unit.is_some()).unwrap_or(seconds(row));
        let mut rows: Vec<_> = rows.iter().collect();
        rows.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
        let whole = rows.iter().map(|row| weight(row)).sum::<f64>().max(f64::MIN_POSITIVE);
        let line = |row: &&ReportRow| {
            let amount = unit.map_or(format!("{} GPU-hours", hours(seconds(row))), |unit| {
                format!("{} {unit}", money(row.held.cost))
            });
            let [share, wasted] = [weight(row) / whole, row.waste_seconds() / seconds(row)]
                .map(|own| percent(own.min(1.0)));
            format!(
                "{}: {amount}, {share} of all, of which {wasted} is waste",
                row.key.as_deref().unwrap_or(UNTAGGED)
            )
        };
        Ok(Vec::from_iter(rows.iter().take(MAX_NAMED).map(line)).join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Grouping, ReportBuilder};

    #[test]
    fn a_node_is_named_only_when_every_gpu_is_known_to_have_been_free_for_two_days() {
        let (free, held) = (Some(false), Some(true));
        let gpus = [
            ("dark", free, Some(50.0), 99.0),
            ("dark", free, None, 99.0),
            ("held", free, Some(50.0), 99.0),
            ("held", held, Some(50.0), 99.0),
            ("new", free, Some(9.0), 9.0),
            ("restarted", free, Some(49.0), 1.0),
            ("used", free, Some(47.0), 99.0),
            ("unasked", None, Some(50.0), 99.0),
        ];
        let gpus =
            gpus.map(|(node, allocated, inactive, watched): (&str, _, Option<f64>, f64)| GpuNow {
                node: node.into(),
                allocated,
                inactive_seconds: inactive.map(|own| own * 3_600.0),
                watched_seconds: watched * 3_600.0,
                ..GpuNow::default()
            });
        let empty = || ReportBuilder::default().finish(Grouping::Team, 0.3);
        let audit = Audit {
            whole: empty(),
            halves: [empty(), empty()],
            gpus: Ok(gpus.into()),
            demand: None,
        };
        let answers = audit.answers().map(|own| own.1);
        assert_eq!(
            answers[3],
            "1 could be powered down: restarted\nCannot tell of 3, unreadable or not watched for that long"
        );
        assert_eq!(answers.iter().filter(|own| own.starts_with("Cannot tell: ")).count(), 6);
    }
}
