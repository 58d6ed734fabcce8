//! Reviews, warns and ends jobs in the scheduler, as the engine asks.

mod kubernetes;
mod slurm;

use std::time::{Duration, Instant};

use gpuwarden_config::{Config, SourceName};
use gpuwarden_model::allocation::{AllocationSource, Problem};
use gpuwarden_model::job::{JobId, SchedulerKind};
use gpuwarden_model::reaper::{JobReview, LIMIT_COMMENT, ReaperReply, ReaperRequest, ReaperTask};
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};

use crate::owners::{self, Diagnosis};

/// What the scheduler said, and what the GPUs showed, are no ground for an ending after this long.
const REVIEW_HOLDS_FOR: Duration = Duration::from_secs(10);

/// Why an ending was called off at the last moment.
#[derive(Debug, thiserror::Error)]
pub enum NotEnded {
    #[error("reaper.mode has changed")]
    ModeChanged,
    #[error("the last look at it took too long")]
    TooSlow,
    #[error("it was no longer seen to be idle at the last moment")]
    NoLongerIdle,
}

/// Checks in the newest readings that the job has been idle for that long.
pub type IdleCheck = Box<dyn Fn(Duration) -> Result<(), NotEnded> + Send>;

pub struct ReaperOrder {
    pub request: ReaperRequest,
    pub config: Box<Config>,
    pub check_idle: IdleCheck,
}

/// A job, just read from its scheduler.
trait Found: Sized {
    /// `None` unless it is running on this node.
    async fn read(
        intent: &ReaperRequest,
        config: &Config,
    ) -> Result<Option<(Self, JobReview)>, Problem>;

    async fn tell(&self, text: &str, is_warning: bool) -> Result<ReaperReply, Problem>;

    /// `check` is to be called at the last moment.
    async fn end(&self, reason: &str, check: impl Fn() -> Result<(), String>) -> ReaperReply;
}

fn since(unix_seconds: u64) -> Duration {
    gpuwarden_io::clock::unix_time().saturating_sub(Duration::from_secs(unix_seconds))
}

impl ReaperOrder {
    fn check(&self, idle_for: Duration, began: Instant) -> Result<(), String> {
        if began.elapsed() > REVIEW_HOLDS_FOR {
            return Err(NotEnded::TooSlow.to_string());
        }
        (self.check_idle)(idle_for).map_err(|reason| reason.to_string())
    }

    async fn run<Job: Found>(&self) -> Result<ReaperReply, Problem> {
        let (Self { request: intent, config, .. }, began) = (self, Instant::now());
        let found = Job::read(intent, config).await?;
        Ok(match (&intent.task, found) {
            (ReaperTask::Review, found) => {
                ReaperReply::Reviewed(found.map(|own| own.1).unwrap_or_default().into())
            }
            (_, None) => ReaperReply::Blocked("it is no longer running".into()),
            (ReaperTask::Warn(text) | ReaperTask::Withdraw(text), Some((job, _))) => {
                job.tell(text, matches!(intent.task, ReaperTask::Warn(_))).await?
            }
            (&ReaperTask::End { ref reason, idle_for }, Some((job, now))) => {
                let is_same = now.details == *intent.details
                    && now.obstacle.is_none()
                    && now.running_for >= Some(idle_for)
                    && now.other_nodes.is_none_or(|own| own.idle_for >= idle_for);
                match is_same {
                    true => job.end(reason, || self.check(idle_for, began)).await,
                    false => ReaperReply::Blocked("it changed at the last moment".into()),
                }
            }
        })
    }

    async fn answer(&self) -> ReaperReply {
        let outcome = match self.request.job.scheduler {
            _ if self.config.sampling.source == SourceName::Sim => Ok(self.simulate()),
            SchedulerKind::Slurm => self.run::<slurm::Job>().await,
            _ => self.run::<kubernetes::Pod>().await,
        };
        outcome.unwrap_or_else(|problem| match self.request.task {
            // It has not come to the ending, so that uses up none of the hour's.
            ReaperTask::End { .. } => ReaperReply::Blocked(problem.to_string()),
            _ => ReaperReply::Failed(problem.to_string()),
        })
    }

    /// The simulator's runs are always dry, so only reviews are asked for.
    fn simulate(&self) -> ReaperReply {
        ReaperReply::Reviewed(Box::new(JobReview {
            details: (*self.request.details).clone(),
            running_for: Some(Duration::MAX),
            extend_command: extend_in_slurm(&self.request.job.id),
            ..JobReview::default()
        }))
    }
}

fn extend_in_slurm(id: &str) -> String {
    format!("scontrol update JobId={id} Comment={LIMIT_COMMENT}")
}

/// Calls `tell` with what comes of each errand. None waits for another, or its grounds would age.
pub fn spawn(
    tell: impl Fn(JobId, ReaperReply) + Clone + Send + 'static,
) -> std::io::Result<mpsc::UnboundedSender<ReaperOrder>> {
    let ((sender, mut errands), runtime) =
        (mpsc::unbounded_channel::<ReaperOrder>(), gpuwarden_net::runtime()?);
    let serve = async move {
        while let Some(errand) = errands.recv().await {
            let tell = tell.clone();
            spawn_local(async move {
                let answer = errand.answer().await;
                if !matches!(errand.request.task, ReaperTask::Withdraw(_)) {
                    tell(errand.request.job, answer);
                }
            });
        }
    };
    std::thread::Builder::new()
        .name("reaper".into())
        .spawn(move || LocalSet::new().block_on(&runtime, serve))?;
    Ok(sender)
}

/// Whether an ending would work. It changes nothing.
pub fn examine(config: &Config) -> std::io::Result<Diagnosis> {
    Ok(match owners::scheduler(config).filter(|_| config.owners.job_mapping_dir.is_none()) {
        Some(AllocationSource::Slurm) => slurm::examine(config),
        Some(_) => Diagnosis::of(gpuwarden_net::runtime()?.block_on(kubernetes::examine())),
        None => Diagnosis::Broken(Problem::new(
            "only jobs that Slurm or Kubernetes tells of can be ended",
            "Set owners.scheduler, or reaper.mode = \"off\"",
        )),
    })
}
