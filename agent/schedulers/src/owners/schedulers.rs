//! Finds out whom to ask about allocations, and keeps asking on a thread of its own.

use std::path::Path;
use std::time::Duration;

use gpuwarden_config::{Config, SchedulerName, SourceName};
use gpuwarden_model::allocation::{AllocationSource, Allocations, Problem};
use gpuwarden_net::runtime;

use super::{folder, kubernetes, simulated, slurm};

/// A scheduler's daemon may start after the agent.
const DETECT_EVERY: Duration = Duration::from_secs(5);
const READ_FOLDER_EVERY: Duration = Duration::from_secs(1);
const FOLDER_TIMEOUT: Duration = Duration::from_secs(3);

/// Passes on only what is news.
pub(super) struct Reporter {
    last: Option<Allocations>,
    tell: Box<dyn Fn(Allocations) + Send>,
}

impl Reporter {
    pub(super) fn report(&mut self, allocations: Allocations) {
        if self.last.as_ref() != Some(&allocations) {
            (self.tell)(self.last.insert(allocations).clone());
        }
    }
}

fn detect(config: &Config) -> Option<AllocationSource> {
    match config.owners.job_mapping_dir {
        _ if config.sampling.source == SourceName::Sim => None,
        Some(_) => Some(AllocationSource::Folder),
        None => scheduler(config),
    }
}

/// Slurm or Kubernetes.
pub fn scheduler(config: &Config) -> Option<AllocationSource> {
    let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    match config.owners.scheduler {
        SchedulerName::Slurm => Some(AllocationSource::Slurm),
        SchedulerName::Kubernetes => Some(AllocationSource::Kubernetes),
        SchedulerName::Auto if slurm::is_here(config) => Some(AllocationSource::Slurm),
        SchedulerName::Auto if in_pod || config.host.kubelet_socket.exists() => {
            Some(AllocationSource::Kubernetes)
        }
        SchedulerName::Auto | SchedulerName::None => None,
    }
}

fn read_folder(config: &Config) -> Allocations {
    let owners = &config.owners;
    folder::read(
        owners.job_mapping_dir.as_deref().unwrap_or(Path::new("")),
        owners.job_mapping_scheduler.into(),
    )
}

/// The folder may be on a mount that hangs, which is reported while the read goes on.
async fn report_if_it_hangs(
    read: impl FnOnce() -> Allocations + Send + 'static,
    hides_jobs: bool,
    reporter: &mut Reporter,
) -> Allocations {
    let mut read = tokio::task::spawn_blocking(read);
    if let Ok(Ok(allocations)) = tokio::time::timeout(FOLDER_TIMEOUT, &mut read).await {
        return allocations;
    }
    let problem = Problem::new("reading owners.job_mapping_dir hangs", "Check its file system");
    let unknown = Allocations {
        hides_jobs,
        ..Allocations::of(AllocationSource::Folder, Vec::new(), Some(problem))
    };
    reporter.report(unknown.clone());
    read.await.unwrap_or(unknown)
}

/// Calls `tell` with the allocations, and again whenever they change.
pub fn follow(config: &Config, tell: impl Fn(Allocations) + Send + 'static) -> std::io::Result<()> {
    if config.sampling.source == SourceName::Sim {
        tell(simulated::allocations());
        return Ok(());
    }
    let (config, runtime) = (config.clone(), runtime()?);
    let mut reporter = Reporter { last: None, tell: Box::new(tell) };
    let follow = async move {
        let mut private_data = None;
        loop {
            let (allocations, wait) = match detect(&config) {
                Some(AllocationSource::Slurm) => {
                    return slurm::follow(&config, &mut reporter).await;
                }
                Some(AllocationSource::Kubernetes) => {
                    return kubernetes::follow(&config, &mut reporter).await;
                }
                Some(AllocationSource::Folder) => {
                    if private_data.is_none() && scheduler(&config) == Some(AllocationSource::Slurm)
                    {
                        private_data = Some(slurm::PrivateData::follow());
                    }
                    let hides_jobs =
                        private_data.as_ref().is_some_and(slurm::PrivateData::hides_jobs);
                    let config = config.clone();
                    let read = move || Allocations { hides_jobs, ..read_folder(&config) };
                    (report_if_it_hangs(read, hides_jobs, &mut reporter).await, READ_FOLDER_EVERY)
                }
                None => (Allocations::default(), DETECT_EVERY),
            };
            reporter.report(allocations);
            tokio::time::sleep(wait).await;
        }
    };
    std::thread::Builder::new().name("scheduler".into()).spawn(move || runtime.block_on(follow))?;
    Ok(())
}

/// What `doctor` says of one thing.
pub enum Diagnosis {
    Fine(String),
    Advice(Problem),
    Broken(Problem),
}

impl Diagnosis {
    pub fn of(outcome: Result<String, Problem>) -> Self {
        outcome.map_or_else(Self::Broken, Self::Fine)
    }
}

/// Asks the source once, as `follow` would.
pub fn examine(config: &Config) -> std::io::Result<(&'static str, Vec<Diagnosis>)> {
    let source = detect(config);
    let findings = match source {
        Some(AllocationSource::Slurm) => runtime()?.block_on(slurm::examine(config)),
        Some(AllocationSource::Kubernetes) => runtime()?.block_on(kubernetes::examine(config)),
        Some(AllocationSource::Folder) => {
            let Allocations { jobs, problem, .. } = read_folder(config);
            vec![Diagnosis::of(problem.map_or(Ok(format!("lists {} jobs", jobs.len())), Err))]
        }
        None => vec![Diagnosis::Fine("none is asked, so jobs are known by their processes".into())],
    };
    Ok((source.map_or("scheduler", AllocationSource::as_str), findings))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_hangs_is_reported_before_its_read_returns() {
        let (tell, told) = std::sync::mpsc::channel();
        let tell = Box::new(move |allocations| tell.send(allocations).unwrap());
        let mut reporter = Reporter { last: None, tell };
        let read = move || {
            let reported: Allocations = told.recv().unwrap();
            assert!(reported.hides_jobs && reported.problem.unwrap().found.contains("hangs"));
            Allocations::of(AllocationSource::Folder, Vec::new(), None)
        };
        let allocations =
            runtime().unwrap().block_on(report_if_it_hangs(read, true, &mut reporter));
        assert_eq!(allocations.problem, None);
    }
}
