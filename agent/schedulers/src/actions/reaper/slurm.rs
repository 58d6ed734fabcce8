//! Slurm's jobs. One on several nodes is seen to by the first of them.

use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::reaper::{JobReview, OtherNodes, ReaperObstacle, ReaperReply, ReaperRequest};
use gpuwarden_reports::fleet;

use super::{Found, extend_in_slurm, since};
use crate::owners::Diagnosis;
use crate::owners::slurm::{Record, node_name, run, running};

const RIGHTS: &str = "Run the agent as root, or as SlurmUser";

pub(super) struct Job {
    id: String,
    record: Record,
}

async fn idle_elsewhere(
    id: &str,
    others: &[String],
    config: &Config,
) -> Result<OtherNodes, ReaperObstacle> {
    let no_fleet =
        || ReaperObstacle::Spared("it has several nodes, and fleet.prometheus is not set".into());
    let address = config.fleet.prometheus.as_ref().ok_or_else(no_fleet)?;
    let by_node = fleet::inactive_by_node(address, &config.fleet, id).await;
    let by_node = by_node.map_err(|problem| ReaperObstacle::Unknown(problem.to_string()))?;
    others.iter().try_fold(
        OtherNodes { idle_for: Duration::MAX, age: Duration::ZERO },
        |all, node| {
            let silent = || {
                ReaperObstacle::Unknown(format!(
                    "Prometheus has nothing fresh about it from {node}"
                ))
            };
            let own = by_node.get(node).ok_or_else(silent)?;
            Ok(OtherNodes { idle_for: all.idle_for.min(own.idle_for), age: all.age.max(own.age) })
        },
    )
}

async fn administer(program: &str, arguments: &[&str]) -> Result<(), Problem> {
    run(program, arguments).await.map(drop).map_err(|problem| Problem { fix: RIGHTS, ..problem })
}

impl Job {
    async fn comment(&self, text: &str) -> Result<(), Problem> {
        let changes = [format!("JobId={}", self.record.exact_id), format!("AdminComment={text}")];
        administer("scontrol", &["update", &changes[0], &changes[1]]).await
    }
}

impl Found for Job {
    async fn read(
        intent: &ReaperRequest,
        config: &Config,
    ) -> Result<Option<(Self, JobReview)>, Problem> {
        let (id, node) = (&*intent.job.id, node_name(config).await?);
        let found = running(id).await?.filter(|(record, _)| record.nodes().contains(&node));
        let Some((record, started_at)) = found else { return Ok(None) };
        let elsewhere = match &record.nodes()[..] {
            [first, ..] if *first != node => Err(ReaperObstacle::NotFirst),
            _ if record.is_heterogeneous => Err(ReaperObstacle::Spared(
                "it is heterogeneous, and ending one part can end all".into(),
            )),
            [_, others @ ..] if !others.is_empty() => {
                idle_elsewhere(id, others, config).await.map(Some)
            }
            _ => Ok(None),
        };
        let review = JobReview {
            details: record.details_on(&node),
            running_for: Some(since(started_at)),
            time_left: record.time_left,
            other_nodes: elsewhere.clone().ok().flatten(),
            obstacle: elsewhere.err(),
            extend_command: extend_in_slurm(&record.exact_id),
        };
        Ok(Some((Self { id: id.into(), record }, review)))
    }

    /// `notify` takes only the plain id, by which it means one task of an array.
    async fn tell(&self, text: &str, _: bool) -> Result<ReaperReply, Problem> {
        match administer("scontrol", &["notify", &self.id, text]).await {
            Err(problem) if problem.found.contains("presently disabled") => {
                Ok(ReaperReply::Blocked(
                    "it has no shell, script or step in which to be warned".into(),
                ))
            }
            told => told.map(|()| ReaperReply::Done),
        }
    }

    /// The comment comes first, since accounting takes it from the job as it ends.
    async fn end(&self, reason: &str, check: impl Fn() -> Result<(), String>) -> ReaperReply {
        let before = self.record.admin_comment.as_deref();
        let comment = before.map_or(reason.into(), |before| format!("{before}; {reason}"));
        if let Err(problem) = self.comment(&comment).await {
            return ReaperReply::Blocked(problem.to_string());
        }
        let answer = match check() {
            Ok(()) => match administer("scancel", &[&self.record.exact_id]).await {
                Ok(()) => return ReaperReply::Done,
                Err(problem) => ReaperReply::Failed(problem.to_string()),
            },
            Err(why) => ReaperReply::Blocked(why),
        };
        let _ = self.comment(before.unwrap_or_default()).await;
        answer
    }
}

pub(super) fn examine(config: &Config) -> Diagnosis {
    if !nix::unistd::geteuid().is_root() {
        Diagnosis::Advice(Problem::new(
            "this user may be unable to warn and end others' jobs",
            RIGHTS,
        ))
    } else if config.fleet.prometheus.is_none() {
        Diagnosis::Advice(Problem::new(
            "idle jobs are ended only if they have one node",
            "Set fleet.prometheus",
        ))
    } else {
        Diagnosis::Fine("the agent can end idle jobs in Slurm".into())
    }
}
