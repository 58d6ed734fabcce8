//! One agent's series in one period, as rows of a ledger.

use std::collections::{BTreeMap, BTreeSet};

use gpuwarden_model::finding::Finding;
use gpuwarden_model::job::SchedulerKind;
use gpuwarden_model::ledger::{Amounts, LedgerRow, add_known, add_to_phase};

use super::counters::Target;
use super::{Labels, Series, label};

pub(super) const COUNTERS: [&str; 13] = [
    "gpu_state_seconds_total",
    "gpu_job_seconds_total",
    "gpu_job_idle_seconds_total",
    "gpu_job_busy_seconds_total",
    "gpu_job_energy_joules_total",
    "gpu_job_cost_total",
    "gpu_job_near_oom_total",
    "gpu_job_phase_inactive_seconds_total",
    "gpu_team_seconds_total",
    "gpu_team_idle_seconds_total",
    "gpu_team_busy_seconds_total",
    "gpu_team_energy_joules_total",
    "gpu_team_cost_total",
];

pub(super) const GAUGES: [(&str, &str); 6] = [
    ("max_over_time", "gpu_info"),
    ("avg_over_time", "gpu_hourly_price"),
    ("max_over_time", "gpu_job_info"),
    ("max_over_time", "gpu_job_memory_used_bytes"),
    ("max_over_time", "gpu_job_idle_limit_seconds"),
    ("max_over_time", "gpu_job_finding_stake_seconds"),
];

/// Less than this between a team and its jobs is rounding.
const LEAST_SECONDS: f64 = 0.01;

/// Of a GPU, a job or a team.
#[derive(Clone, Default)]
struct Account {
    entry: LedgerRow,
    cost: Option<f64>,
    /// A job's, by UUID.
    gpus: BTreeSet<String>,
}

impl Account {
    fn count(&mut self, name: &str, labels: &Labels, gain: f64) {
        let LedgerRow { amounts, inactive_seconds_by_phase: phases, .. } = &mut self.entry;
        match (name, label(labels, "state")) {
            ("seconds_total", Some("active")) => amounts.active_seconds += gain,
            ("seconds_total", Some("inactive")) => amounts.inactive_seconds += gain,
            ("seconds_total", Some("unallocated")) => amounts.unallocated_seconds += gain,
            ("seconds_total", Some("unhealthy")) => amounts.unhealthy_seconds += gain,
            ("seconds_total", _) => amounts.unknown_seconds += gain,
            ("idle_seconds_total", _) => amounts.idle_seconds += gain,
            ("busy_seconds_total", _) => add_known(&mut amounts.busy_seconds, Some(gain)),
            ("energy_joules_total", _) => add_known(&mut amounts.energy_joules, Some(gain)),
            ("cost_total", _) => add_known(&mut self.cost, Some(gain)),
            ("near_oom_total", _) => amounts.near_oom_events += gain as u32,
            _ => add_to_phase(phases, label(labels, "phase").unwrap_or_default(), gain),
        }
    }

    fn note(&mut self, gauge: &Series, value: f64) {
        let (entry, text) = (&mut self.entry, |name| gauge.label(name).map(String::from));
        match gauge.label("term").unwrap_or_default() {
            "gpu_info" => {
                (entry.model, entry.gpu) = (
                    text("model"),
                    gauge.label("gpu").and_then(|own| own.parse().ok()).unwrap_or(0),
                )
            }
            "gpu_hourly_price" => entry.gpu_hour_price = Some(value),
            "gpu_job_info" => {
                self.gpus.extend(text("uuid"));
                entry.job_name = text("job_name").or(text("pod_name")).or(entry.job_name.take());
                entry.pod_namespace = text("pod_namespace").or(entry.pod_namespace.take());
            }
            "gpu_job_memory_used_bytes" => {
                entry.amounts.peak_memory_bytes =
                    Some(value.max(entry.amounts.peak_memory_bytes.unwrap_or(0.0)))
            }
            "gpu_job_idle_limit_seconds" => entry.idle_limit_seconds = Some(value),
            _ => {
                let (kind, profile) = (text("kind").unwrap_or_default(), text("profile"));
                let elsewhere = format!(
                    "see `gpuwarden report --job {}` there",
                    entry.job_id.as_deref().unwrap_or_default()
                );
                let fix = profile
                    .as_ref()
                    .map_or(elsewhere, |own| format!("it fits a {own} MIG instance"));
                let finding = Finding {
                    kind,
                    evidence: format!("raised on {}", gauge.node()),
                    fix,
                    gpu_hours: value / 3_600.0,
                    profile,
                };
                let mut all = Vec::from_iter(entry.findings.iter().cloned().chain([finding]));
                all.sort_by(|a, b| a.kind.cmp(&b.kind).then(b.gpu_hours.total_cmp(&a.gpu_hours)));
                all.dedup_by(|a, b| a.kind == b.kind);
                entry.findings = all.into();
            }
        }
    }

    fn add(&mut self, more: &Self, share: f64) {
        self.entry.amounts.add(&more.entry.amounts, share);
        add_known(&mut self.cost, more.cost.map(|own| share * own));
    }
}

/// What teams have beyond their jobs: work with no owner, and jobs that came and went while nothing scraped.
fn remainders(mut teams: BTreeMap<String, Account>, jobs: &[Account]) -> Vec<Account> {
    let seconds = |own: &Account| own.entry.amounts.seconds();
    let left = teams.values().map(seconds).sum::<f64>() - jobs.iter().map(seconds).sum::<f64>();
    for job in jobs {
        teams
            .get_mut(job.entry.team.as_deref().unwrap_or_default())
            .into_iter()
            .for_each(|team| team.add(job, -1.0));
    }
    // A job's first seconds can be with another team than the job itself.
    teams.retain(|_, own| left > LEAST_SECONDS && seconds(own) > 0.0);
    let share = left / teams.values().map(seconds).sum::<f64>();
    let remainder = |(team, whole): (String, Account)| {
        let mut own = Account::default();
        own.add(&whole, share);
        let LedgerRow { scheduler, job_id, team: name, amounts, .. } = &mut own.entry;
        (*scheduler, *job_id, *name) =
            (Some(SchedulerKind::None.as_str().into()), Some("unknown".into()), Some(team));
        (amounts.peak_memory_bytes, amounts.near_oom_events) = (None, 0);
        own
    };
    teams.into_iter().map(remainder).collect()
}

pub(super) fn of<'a>(
    target: &Target,
    (started_at, ended_at): (f64, f64),
    gains: impl Iterator<Item = &'a (Labels, f64)>,
    gauges: impl Iterator<Item = &'a Series>,
) -> Vec<LedgerRow> {
    let [mut gpus, mut jobs, mut teams] = [(); 3].map(|()| BTreeMap::<String, Account>::new());
    let job_key = |labels| {
        ["scheduler", "job_id"].map(|name| label(labels, name).unwrap_or_default()).join("/")
    };
    let mut currency = String::new();
    for (labels, gain) in gains {
        let (name, text) = (label(labels, "__name__").unwrap_or_default(), |name| {
            label(labels, name).map(String::from)
        });
        currency = text("currency").unwrap_or(currency);
        if let Some(name) = name.strip_prefix("gpu_job_") {
            let job = jobs.entry(job_key(labels)).or_default();
            let entry = &mut job.entry;
            // Only this one always has the latest of the job's labels.
            if entry.job_id.is_none() || (name == "seconds_total" && *gain > 0.0) {
                [entry.scheduler, entry.job_id, entry.user, entry.team] =
                    ["scheduler", "job_id", "user", "team"].map(text);
            }
            job.count(name, labels, *gain);
        } else if let Some(name) = name.strip_prefix("gpu_team_") {
            teams.entry(text("team").unwrap_or_default()).or_default().count(name, labels, *gain);
        } else {
            gpus.entry(text("uuid").unwrap_or_default()).or_default().count(
                "seconds_total",
                labels,
                *gain,
            );
        }
    }
    for (gauge, value) in gauges.filter_map(|own| Some((own, own.number()?))) {
        currency = gauge.label("currency").map_or(currency, String::from);
        let account = match gauge.label("job_id") {
            Some(_) => jobs.get_mut(&job_key(&gauge.metric)),
            None => gpus.get_mut(gauge.label("uuid").unwrap_or_default()),
        };
        account.into_iter().for_each(|own| own.note(gauge, value));
    }
    let mut jobs: Vec<_> =
        jobs.into_values().filter(|own| own.entry.amounts.seconds() > 0.0).collect();
    jobs.extend(remainders(teams, &jobs));

    let node = target.node();
    let place = |uuid: &str, entry: LedgerRow| {
        let (gpu, model) =
            gpus.get(uuid).map(|own| (own.entry.gpu, own.entry.model.clone())).unwrap_or_default();
        LedgerRow {
            node: node.into(),
            started_at,
            ended_at,
            uuid: uuid.into(),
            gpu,
            model,
            currency: currency.clone(),
            ..entry
        }
    };
    let mut entries = Vec::new();
    // The counters are of all its GPUs on the node, so each is given an equal part.
    for Account { entry, cost, gpus: own } in &jobs {
        let uuids: Vec<_> =
            if own.is_empty() { gpus.keys().take(1).collect() } else { own.iter().collect() };
        let gpu_hour_price = cost.map(|cost| cost * 3_600.0 / entry.amounts.seconds());
        for (order, uuid) in uuids.iter().enumerate() {
            let (mut part, share) = (entry.with(Amounts::default()), 1.0 / uuids.len() as f64);
            part.amounts.add(&entry.amounts, share);
            part.amounts.near_oom_events *= u32::from(order == 0);
            part.inactive_seconds_by_phase.extend(
                entry
                    .inactive_seconds_by_phase
                    .iter()
                    .map(|(name, own)| (name.clone(), own * share)),
            );
            entries.push(place(uuid, LedgerRow { gpu_hour_price, ..part }));
        }
    }
    // A GPU's unknown time includes its jobs'.
    let unknown = |own: &Account| own.entry.amounts.unknown_seconds;
    let unheld =
        1.0 - jobs.iter().map(unknown).sum::<f64>() / gpus.values().map(unknown).sum::<f64>();
    entries.extend(gpus.iter().map(|(uuid, own)| {
        let Amounts { unallocated_seconds, unhealthy_seconds, .. } = own.entry.amounts;
        let amounts = Amounts {
            unallocated_seconds,
            unhealthy_seconds,
            unknown_seconds: unknown(own) * unheld.max(0.0),
            ..Amounts::default()
        };
        place(uuid, own.entry.with(amounts))
    }));
    entries
}
