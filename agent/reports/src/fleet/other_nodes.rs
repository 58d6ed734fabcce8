//! What the reaper must know of a job's other nodes.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use gpuwarden_config::{FleetSettings, HttpUrl};
use gpuwarden_io::input::{Budget, footprint};
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::reaper::OtherNodes;
use gpuwarden_net::json_list::Layout;

use super::client::{ANSWER_LAYOUT, Prometheus, PrometheusError, within};
use super::series::TimeSeries;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The agent asks only for single values, so its series are short.
const LAYOUT: Layout = Layout { max_item_bytes: 64 << 10, ..ANSWER_LAYOUT };

/// Enough for a job on 30,000 nodes.
const MAX_KEPT_BYTES: usize = 4 << 20;

fn as_problem(error: PrometheusError) -> Problem {
    Problem::new(error.to_string(), "Check the settings under [fleet]")
}

async fn fold_now<Kept: Default + Send + 'static>(
    prometheus: &Prometheus,
    query: &str,
    keep: impl FnMut(&mut Kept, TimeSeries) -> io::Result<()> + Send + 'static,
) -> Result<Kept, Problem> {
    within(TIMEOUT, prometheus.fold(query, None, LAYOUT, keep)).await.map_err(as_problem)
}

/// The least value of each node, by Slurm's name for it. A node may be scraped more than once.
async fn least_by_node(
    prometheus: &Prometheus,
    query: &str,
) -> Result<BTreeMap<String, Duration>, Problem> {
    let mut budget = Budget::new("the list of the job's nodes", MAX_KEPT_BYTES);
    let keep = move |by_node: &mut BTreeMap<String, Duration>, series: TimeSeries| {
        let node = series.labels.get("slurm_node").unwrap_or_default();
        let duration =
            series.number().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let duration = duration.unwrap_or_default();
        if let Some(least) = by_node.get_mut(node) {
            *least = duration.min(*least);
        } else {
            budget.spend(footprint(node) + size_of::<Duration>())?;
            by_node.insert(node.into(), duration);
        }
        Ok(())
    };
    fold_now(prometheus, query, keep).await
}

/// For how long the job has been inactive on each node that has fresh data, by Slurm's name for it.
pub async fn inactive_by_node(
    address: &HttpUrl,
    fleet: &FleetSettings,
    slurm_job: &str,
) -> Result<BTreeMap<String, OtherNodes>, Problem> {
    let prometheus = Prometheus::new(address, fleet).map_err(as_problem)?;
    let matchers = format!("scheduler=\"slurm\",job_id=\"{slurm_job}\",");
    let selector = prometheus.select("gpu_job_node_inactive_duration_seconds", &matchers);

    // A query finds samples up to five minutes old. Their ages come first, so that no value is older.
    let ages = least_by_node(&prometheus, &format!("time() - timestamp({selector})")).await?;
    let mut fresh = BTreeMap::new();
    for (node, idle_for) in least_by_node(&prometheus, &selector).await? {
        if let Some(&age) = ages.get(&node)
            && age < fleet.stale_after
        {
            fresh.insert(node, OtherNodes { idle_for, age });
        }
    }
    Ok(fresh)
}

/// Checks for `doctor` that Prometheus answers and scrapes agents.
pub async fn examine(address: &HttpUrl, fleet: &FleetSettings) -> Result<String, Problem> {
    let prometheus = Prometheus::new(address, fleet).map_err(as_problem)?;
    let query = format!("count({})", prometheus.select("gpuwarden_build_info", ""));
    let keep = |count: &mut Option<f64>, series: TimeSeries| {
        *count = series.number();
        Ok(())
    };
    match fold_now(&prometheus, &query, keep).await? {
        Some(count) => Ok(format!("Prometheus scrapes {count} agents")),
        None => Err(Problem::new(
            "Prometheus scrapes no agent that matches",
            "Check fleet.selector, and its targets",
        )),
    }
}
