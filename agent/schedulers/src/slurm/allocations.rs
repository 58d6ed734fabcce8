//! Slurm's allocations: noticed in the cgroup tree, and described by the controller.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture};
use gpuwarden_config::Config;
use gpuwarden_model::allocation::{AllocationSource, Allocations, Coverage, Problem};
use tokio::time::MissedTickBehavior;

use super::grant::Grant;
use super::job::JobRecord;
use super::numbering::Numbering;
use super::tool::ToolError;
use super::tracker::{ControllerQuery, ControllerReply, Tracker};
use super::{client, private_data, tree};
use crate::backoff::Backoff;
use crate::scheduler::Reporter;

const SCAN_EVERY: Duration = Duration::from_secs(1);
const RETRY_NODE_NAME_WITHIN: Duration = Duration::from_mins(1);

pub(super) async fn follow(config: &Config, reporter: &mut Reporter) {
    let privacy = private_data::follow();
    let node = &wait_for_node_name(config, reporter).await;

    let began = Instant::now();
    let mut tracker = Tracker::new(node.clone());
    let mut numbering = Numbering::default();
    let mut scans = tokio::time::interval(SCAN_EVERY);
    scans.set_missed_tick_behavior(MissedTickBehavior::Delay);

    // Jobs come and go while the controller keeps us waiting, so scans go on during a query.
    let mut running_query = Box::pin(Fuse::terminated());
    loop {
        tokio::select! {
            _ = scans.tick() => {
                tracker.scanned(began.elapsed(), tree::scan(&config.host.cgroup, node).as_ref());
            }
            (reply, newer_numbering) = &mut running_query => {
                numbering = newer_numbering;
                tracker.answered(began.elapsed(), reply);
            }
        }

        if running_query.is_terminated()
            && let Some(query) = tracker.next_query(began.elapsed())
        {
            let mut numbering = numbering.clone();
            let asking = async move {
                let reply = ask(query, node, config, &mut numbering).await;
                (reply, numbering)
            };
            running_query.set(asking.fuse());
        }

        reporter.report(Allocations { hides_jobs: privacy.hides_jobs(), ..tracker.allocations() });
    }
}

async fn wait_for_node_name(config: &Config, reporter: &mut Reporter) -> String {
    let mut backoff = Backoff::default();
    loop {
        match client::node_name(config).await {
            Ok(node) => return node,
            Err(error) => reporter.report(unknown_allocations(error)),
        }
        tokio::time::sleep(backoff.next(RETRY_NODE_NAME_WITHIN)).await;
    }
}

fn unknown_allocations(error: ToolError) -> Allocations {
    let coverage = if error.is_not_installed() { Coverage::Processes } else { Coverage::Partial };
    let no_jobs = Allocations::of(AllocationSource::Slurm, Vec::new(), Some(error.into()));
    Allocations { coverage, hides_jobs: true, ..no_jobs }
}

async fn ask(
    query: ControllerQuery,
    node: &str,
    config: &Config,
    numbering: &mut Numbering,
) -> Result<ControllerReply, Problem> {
    match query {
        ControllerQuery::Settings => Ok(ControllerReply::Settings(client::settings().await?)),
        ControllerQuery::JobsOnNode => {
            Ok(ControllerReply::JobsOnNode(client::jobs_on(node).await?))
        }
        ControllerQuery::StillRunning(name) => {
            let record = client::job(&name).await?.map(Box::new);
            Ok(ControllerReply::Job { name, record, grant: None })
        }
        ControllerQuery::Job(name) => {
            let record = client::job(&name).await?.map(Box::new);
            let grant = match ask_for_grant(record.as_deref(), node).await? {
                Some(grant) => numbering.with_devices(grant, node, &config.host.proc).await,
                None => Err(Problem::new(
                    format!("the controller does not say which GPUs job {name} has"),
                    "See `scontrol --details show job`. With PrivateData=jobs, run the agent as root",
                )),
            };
            Ok(ControllerReply::Job { name, record, grant: Some(grant) })
        }
    }
}

async fn ask_for_grant(record: Option<&JobRecord>, node: &str) -> Result<Option<Grant>, ToolError> {
    match record {
        Some(record) if record.is_holding => client::grant(record, node).await,
        _ => Ok(None),
    }
}
