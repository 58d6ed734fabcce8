//! What `audit` asks beyond the report: each GPU now, and the demand for them.

use std::collections::BTreeMap;

use super::Prometheus;
use crate::report::{Demand, GpuNow};

/// Demand is looked at this often in a period, but no more than once a second.
const LOOKS: f64 = 1_000.0;

impl Prometheus<'_> {
    pub async fn gpus_now(&self) -> anyhow::Result<Vec<GpuNow>> {
        let names = "gpu_up|gpu_idle|gpu_allocated|gpu_inactive_duration_seconds";
        let found = self.ask(&self.series("", &format!("__name__=~\"{names}\",")), None).await?;
        let ages = format!(
            "(time() - {}) * ignoring (run_id) group_right {}",
            self.series("process_start_time_seconds", ""),
            self.series("gpuwarden_run_info", "")
        );
        let ages = self.ask(&ages, None).await?;
        let by_run = BTreeMap::from_iter(ages.iter().map(|own| (own.label("run_id"), own)));
        let ages = BTreeMap::from_iter(by_run.values().map(|own| (own.node(), own.number())));
        let mut gpus = BTreeMap::new();
        for series in &found {
            let (node, Some(index)) =
                (series.node(), series.label("gpu").and_then(|own| own.parse().ok()))
            else {
                continue;
            };
            let Some(&age) = ages.get(node) else { continue };
            let gpu = gpus.entry((node, index)).or_insert_with(|| GpuNow {
                node: node.into(),
                index,
                watched_seconds: age.unwrap_or(0.0),
                ..GpuNow::default()
            });
            match series.label("__name__") {
                Some("gpu_idle") => gpu.idle = series.number().map(|own| own > 0.0),
                Some("gpu_allocated") => gpu.allocated = series.number().map(|own| own > 0.0),
                Some("gpu_inactive_duration_seconds") => gpu.inactive_seconds = series.number(),
                _ => {}
            }
        }
        Ok(gpus.into_values().collect())
    }

    pub async fn demand(&self, since: f64, until: f64) -> anyhow::Result<Option<Demand>> {
        let [allocated, runs] =
            ["gpu_allocated", "gpuwarden_run_info"].map(|name| self.series(name, ""));
        let held = format!(
            "sum(max by (run_id, uuid) ({allocated} * on (instance) group_left (run_id) topk by (instance) (1, {runs})))"
        );
        let step = ((until - since) / LOOKS).ceil();
        let found = self
            .ask(&format!("{held}[{:.0}s:{step:.0}s]", (until - since).ceil()), Some(until))
            .await?;
        let counts: Vec<_> = found
            .iter()
            .flat_map(|own| &own.values)
            .filter_map(|own| super::number(&own.1))
            .collect();
        let peak = counts.iter().copied().reduce(f64::max);
        Ok(peak.map(|peak| Demand {
            peak,
            mean: counts.iter().sum::<f64>() / counts.len() as f64,
            grain: step,
        }))
    }
}
