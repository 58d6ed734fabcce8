//! What `audit` asks beyond the report: the state of each GPU now, and the demand for GPUs.

use std::collections::BTreeMap;

use super::client::{Prometheus, PrometheusError};
use super::promql::one_of;
use super::series::TimeSeries;
use crate::audit::{GpuDemand, GpuNow};
use crate::time_range::TimeRange;

/// Demand is sampled this many times in a period, but no more than once a second.
const DEMAND_SAMPLES: f64 = 1_000.0;

const STATE_METRICS: [&str; 4] =
    ["gpu_up", "gpu_idle", "gpu_allocated", "gpu_inactive_duration_seconds"];

impl Prometheus {
    pub async fn gpus_now(&self) -> Result<Vec<GpuNow>, PrometheusError> {
        let states = self.query(&self.select("", &one_of("__name__", STATE_METRICS)), None).await?;
        let uptime_by_node = self.uptime_by_node().await?;

        let mut gpus = BTreeMap::new();
        for series in &states {
            let node = series.labels.node();
            let Some(index) = series.labels.gpu_index() else { continue };
            let Some(&watched_seconds) = uptime_by_node.get(node) else { continue };
            let gpu = gpus.entry((node, index)).or_insert_with(|| GpuNow {
                node: node.into(),
                index,
                watched_seconds,
                ..GpuNow::default()
            });

            let is_set = series.number().map(|value| value > 0.0);
            match series.labels.get("__name__") {
                Some("gpu_idle") => gpu.idle = is_set,
                Some("gpu_allocated") => gpu.allocated = is_set,
                Some("gpu_inactive_duration_seconds") => gpu.inactive_seconds = series.number(),
                _ => {}
            }
        }
        Ok(gpus.into_values().collect())
    }

    /// In seconds. An agent that is scraped under two names is listed under only one.
    async fn uptime_by_node(&self) -> Result<BTreeMap<String, f64>, PrometheusError> {
        let query = format!(
            "(time() - {}) * ignoring (run_id) group_right {}",
            self.select("process_start_time_seconds", ""),
            self.select("gpuwarden_run_info", "")
        );
        let answer = self.query(&query, None).await?;
        let by_run: BTreeMap<_, _> =
            answer.iter().map(|series| (series.labels.get("run_id"), series)).collect();
        let uptimes = by_run
            .values()
            .map(|series| (series.labels.node().into(), series.number().unwrap_or(0.0)));
        Ok(uptimes.collect())
    }

    pub async fn demand(&self, period: TimeRange) -> Result<Option<GpuDemand>, PrometheusError> {
        let allocated = self.select("gpu_allocated", "");
        let runs = self.select("gpuwarden_run_info", "");
        let held = format!(
            "sum(max by (run_id, uuid) ({allocated} * on (instance) group_left (run_id) topk by (instance) (1, {runs})))"
        );
        let step_seconds = (period.seconds() / DEMAND_SAMPLES).ceil();
        let query = format!("{held}[{:.0}s:{step_seconds:.0}s]", period.seconds().ceil());
        let answer = self.query(&query, Some(period.end)).await?;

        let counts: Vec<f64> =
            answer.iter().flat_map(TimeSeries::samples).map(|(_time, count)| count).collect();
        let Some(peak) = counts.iter().copied().reduce(f64::max) else { return Ok(None) };
        let mean = counts.iter().sum::<f64>() / counts.len() as f64;
        Ok(Some(GpuDemand { peak, mean, step_seconds }))
    }
}
