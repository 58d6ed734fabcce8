//! The list of schedulers, and which of them to ask for what.

use gpuwarden_config::{Config, SchedulerName, SourceName};
use gpuwarden_model::allocation::AllocationSource;
use gpuwarden_model::job::SchedulerKind;

use crate::cgroup::CgroupsOnly;
use crate::mapping_dir::MappingDir;
use crate::scheduler::Scheduler;
use crate::simulated::Simulated;

/// Makes both the list and the `match` from one line for each scheduler. So a name in the settings
/// without a line here does not compile, and neither does a line without a name.
macro_rules! register {
    ($($name:ident => $scheduler:expr,)+) => {
        const SCHEDULERS: &[&dyn Scheduler] = &[$(&$scheduler),+];

        /// The scheduler that the settings name, or else the first one that is detected.
        fn node_scheduler(config: &Config) -> Option<&'static dyn Scheduler> {
            match config.owners.scheduler {
                $(SchedulerName::$name => Some(&$scheduler),)+
                SchedulerName::Auto => first(|scheduler| scheduler.is_detected(config)),
                SchedulerName::None => None,
            }
        }
    };
}

// In the order of detection. Slurm comes first, because its nodes can be pods.
register! {
    Slurm => crate::slurm::Slurm,
    Kubernetes => crate::kubernetes::Kubernetes,
}

fn first(is_wanted: impl Fn(&dyn Scheduler) -> bool) -> Option<&'static dyn Scheduler> {
    SCHEDULERS.iter().copied().find(|scheduler| is_wanted(*scheduler))
}

fn is_simulated(config: &Config) -> bool {
    config.sampling.source == SourceName::Sim
}

/// The scheduler that runs this node, even if allocations come from the job-mapping folder.
pub fn detect_scheduler(config: &Config) -> Option<AllocationSource> {
    node_scheduler(config)?.source()
}

pub(crate) fn for_allocations(config: &Config) -> &'static dyn Scheduler {
    static MAPPING_DIR: MappingDir = MappingDir { node_scheduler };

    if is_simulated(config) {
        &Simulated
    } else if config.owners.job_mapping_dir.is_some() {
        &MAPPING_DIR
    } else {
        node_scheduler(config).unwrap_or(&CgroupsOnly)
    }
}

pub(crate) fn for_labels(config: &Config) -> &'static dyn Scheduler {
    if is_simulated(config) {
        return &Simulated;
    }
    node_scheduler(config).unwrap_or(&CgroupsOnly)
}

pub(crate) fn for_cordon(config: &Config) -> &'static dyn Scheduler {
    let is_auto = config.owners.scheduler == SchedulerName::Auto;
    let fallback = || first(|scheduler| is_auto && scheduler.is_cordon_fallback());
    node_scheduler(config).or_else(fallback).unwrap_or(&CgroupsOnly)
}

/// The scheduler whose job this is.
pub(crate) fn for_job(config: &Config, kind: SchedulerKind) -> &'static dyn Scheduler {
    if is_simulated(config) {
        return &Simulated;
    }
    first(|scheduler| scheduler.source().is_some_and(|source| source.lists(kind)))
        .unwrap_or(&CgroupsOnly)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_goes_to_its_scheduler_and_to_no_other() {
        let source_for = |kind| for_job(&Config::default(), kind).source();

        assert_eq!(source_for(SchedulerKind::Slurm), Some(AllocationSource::Slurm));
        assert_eq!(source_for(SchedulerKind::Kubernetes), Some(AllocationSource::Kubernetes));
        assert_eq!(source_for(SchedulerKind::Pbs), None);
        assert_eq!(source_for(SchedulerKind::Container), None);
    }

    #[test]
    fn slurm_is_chosen_where_kubernetes_is_detected_too() {
        let host = tempfile::tempdir().unwrap();
        let mut config = Config::default();
        config.host.cgroup = host.path().into();
        config.host.kubelet_socket = host.path().join("kubelet.sock");
        std::fs::write(&config.host.kubelet_socket, "").unwrap();
        std::fs::create_dir_all(host.path().join("system.slice/slurmstepd.scope")).unwrap();

        assert!(crate::kubernetes::Kubernetes.is_detected(&config));
        assert_eq!(detect_scheduler(&config), Some(AllocationSource::Slurm));
    }
}
