//! Carries the engine's goal for the node out in the scheduler, and keeps it so. Jobs are `reaper`'s.

mod kubernetes;
pub mod reaper;
mod slurm;

use std::time::Duration;

use gpuwarden_config::{Config, MaxNodes, SchedulerName};
use gpuwarden_model::allocation::{Problem, Source};
use gpuwarden_model::cordon::{Goal, Mark, Move, Standing, View, plan};
use tokio::sync::{mpsc, oneshot};

use crate::owners::{self, Backoff, Finding, jittered};

/// A store that hangs must not keep a failing node in service.
const STORE_PATIENCE: Duration = Duration::from_millis(400);

/// Between tries after a failure, and between tries for a place under the brake.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

const MAX_CONFLICTS: u32 = 8;

pub struct Order {
    pub goal: Goal,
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
    async fn look(&mut self) -> Result<View, Problem>;
    async fn cordon(&mut self, mark: &Mark, limit: MaxNodes) -> Result<(), Setback>;
    async fn keep(&mut self, mark: &Mark, limit: MaxNodes) -> Result<(), Setback>;
    async fn release(&mut self) -> Result<(), Setback>;

    /// Shows, where the scheduler has a way to, whether the node has an incident.
    async fn announce(&mut self, _incident: Option<&Mark>) -> Result<(), Problem> {
        Ok(())
    }

    /// Returns when the node may have changed.
    async fn changed(&mut self);
}

async fn reconcile(scheduler: &mut impl Scheduler, goal: &Goal, limit: MaxNodes) -> Standing {
    let mut attempt = async || {
        let (next, standing) = plan(goal, &scheduler.look().await?);
        let done = match &next {
            Move::Cordon(mark) => scheduler.cordon(mark, limit).await,
            Move::Keep(mark) => scheduler.keep(mark, limit).await,
            Move::Release => scheduler.release().await,
            Move::Nothing => return Ok(standing),
        };
        let incident =
            if let Goal::Out(mark) | Goal::Hold(mark) = goal { Some(mark) } else { None };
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
            Err(Setback::Brake(why)) => return Standing::Blocked(why),
            Err(Setback::Failed(problem)) => return Standing::Failed(problem.to_string()),
        }
    }
    Standing::Failed("others keep changing the node or the Leases while we write to them".into())
}

struct Errand<F> {
    orders: mpsc::UnboundedReceiver<Order>,
    goal: Goal,
    max_nodes: MaxNodes,
    backoff: Backoff,
    tell: F,
}

impl<F: Fn(Goal, Standing)> Errand<F> {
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
        while self.goal != Goal::Rest {
            let standing = reconcile(&mut scheduler, &self.goal, self.max_nodes).await;
            (self.tell)(self.goal.clone(), standing.clone());
            let pause = match standing {
                // With nothing to put right, a scheduler that is down is not worth much asking.
                Standing::Failed(_) if self.goal == Goal::Find => {
                    self.backoff.next(30 * LONGEST_WAIT)
                }
                Standing::Failed(_) => self.backoff.next(LONGEST_WAIT),
                Standing::Blocked(_) => LONGEST_WAIT.mul_f64(0.1 + 0.9 * fastrand::f64()),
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
            while self.goal == Goal::Rest {
                self.wait(std::future::pending()).await?;
            }
            match detect(config) {
                Ok(Source::Slurm) => self.serve(slurm::Slurm::new(config)).await?,
                Ok(_) => self.serve(kubernetes::Kubernetes::new(config)).await?,
                Err(problem) => {
                    let is_idle = self.goal == Goal::Find;
                    (self.tell)(
                        self.goal.clone(),
                        if is_idle {
                            Standing::Clear
                        } else {
                            Standing::Failed(problem.to_string())
                        },
                    );
                    self.wait(tokio::time::sleep(jittered(LONGEST_WAIT))).await?;
                }
            }
        }
    }
}

/// A node whose kubelet has gone has lost its socket, and is in need of a cordon all the same.
fn detect(config: &Config) -> Result<Source, Problem> {
    let has_kubeconfig =
        config.owners.scheduler == SchedulerName::Auto && std::env::var_os("KUBECONFIG").is_some();
    (owners::scheduler(config).or(has_kubeconfig.then_some(Source::Kubernetes))).ok_or_else(|| {
        Problem::new(
            "there is no scheduler to cordon the node in",
            "Set owners.scheduler, or cordon.mode = \"off\"",
        )
    })
}

/// Calls `tell` with what comes of each goal, and again whenever that may have changed.
pub fn spawn(
    config: &Config,
    tell: impl Fn(Goal, Standing) + Send + 'static,
) -> std::io::Result<mpsc::UnboundedSender<Order>> {
    let (sender, orders) = mpsc::unbounded_channel();
    let errand = Errand {
        orders,
        goal: Goal::Rest,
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
pub fn examine(config: &Config) -> std::io::Result<Finding> {
    let outcome = gpuwarden_net::runtime()?.block_on(async {
        match detect(config)? {
            Source::Slurm => slurm::Slurm::new(config).examine().await,
            _ => kubernetes::Kubernetes::new(config).examine().await,
        }
    });
    Ok(Finding::of(outcome))
}
