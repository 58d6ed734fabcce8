//! A job as the rules for findings see it at one step.

use std::time::Duration;

use gpuwarden_config::FindingsSettings;
use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::job::{JobId, SchedulerKind};

use crate::activity::Activity;
use crate::{GpuSnapshot, Idleness};

const SERVICE_KINDS: [&str; 4] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"];
const NOTEBOOK_WORDS: [&str; 3] = ["jupyter", "notebook", "sys/dashboard"];

/// The job on one GPU or MIG instance.
pub(crate) struct GpuView<'a> {
    pub(crate) gpu: &'a GpuSnapshot,
    /// Whether the scheduler gave it to the job.
    pub(crate) allocated: bool,
    pub(crate) is_shared: bool,
    pub(crate) activity: Activity,
    pub(crate) inactive_for: Duration,
    /// `None` while the processes cannot be listed.
    pub(crate) pids: Option<&'a [u32]>,
    pub(crate) memory_bytes: Option<u64>,
}

pub(crate) struct JobView<'a> {
    pub(crate) now: Duration,
    pub(crate) id: &'a JobId,
    pub(crate) details: &'a JobDetails,
    pub(crate) gpus: &'a [GpuView<'a>],
    pub(crate) idleness: Option<Idleness>,
    pub(crate) settings: &'a FindingsSettings,
}

impl JobView<'_> {
    pub(super) fn is_interactive(&self) -> bool {
        let details = self.details;
        let names = [&details.name, &details.pod_name, &details.workload_kind];
        let is_notebook =
            |name: &String| NOTEBOOK_WORDS.iter().any(|word| name.to_lowercase().contains(word));
        details.interactive == Some(true) || names.into_iter().flatten().any(is_notebook)
    }

    /// A service waits for requests, so its pauses are normal.
    pub(super) fn is_service(&self) -> bool {
        let is_systemd_service =
            self.id.scheduler == SchedulerKind::Systemd && self.id.id.ends_with(".service");
        let kind = self.details.workload_kind.as_deref();
        is_systemd_service || kind.is_some_and(|kind| SERVICE_KINDS.contains(&kind))
    }

    /// For how long the job has done no GPU work, if that is long enough to be idle.
    pub(super) fn idle_seconds(&self) -> Option<f64> {
        let idleness = self.idleness?;
        idleness.idle.then_some(idleness.inactive_for.as_secs_f64())
    }

    /// `findings.after`: how long a job is watched before anything is said of it.
    pub(super) fn min_watched_seconds(&self) -> f64 {
        self.settings.after.as_secs_f64()
    }
}
