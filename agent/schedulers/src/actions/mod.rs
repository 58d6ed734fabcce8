//! Carries the engine's goal for the node out in the scheduler, and keeps it so. Jobs are `reaper`'s.

mod kubernetes;
pub mod reaper;
mod slurm;

use std::time::Duration;

use gpuwarden_config::{Config, MaxNodes, SchedulerName};
use gpuwarden_model::allocation::{AllocationSource, Problem};
use gpuwarden_model::cordon::{
    CordonMark, CordonOutcome, CordonStep, DesiredState, NodeState, plan,
};
use tokio::sync::{mpsc, oneshot};

use crate::owners::{self, Backoff, Diagnosis, jittered};

/// A store that hangs must not keep a failing node in service.
const STORE_PATIENCE: Duration = Duration::from_millis(400);

/// Between tries after a failure, and between tries for a place under the brake.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

const MAX_CONFLICTS: u32 = 8;

pub struct CordonOrder {
    pub goal: DesiredState,
    pub max_nodes: MaxNodes,
    /// Completes once the goal has been stored.
    pub stored: oneshot::Receiver<()>,
}

enum Setback {
    /// The node has changed since we looked.
    Conflict,
    Brake(String),
    Failed(Problem),
}

impl From<Problem> for Setback {
    fn from(problem: Problem) -> Self {
        Self::Failed(problem)
    }
}

fn brake(out: usize, limit: usize) -> Setback {
    Setback::Brake(format!(
        "{out} nodes are out on our account already, and cordon.max_nodes allows {limit}"
    ))
}

/// Each method acts on the node as it was at the last `look`, and can be repeated safely.
trait Scheduler {
    async fn look(&mut self) -> Result<NodeState, Problem>;
    async fn cordon(&mut self, mark: &CordonMark, limit: MaxNodes) -> Result<(), Setback>;
    async fn keep(&mut self, mark: &CordonMark, limit: MaxNodes) -> Result<(), Setback>;
    async fn release(&mut self) -> Result<(), Setback>;

    /// Shows, where the scheduler has a way to, whether the node has an incident.
    async fn announce(&mut self, _incident: Option<&CordonMark>) -> Result<(), Problem> {
        Ok(())
    }

    /// Returns when the node may have changed.
    async fn changed(&mut self);
}

async fn reconcile(
    scheduler: &mut impl Scheduler,
    goal: &DesiredState,
    limit: MaxNodes,
) -> CordonOutcome {
    let mut attempt = async || {
        let (next, standing) = plan(goal, &scheduler.look().await?);
        let done = match &next {
            CordonStep::Cordon(mark) => scheduler.cordon(mark, limit).await,
            CordonStep::Keep(mark) => scheduler.keep(mark, limit).await,
            CordonStep::Release => scheduler.release().await,
            CordonStep::Nothing => return Ok(standing),
        };
        let incident = if let DesiredState::Cordon(mark) | DesiredState::KeepCordoned(mark) = goal {
            Some(mark)
        } else {
            None
        };
        let announced = scheduler.announce(incident).await;
        done?;
        match announced {
            Err(problem) if incident.is_some() => tracing::warn!("{problem}"),
            announced => announced?,
        }
        Ok::<_, Setback>(standing)
    };
    for _ in 0..MAX_CONFLICTS {
        match attempt().await {
            Ok(standing) => return standing,
            Err(Setback::Conflict) => {}
            Err(Setback::Brake(why)) => return CordonOutcome::Blocked(why),
            Err(Setback::Failed(problem)) => return CordonOutcome::Failed(problem.to_string()),
        }
    }
    CordonOutcome::Failed(
        "others keep changing the node or the Leases while we write to them".into(),
    )
}

struct Errand<F> {
    orders: mpsc::UnboundedReceiver<CordonOrder>,
    goal: DesiredState,
    max_nodes: MaxNodes,
    backoff: Backoff,
    tell: F,
}

impl<F: Fn(DesiredState, CordonOutcome)> Errand<F> {
    /// Waits for `pause` or for a newer order. `None` once the agent stops.
    async fn wait(&mut self, pause: impl Future<Output = ()>) -> Option<()> {
        let mut order = tokio::select! {
            biased;
            order = self.orders.recv() => order?,
            () = pause => return Some(()),
        };
        while let Ok(newer) = self.orders.try_recv() {
            order = newer;
        }
        let _ = tokio::time::timeout(STORE_PATIENCE, order.stored).await;
        (self.goal, self.max_nodes, self.backoff) =
            (order.goal, order.max_nodes, Backoff::default());
        Some(())
    }

    async fn serve(&mut self, mut scheduler: impl Scheduler) -> Option<()> {
        while self.goal != DesiredState::Untouched {
            let standing = reconcile(&mut scheduler, &self.goal, self.max_nodes).await;
            (self.tell)(self.goal.clone(), standing.clone());
            let pause = match standing {
                // With nothing to put right, a scheduler that is down is not worth much asking.
                CordonOutcome::Failed(_) if self.goal == DesiredState::FindCordon => {
                    self.backoff.next(30 * LONGEST_WAIT)
                }
                CordonOutcome::Failed(_) => self.backoff.next(LONGEST_WAIT),
                CordonOutcome::Blocked(_) => LONGEST_WAIT.mul_f64(0.1 + 0.9 * fastrand::f64()),
                _ => {
                    self.wait(scheduler.changed()).await?;
                    continue;
                }
            };
            self.wait(tokio::time::sleep(pause)).await?;
        }
        Some(())
    }

    async fn run(mut self, config: &Config) -> Option<()> {
        loop {
            while self.goal == DesiredState::Untouched {
                self.wait(std::future::pending()).await?;
            }
            match detect(config) {
                Ok(AllocationSource::Slurm) => self.serve(slurm::Slurm::new(config)).await?,
                Ok(_) => self.serve(kubernetes::Kubernetes::new(config)).await?,
                Err(problem) => {
                    let is_idle = self.goal == DesiredState::FindCordon;
                    (self.tell)(
                        self.goal.clone(),
                        if is_idle {
                            CordonOutcome::Clear
                        } else {
                            CordonOutcome::Failed(problem.to_string())
                        },
                    );
                    self.wait(tokio::time::sleep(jittered(LONGEST_WAIT))).await?;
                }
            }
        }
    }
}

/// A node whose kubelet has gone has lost its socket, and is in need of a cordon all the same.
fn detect(config: &Config) -> Result<AllocationSource, Problem> {
    let has_kubeconfig =
        config.owners.scheduler == SchedulerName::Auto && std::env::var_os("KUBECONFIG").is_some();
    (owners::scheduler(config).or(has_kubeconfig.then_some(AllocationSource::Kubernetes)))
        .ok_or_else(|| {
            Problem::new(
                "there is no scheduler to cordon the node in",
                "Set owners.scheduler, or cordon.mode = \"off\"",
            )
        })
}

/// Calls `tell` with what comes of each goal, and again whenever that may have changed.
pub fn spawn(
    config: &Config,
    tell: impl Fn(DesiredState, CordonOutcome) + Send + 'static,
) -> std::io::Result<mpsc::UnboundedSender<CordonOrder>> {
    let (sender, orders) = mpsc::unbounded_channel();
    let errand = Errand {
        orders,
        goal: DesiredState::Untouched,
        max_nodes: config.cordon.max_nodes,
        backoff: Backoff::default(),
        tell,
    };
    let (config, runtime) = (config.clone(), gpuwarden_net::runtime()?);
    std::thread::Builder::new()
        .name("actions".into())
        .spawn(move || runtime.block_on(errand.run(&config)))?;
    Ok(sender)
}

/// Whether a cordon would work. It changes nothing.
pub fn examine(config: &Config) -> std::io::Result<Diagnosis> {
    let outcome = gpuwarden_net::runtime()?.block_on(async {
        match detect(config)? {
            AllocationSource::Slurm => slurm::Slurm::new(config).examine().await,
            _ => kubernetes::Kubernetes::new(config).examine().await,
        }
    });
    Ok(Diagnosis::of(outcome))
}
