//! Reviews, warns and ends jobs in the scheduler, as the engine asks.

mod kubernetes;
mod slurm;

use std::time::{Duration, Instant};

use gpuwarden_config::{Config, SourceName};
use gpuwarden_model::allocation::{Problem, Source};
use gpuwarden_model::job::{JobId, Scheduler};
use gpuwarden_model::reaper::{Answer, Intent, LIMIT_COMMENT, Review, Task};
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};

use crate::owners::{self, Finding};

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

pub struct Errand {
    pub intent: Intent,
    pub config: Box<Config>,
    pub check_idle: IdleCheck,
}

/// A job, just read from its scheduler.
trait Found: Sized {
    /// `None` unless it is running on this node.
    async fn read(intent: &Intent, config: &Config) -> Result<Option<(Self, Review)>, Problem>;

    async fn tell(&self, text: &str, is_warning: bool) -> Result<Answer, Problem>;

    /// `check` is to be called at the last moment.
    async fn end(&self, reason: &str, check: impl Fn() -> Result<(), String>) -> Answer;
}

fn since(unix_seconds: u64) -> Duration {
    gpuwarden_io::clock::unix_time().saturating_sub(Duration::from_secs(unix_seconds))
}

impl Errand {
    fn check(&self, idle_for: Duration, began: Instant) -> Result<(), String> {
        if began.elapsed() > REVIEW_HOLDS_FOR {
            return Err(NotEnded::TooSlow.to_string());
        }
        (self.check_idle)(idle_for).map_err(|reason| reason.to_string())
    }

    async fn run<Job: Found>(&self) -> Result<Answer, Problem> {
        let (Self { intent, config, .. }, began) = (self, Instant::now());
        let found = Job::read(intent, config).await?;
        Ok(match (&intent.task, found) {
            (Task::Review, found) => {
                Answer::Reviewed(found.map(|own| own.1).unwrap_or_default().into())
            }
            (_, None) => Answer::Blocked("it is no longer running".into()),
            (Task::Warn(text) | Task::Withdraw(text), Some((job, _))) => {
                job.tell(text, matches!(intent.task, Task::Warn(_))).await?
            }
            (&Task::End { ref reason, idle_for }, Some((job, now))) => {
                let is_same = now.details == *intent.details
                    && now.obstacle.is_none()
                    && now.running_for >= Some(idle_for)
                    && now.elsewhere.is_none_or(|own| own.idle_for >= idle_for);
                match is_same {
                    true => job.end(reason, || self.check(idle_for, began)).await,
                    false => Answer::Blocked("it changed at the last moment".into()),
                }
            }
        })
    }

    async fn answer(&self) -> Answer {
        let outcome = match self.intent.job.scheduler {
            _ if self.config.sampling.source == SourceName::Sim => Ok(self.simulate()),
            Scheduler::Slurm => self.run::<slurm::Job>().await,
            _ => self.run::<kubernetes::Pod>().await,
        };
        outcome.unwrap_or_else(|problem| match self.intent.task {
            // It has not come to the ending, so that uses up none of the hour's.
            Task::End { .. } => Answer::Blocked(problem.to_string()),
            _ => Answer::Failed(problem.to_string()),
        })
    }

    /// The simulator's runs are always dry, so only reviews are asked for.
    fn simulate(&self) -> Answer {
        Answer::Reviewed(Box::new(Review {
            details: (*self.intent.details).clone(),
            running_for: Some(Duration::MAX),
            extend_command: extend_in_slurm(&self.intent.job.id),
            ..Review::default()
        }))
    }
}

fn extend_in_slurm(id: &str) -> String {
    format!("scontrol update JobId={id} Comment={LIMIT_COMMENT}")
}

/// Calls `tell` with what comes of each errand. None waits for another, or its grounds would age.
pub fn spawn(
    tell: impl Fn(JobId, Answer) + Clone + Send + 'static,
) -> std::io::Result<mpsc::UnboundedSender<Errand>> {
    let ((sender, mut errands), runtime) =
        (mpsc::unbounded_channel::<Errand>(), gpuwarden_net::runtime()?);
    let serve = async move {
        while let Some(errand) = errands.recv().await {
            let tell = tell.clone();
            spawn_local(async move {
                let answer = errand.answer().await;
                if !matches!(errand.intent.task, Task::Withdraw(_)) {
                    tell(errand.intent.job, answer);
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
pub fn examine(config: &Config) -> std::io::Result<Finding> {
    Ok(match owners::scheduler(config).filter(|_| config.owners.job_mapping_dir.is_none()) {
        Some(Source::Slurm) => slurm::examine(config),
        Some(_) => Finding::of(gpuwarden_net::runtime()?.block_on(kubernetes::examine())),
        None => Finding::Broken(Problem::new(
            "only jobs that Slurm or Kubernetes tells of can be ended",
            "Set owners.scheduler, or reaper.mode = \"off\"",
        )),
    })
}
