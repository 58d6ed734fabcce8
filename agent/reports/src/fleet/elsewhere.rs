//! What the reaper must know of a job's other nodes.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use anyhow::Context;
use gpuwarden_config::{FleetSettings, HttpUrl};
use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::reaper::OtherNodes;
use gpuwarden_net::json_list::Layout;

use super::{ANSWER, Prometheus, Series};

const PATIENCE: Duration = Duration::from_secs(10);

/// The agent asks only for single values, so its series are short.
const LAYOUT: Layout = Layout { max_item_bytes: 64 << 10, ..ANSWER };

/// Enough for a job on 30,000 nodes.
const MAX_KEPT_BYTES: usize = 4 << 20;

async fn ask<Kept: Default + Send + 'static>(
    address: &HttpUrl,
    settings: &FleetSettings,
    query: &str,
    keep: impl FnMut(&mut Kept, Series) -> io::Result<()> + Send + 'static,
) -> Result<Kept, Problem> {
    let prometheus = Prometheus { address, settings };
    let outcome = tokio::time::timeout(PATIENCE, prometheus.fold(query, None, LAYOUT, keep)).await;
    (outcome.context("cannot ask Prometheus: it does not answer").flatten())
        .map_err(|error| Problem::new(format!("{error:#}"), "Check the settings under [fleet]"))
}

/// By Slurm's name for each node: the least value that it has, as a span of time.
async fn least_by_node(
    address: &HttpUrl,
    fleet: &FleetSettings,
    query: &str,
) -> Result<BTreeMap<String, Duration>, Problem> {
    let mut budget = Budget::new("the list of the job's nodes", MAX_KEPT_BYTES);
    let keep = move |by_node: &mut BTreeMap<String, Duration>, series: Series| {
        let node = series.label("slurm_node").unwrap_or_default();
        let span = series.number().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let span = span.unwrap_or_default();
        if let Some(least) = by_node.get_mut(node) {
            *least = span.min(*least);
        } else {
            budget.spend(footprint(node) + size_of::<Duration>())?;
            by_node.insert(node.into(), span);
        }
        Ok(())
    };
    ask(address, fleet, query, keep).await
}

/// By Slurm's name for each node with fresh data. A node may be scraped more than once.
pub async fn inactive_by_node(
    address: &HttpUrl,
    fleet: &FleetSettings,
    slurm_job: &str,
) -> Result<BTreeMap<String, OtherNodes>, Problem> {
    let series = format!(
        "gpu_job_node_inactive_duration_seconds{{scheduler=\"slurm\",job_id=\"{slurm_job}\",{}}}",
        fleet.selector
    );
    // A query finds samples up to five minutes old. Their ages come first, so that no value is older.
    let ages = least_by_node(address, fleet, &format!("time() - timestamp({series})")).await?;
    let fresh = |(node, idle_for): (String, Duration)| {
        let age = *ages.get(&node).filter(|&&age| age < fleet.stale_after)?;
        Some((node, OtherNodes { idle_for, age }))
    };
    Ok(least_by_node(address, fleet, &series).await?.into_iter().filter_map(fresh).collect())
}

/// For `doctor`.
pub async fn examine(address: &HttpUrl, fleet: &FleetSettings) -> Result<String, Problem> {
    let query = format!("count(gpuwarden_build_info{{{}}})", fleet.selector);
    let keep = |count: &mut Option<f64>, series: Series| {
        *count = series.number();
        Ok(())
    };
    let count = ask(address, fleet, &query, keep).await?.ok_or_else(|| {
        Problem::new(
            "Prometheus scrapes no agent that matches",
            "Check fleet.selector, and its targets",
        )
    })?;
    Ok(format!("Prometheus scrapes {count} agents"))
}
