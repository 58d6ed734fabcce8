//! Finds the earlier runs of a job in a report.

use gpuwarden_model::history::{POD_SUFFIX, PastFinding, PastRun, RunQuery};
use regex_lite::Regex;

use super::contents::{Report, ReportJob, ReportRow};

impl Report {
    /// Needs a report by job. The oldest run comes first.
    pub fn runs(&self, query: &RunQuery) -> Vec<PastRun> {
        match query {
            RunQuery::Named { user, name } => self.runs_where(|job| {
                job.user.as_ref() == Some(user) && job.name.as_ref() == Some(name)
            }),
            RunQuery::Pods { namespace, name } => {
                // Only a name that is far too long for a pod makes a pattern that does not compile.
                let pattern = format!("^{}{POD_SUFFIX}$", regex_lite::escape(name));
                let Ok(pod_names) = Regex::new(&pattern) else { return Vec::new() };
                self.runs_where(|job| {
                    job.pod_namespace.as_ref() == Some(namespace)
                        && job.name.as_ref().is_some_and(|pod| pod_names.is_match(pod))
                })
            }
        }
    }

    fn runs_where(&self, is_wanted: impl Fn(&ReportJob) -> bool) -> Vec<PastRun> {
        let mut rows: Vec<_> = self.rows.iter().filter(|row| is_wanted(self.job_of(row))).collect();
        rows.sort_by(|left, right| {
            self.job_of(left).ended_at.total_cmp(&self.job_of(right).ended_at)
        });
        rows.into_iter().map(|row| self.past_run(row)).collect()
    }

    fn past_run(&self, row: &ReportRow) -> PastRun {
        let job = self.job_of(row);
        let findings = job.findings.iter().map(|finding| PastFinding {
            kind: finding.kind.clone(),
            profile: finding.profile.clone(),
        });
        PastRun { id: job.id.clone(), amounts: row.held.amounts, findings: findings.collect() }
    }
}
