//! How some jobs have run, for `lint` and `defunct`. These queries touch only those jobs' series.

use std::collections::BTreeMap;

use gpuwarden_model::finding::LIKELY_OOM;
use gpuwarden_model::history::{HISTORY_DAYS, POD_SUFFIX, PastRun, RunQuery};

use super::{Prometheus, any_of, quoted};

/// The latest of a sweep tell enough.
const MAX_JOBS: usize = 200;

impl Prometheus<'_> {
    /// The oldest first, to the hour and then by id.
    pub async fn runs(&self, wanted: &RunQuery) -> anyhow::Result<Vec<PastRun>> {
        let matchers = match wanted {
            RunQuery::Named { user, name } => {
                format!("user={},job_name={},", quoted(user), quoted(name))
            }
            RunQuery::Pods { namespace, name } => {
                format!(
                    "pod_namespace={},pod_name=~{},",
                    quoted(namespace),
                    quoted(&(regex_lite::escape(name) + POD_SUFFIX))
                )
            }
        };
        let latest = format!(
            "max by (job_id) (max_over_time((last_over_time({}[1h]) * time())[{HISTORY_DAYS}d:1h]) or last_over_time({0}[1h]) * time())",
            self.series("gpu_job_info", &matchers)
        );
        let mut found = self.ask(&latest, None).await?;
        found.sort_by_key(|own| {
            (
                own.number().map(|at| at as u64),
                own.label("job_id").map(|id| (id.len(), id.to_owned())),
            )
        });
        let ids: Vec<_> =
            found.iter().rev().take(MAX_JOBS).rev().filter_map(|own| own.label("job_id")).collect();
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let of_ids = format!("job_id=~{},", any_of(ids.iter().copied()));
        let terms = ["gpu_job_seconds_total", "gpu_job_memory_used_bytes", "gpu_job_finding_stake_seconds", "gpu_job_likely_oom"].map(|name| {
            let series = self.series(name, &of_ids);
            format!(r#"label_replace(max by (job_id, state, kind, profile) (max_over_time({series}[{HISTORY_DAYS}d])), "term", "{name}", "", "")"#)
        });
        let mut runs: BTreeMap<_, _> =
            ids.iter().map(|&id| (id, PastRun { id: id.into(), ..PastRun::default() })).collect();
        for series in self.ask(&terms.join(" or "), None).await? {
            let Some((run, value)) =
                series.label("job_id").and_then(|id| runs.get_mut(id)).zip(series.number())
            else {
                continue;
            };
            match (series.label("term"), series.label("state").or(series.label("kind"))) {
                (Some("gpu_job_memory_used_bytes"), _) => {
                    run.amounts.peak_memory_bytes = Some(value)
                }
                (Some("gpu_job_likely_oom"), _) => run.findings.push((LIKELY_OOM.into(), None)),
                (Some("gpu_job_seconds_total"), Some("active")) => {
                    run.amounts.active_seconds = value
                }
                (Some("gpu_job_seconds_total"), Some("inactive")) => {
                    run.amounts.inactive_seconds = value
                }
                (Some("gpu_job_seconds_total"), _) => run.amounts.unknown_seconds = value,
                (_, kind) => run.findings.push((
                    kind.unwrap_or_default().into(),
                    series.label("profile").map(String::from),
                )),
            }
        }
        Ok(ids.iter().filter_map(|id| runs.remove(id)).collect())
    }
}
