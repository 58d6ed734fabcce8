//! Slurm's allocations: noticed in the cgroup tree, and described by the controller.

mod client;
mod format;
mod gres_conf;
mod hostlist;
mod numbering;
mod private_data;
mod record;
mod settings;
mod tool;
mod tracker;
mod tree;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture};
use gpuwarden_config::Config;
use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Coverage, Problem};
use gpuwarden_model::job::{JobId, SchedulerKind};

pub use self::client::running;
pub use self::format::Format;
use self::gres_conf::Gpus;
use self::numbering::Numbering;
pub(super) use self::private_data::PrivateData;
pub use self::private_data::hides_jobs;
use self::record::Grant;
pub use self::record::Record;
pub use self::tool::{each_line, run};
use self::tracker::{Answer, Job, Question, Tracker};
use super::backoff::Backoff;
use super::schedulers::{Diagnosis, Reporter};

const SCAN_EVERY: Duration = Duration::from_secs(1);

/// A `slurm.conf` alone is also found on login nodes and workstations.
pub(super) fn is_here(config: &Config) -> bool {
    !tree::roots(&config.host.cgroup).is_empty()
        || gres_conf::folder().is_some_and(|folder| folder.join("gres.conf").exists())
}

pub async fn node_name(config: &Config) -> Result<String, Problem> {
    let alias = client::node_name(&config.node_name()).await?;
    Ok(config.host.node_name.clone().unwrap_or(alias))
}

async fn ask(
    question: Question,
    node: &str,
    config: &Config,
    numbering: &mut Numbering,
) -> Result<Answer, Problem> {
    let name = match question {
        Question::Config => return client::settings().await.map(Answer::Config),
        Question::Node => return client::jobs_on(node).await.map(Answer::Node),
        Question::StillRunning(name) => {
            return client::job(&name)
                .await
                .map(|record| Answer::Job(name, record.map(Box::new), None));
        }
        Question::Job(name) => name,
    };
    let record = client::job(&name).await?;
    let grant = match &record {
        Some(record) if record.is_holding => client::gpus(record, node).await?,
        _ => None,
    };
    let grant = match grant {
        Some(grant) => numbering
            .devices(&grant, node, &config.host.proc)
            .await
            .map(|devices| Grant { devices, ..grant }),
        None => Err(Problem::new(
            format!("the controller does not tell which GPUs job {name} has"),
            "See `scontrol --details show job`. With PrivateData=jobs, run the agent as root",
        )),
    };
    Ok(Answer::Job(name, record.map(Box::new), Some(grant)))
}

pub(super) async fn follow(config: &Config, reporter: &mut Reporter) {
    let private_data = PrivateData::follow();
    let mut backoff = Backoff::default();
    let node = loop {
        match node_name(config).await {
            Ok(node) => break node,
            Err(problem) => reporter.report(unreachable(problem)),
        }
        tokio::time::sleep(backoff.next(Duration::from_mins(1))).await;
    };
    let (began, mut tracker) = (Instant::now(), Tracker::new(node.clone()));
    let (node, mut numbering) = (&node, Numbering::default());
    let mut scans = tokio::time::interval(SCAN_EVERY);
    scans.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    // Jobs come and go while the controller keeps us waiting.
    let mut asking = Box::pin(Fuse::terminated());
    loop {
        tokio::select! {
            _ = scans.tick() => tracker.scanned(began.elapsed(), tree::scan(&config.host.cgroup, node).as_ref()),
            (answer, newer) = &mut asking => {
                numbering = newer;
                tracker.answered(began.elapsed(), answer);
            }
        }
        if let Some(question) = tracker.question(began.elapsed()).filter(|_| asking.is_terminated())
        {
            let mut numbering = numbering.clone();
            asking.set(
                async move { (ask(question, node, config, &mut numbering).await, numbering) }
                    .fuse(),
            );
        }
        let hides_jobs = private_data.hides_jobs();
        reporter.report(Allocations { hides_jobs, ..allocations(&tracker, node) });
    }
}

fn unreachable(problem: Problem) -> Allocations {
    let coverage =
        if problem.fix == tool::INSTALL { Coverage::Processes } else { Coverage::Partial };
    let none = Allocations::of(AllocationSource::Slurm, Vec::new(), Some(problem));
    Allocations { coverage, hides_jobs: true, ..none }
}

fn allocations(tracker: &Tracker, node: &str) -> Allocations {
    let allocation = |(name, job): (&String, &Job)| {
        Arc::new(Allocation {
            job: JobId::new(SchedulerKind::Slurm, job.record.as_ref().map_or(name, |own| &own.id)),
            aliases: vec![name.clone()],
            devices: job.grant.as_ref().map(|own| own.devices.clone()),
            details: job.record.as_ref().map(|own| own.details_on(node)).unwrap_or_default().into(),
        })
    };
    let known = Allocations::of(
        AllocationSource::Slurm,
        tracker.running().map(allocation).collect(),
        tracker.problem().cloned(),
    );
    let coverage = if tracker.knows_every_job() { known.coverage } else { Coverage::Partial };
    Allocations { coverage, lags: !tracker.sees_tree, ..known }
}

pub(super) async fn examine(config: &Config) -> Vec<Diagnosis> {
    let node = match node_name(config).await {
        Ok(node) => node,
        Err(problem) => return vec![Diagnosis::Broken(problem)],
    };
    let mut findings = vec![
        Diagnosis::of(client::node_gres(&node).await.map(|gres| format!("{node} has Gres={gres}"))),
        Diagnosis::of(Gpus::read(&node, &config.host.proc).map(|gpus| match gpus {
            Gpus::Listed(places) => format!("gres.conf lists {} devices", places.len()),
            Gpus::Detected(_) => "gres.conf has the devices detected".into(),
        })),
    ];
    if client::settings().await.is_ok_and(|settings| !settings.contains_jobs) {
        findings.push(Diagnosis::Advice(Problem::new(
            "a bare salloc has no cgroup, so every node lists its jobs every 5 minutes",
            "Set PrologFlags=Contain in slurm.conf",
        )));
    }
    if tree::roots(&config.host.cgroup).is_empty() {
        findings.push(Diagnosis::Advice(Problem::new(
            format!("it has no cgroups under {} yet", config.host.cgroup.display()),
            "If that holds while a job runs, set ProctrackType=proctrack/cgroup, or correct host.cgroup",
        )));
    }
    findings
}
