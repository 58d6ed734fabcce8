//! Whose work is on each GPU: process, to cgroup, to job.
//!
//! Identity comes from the cgroup, which a process cannot choose, and never from its environment.

mod cgroup;
mod resolver;
mod simulated;

use std::sync::Arc;

pub(crate) use self::resolver::Resolver;
pub(crate) use self::simulated::simulated_owner;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
    Nomad,
    Htcondor,
    Kubernetes,
    Container,
    Systemd,
    #[default]
    None,
}

impl Scheduler {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
            Self::Lsf => "lsf",
            Self::Nomad => "nomad",
            Self::Htcondor => "htcondor",
            Self::Kubernetes => "kubernetes",
            Self::Container => "container",
            Self::Systemd => "systemd",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId {
    pub(crate) scheduler: Scheduler,
    pub(crate) id: Arc<str>,
}

impl JobId {
    pub(crate) fn new(scheduler: Scheduler, id: &str) -> Self {
        Self { scheduler, id: printable(id, MAX_LABEL_BYTES).into() }
    }
}

/// Who a process belongs to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Owner {
    pub(crate) job: JobId,
    pub(crate) user: Option<String>,
    /// The path that decided it.
    pub(crate) cgroup: Option<String>,
    pub(crate) step: Option<String>,
    pub(crate) pod_uid: Option<String>,
    pub(crate) container_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct OwnedProcess {
    pub(crate) pid: u32,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) owner: Arc<Owner>,
}

const MAX_LABEL_BYTES: usize = 128;

/// Users name their own cgroups, and the names end up in labels, logs and terminals.
fn printable(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].replace(char::is_control, "?")
}
