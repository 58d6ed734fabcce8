//! A job as `squeue` or `sacct` shows it.

/// The reasons for waiting that hold whichever nodes a job gets.
const TIME_LIMITS: [&str; 3] =
    ["PartitionTimeLimit", "QOSMaxWallDurationPerJobLimit", "AssocMaxWallDurationPerJobLimit"];

/// Its times are in Unix seconds.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueuedJob {
    /// As in `7` or `7_2`, which names a task and never its whole array.
    pub(crate) id: String,
    /// The id that the agent knows. An array's waiting tasks share one.
    pub(super) raw_id: String,
    pub(crate) user: String,
    pub(crate) name: String,
    pub(super) state: String,
    pub(super) submitted_at: u64,
    pub(super) started_at: Option<u64>,
    pub(super) ended_at: Option<u64>,
    /// Why it waits.
    pub(super) reason: String,
    pub(super) dependency: String,
    /// Whether it has several partitions or QOSes. Its reason is then of only one.
    pub(super) has_choices: bool,
    pub(super) has_gpus: bool,
}

impl QueuedJob {
    pub(crate) fn is_held(&self) -> bool {
        self.reason.starts_with("JobHeld")
    }

    pub(super) fn is_pending(&self) -> bool {
        self.state == "PENDING"
    }

    pub(super) fn is_array_task(&self) -> bool {
        self.id.contains('_')
    }

    pub(super) fn breaks_time_limit(&self) -> bool {
        TIME_LIMITS.contains(&self.reason.as_str())
    }

    /// Whether `defunct` may act on it. Cancelling one part of a heterogeneous job can cancel all.
    pub(super) fn is_candidate(&self) -> bool {
        let is_heterogeneous = self.id.contains('+');
        self.is_pending() && self.has_gpus && !is_heterogeneous
    }
}
