//! What a process's cgroup says about it.

use gpuwarden_model::job::SchedulerKind;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Placement<'a> {
    pub(super) scheduler: SchedulerKind,
    /// Empty for `SchedulerKind::None`.
    pub(super) job_id: String,
    pub(super) path: &'a str,
    pub(super) step: Option<&'a str>,
    pub(super) uid: Option<u32>,
    pub(super) pod_uid: Option<String>,
    pub(super) container_id: Option<&'a str>,
}

impl Placement<'_> {
    pub(super) fn in_job(scheduler: SchedulerKind, job_id: &str) -> Self {
        Self { scheduler, job_id: job_id.into(), ..Self::default() }
    }

    /// Whether the job is a pod or a container.
    pub(super) fn is_container(&self) -> bool {
        matches!(self.scheduler, SchedulerKind::Kubernetes | SchedulerKind::Container)
    }
}
