//! Reviews, warns and ends jobs in their scheduler, as the engine asks.

use std::io;
use std::time::{Duration, Instant};

use gpuwarden_config::Config;
use gpuwarden_model::allocation::Problem;
use gpuwarden_model::job::{JobId, SchedulerKind};
use gpuwarden_model::reaper::{JobReview, ReaperReply, ReaperRequest, ReaperTask};
use gpuwarden_net::runtime;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};

use crate::diagnosis::Diagnosis;
use crate::registry;
pub use crate::scheduler::{FleetQuery, NotEnded};
use crate::scheduler::{JobNotice, JobQuery, ReviewedJob, Scheduler};

/// What the scheduler said, and what the GPUs showed, are no ground for an ending after this long.
const REVIEW_VALID_FOR: Duration = Duration::from_secs(10);

/// Checks in the newest readings that the job has been idle for that long.
pub type IdleCheck = Box<dyn Fn(Duration) -> Result<(), NotEnded> + Send>;

pub struct ReaperOrder {
    pub request: ReaperRequest,
    pub config: Box<Config>,
    pub check_idle: IdleCheck,
}

/// Calls `notify` with the reply to each order.
pub fn spawn(
    fleet_query: FleetQuery,
    notify: impl Fn(JobId, ReaperReply) + Clone + Send + 'static,
) -> io::Result<mpsc::UnboundedSender<ReaperOrder>> {
    let (sender, orders) = mpsc::unbounded_channel();
    let runtime = runtime()?;
    std::thread::Builder::new().name("reaper".into()).spawn(move || {
        LocalSet::new().block_on(&runtime, serve(orders, registry::for_job, fleet_query, notify));
    })?;
    Ok(sender)
}

/// Whether an ending would work. It changes nothing.
pub fn examine(config: &Config) -> io::Result<Diagnosis> {
    let scheduler = registry::for_allocations(config);
    Ok(runtime()?.block_on(scheduler.check_reaper(config)))
}

/// No order waits for another, because the readings behind it would grow old.
pub(crate) async fn serve(
    mut orders: mpsc::UnboundedReceiver<ReaperOrder>,
    scheduler_for: impl Fn(&Config, SchedulerKind) -> &'static dyn Scheduler,
    fleet_query: FleetQuery,
    notify: impl Fn(JobId, ReaperReply) + Clone + 'static,
) {
    while let Some(order) = orders.recv().await {
        let scheduler = scheduler_for(&order.config, order.request.job.scheduler);
        let notify = notify.clone();
        spawn_local(async move {
            let outcome = order.carry_out(scheduler, fleet_query).await;
            let reply = outcome.unwrap_or_else(|problem| order.reply_to_failure(&problem));
            if !matches!(order.request.task, ReaperTask::Withdraw(_)) {
                notify(order.request.job, reply);
            }
        });
    }
}

impl ReaperOrder {
    async fn carry_out(
        &self,
        scheduler: &dyn Scheduler,
        fleet_query: FleetQuery,
    ) -> Result<ReaperReply, Problem> {
        let began = Instant::now();
        let query = JobQuery { request: &self.request, config: &self.config, fleet_query };

        let Some(ReviewedJob { job, review }) = scheduler.find_job(query).await? else {
            return Ok(if self.request.task == ReaperTask::Review {
                ReaperReply::Reviewed(Box::default())
            } else {
                ReaperReply::Blocked("it is no longer running".into())
            });
        };

        match &self.request.task {
            ReaperTask::Review => Ok(ReaperReply::Reviewed(review.into())),
            ReaperTask::Warn(text) => job.notify(JobNotice::Warning, text).await,
            ReaperTask::Withdraw(text) => job.notify(JobNotice::Withdrawal, text).await,
            ReaperTask::End { reason, idle_for } => {
                if !self.is_unchanged(&review, *idle_for) {
                    return Ok(ReaperReply::Blocked("it changed at the last moment".into()));
                }
                Ok(job.end(reason, &|| self.last_check(*idle_for, began)).await)
            }
        }
    }

    /// Whether the scheduler still shows the job as the engine saw it when it decided.
    fn is_unchanged(&self, review: &JobReview, idle_for: Duration) -> bool {
        review.details == *self.request.details
            && review.obstacle.is_none()
            && review.running_for.is_some_and(|running_for| running_for >= idle_for)
            && review.other_nodes.is_none_or(|other_nodes| other_nodes.idle_for >= idle_for)
    }

    fn last_check(&self, idle_for: Duration, began: Instant) -> Result<(), NotEnded> {
        if began.elapsed() > REVIEW_VALID_FOR {
            return Err(NotEnded::TooSlow);
        }
        (self.check_idle)(idle_for)
    }

    fn reply_to_failure(&self, problem: &Problem) -> ReaperReply {
        match self.request.task {
            // The ending was never tried, so it does not count against the hourly limit.
            ReaperTask::End { .. } => ReaperReply::Blocked(problem.to_string()),
            ReaperTask::Review | ReaperTask::Warn(_) | ReaperTask::Withdraw(_) => {
                ReaperReply::Failed(problem.to_string())
            }
        }
    }
}
