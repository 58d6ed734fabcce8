//! Finds the earlier runs of a job in a report.

use gpuwarden_model::history::{POD_SUFFIX, PastRun, RunQuery};
use regex_lite::Regex;

use super::Report;

impl Report {
    /// Of a report by job. The oldest first.
    pub fn runs(&self, wanted: &RunQuery) -> Vec<PastRun> {
        let (RunQuery::Named { name, .. } | RunQuery::Pods { name, .. }) = wanted;
        let pods = Regex::new(&format!("^{}{POD_SUFFIX}$", regex_lite::escape(name))).ok();
        let mut rows: Vec<_> = self.rows.iter().map(|row| (&self.jobs[row.jobs[0]], row)).collect();
        rows.retain(|(job, _)| match wanted {
            RunQuery::Named { user, .. } => {
                (job.user.as_ref(), job.name.as_ref()) == (Some(user), Some(name))
            }
            RunQuery::Pods { namespace, .. } => {
                job.pod_namespace.as_ref() == Some(namespace)
                    && pods
                        .as_ref()
                        .zip(job.name.as_ref())
                        .is_some_and(|(pods, own)| pods.is_match(own))
            }
        });
        rows.sort_by(|a, b| a.0.ended_at.total_cmp(&b.0.ended_at));
        let run = |(job, row): (&super::ReportJob, &super::ReportRow)| PastRun {
            id: job.id.clone(),
            amounts: row.held.amounts,
            findings: job
                .findings
                .iter()
                .map(|own| (own.kind.clone(), own.profile.clone()))
                .collect(),
        };
        rows.into_iter().map(run).collect()
    }
}
