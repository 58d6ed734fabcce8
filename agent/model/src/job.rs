//! Jobs and the processes that belong to them.

use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchedulerKind {
    Slurm,
    Pbs,
    Lsf,
    Nomad,
    Htcondor,
    /// One that only the job-mapping folder tells of.
    Other,
    Kubernetes,
    Container,
    Systemd,
    #[default]
    None,
}

impl SchedulerKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
            Self::Lsf => "lsf",
            Self::Nomad => "nomad",
            Self::Htcondor => "htcondor",
            Self::Other => "other",
            Self::Kubernetes => "kubernetes",
            Self::Container => "container",
            Self::Systemd => "systemd",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId {
    pub scheduler: SchedulerKind,
    pub id: Arc<str>,
}

impl JobId {
    pub fn new(scheduler: SchedulerKind, id: &str) -> Self {
        Self { scheduler, id: printable(id, MAX_LABEL_BYTES).into() }
    }

    /// Whether a process here may be any job's: it cannot be read, or Slurm gave it no cgroup.
    pub fn tells_nothing(&self) -> bool {
        matches!(
            (self.scheduler, &*self.id),
            (SchedulerKind::None, "unknown") | (SchedulerKind::Systemd, "slurmd.service")
        )
    }
}

/// Who a process belongs to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Owner {
    pub job: JobId,
    pub user: Option<String>,
    pub uid: Option<u32>,
    /// The path that decided it.
    pub cgroup: Option<String>,
    pub step: Option<String>,
    pub pod_uid: Option<String>,
    pub container_id: Option<String>,
    /// It serves the GPU's users, and is not one of them.
    pub is_daemon: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OwnedProcess {
    pub pid: u32,
    pub memory_bytes: Option<u64>,
    /// Since the list before.
    pub utilization: Option<f64>,
    pub owner: Arc<Owner>,
}

pub const MAX_LABEL_BYTES: usize = 128;

/// Users name their own cgroups, and the names end up in labels, logs and terminals.
pub fn printable(text: &str, max_bytes: usize) -> String {
    crate::text::plain(&text[..text.floor_char_boundary(max_bytes)])
}

impl std::fmt::Display for JobId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} job {}", self.scheduler.as_str(), self.id)
    }
}

/// Whether `name` is only the uid as text, for want of a name.
pub fn is_unnamed(name: &str, uid: u32) -> bool {
    name.parse() == Ok(uid)
}

/// The team of a job that has none.
pub const UNTAGGED: &str = "untagged";
