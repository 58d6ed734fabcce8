//! The settings of slurm.conf that matter to the agent.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Settings {
    /// Whether `PrologFlags` gives every job a cgroup on each of its nodes, for as long as it runs.
    pub(super) contains_jobs: bool,
    /// Whether `PrivateData` hides each user's jobs from the others.
    pub(super) hides_jobs: bool,
}

impl Settings {
    /// From the output of `scontrol show config`.
    pub(super) fn parse(config: &str) -> Self {
        let has_flag = |setting: &str, flag: &str| {
            let mut lines = config.lines().filter_map(|line| line.split_once('='));
            lines.any(|(name, flags)| {
                name.trim() == setting && flags.split(',').any(|given| given.trim() == flag)
            })
        };
        Self {
            contains_jobs: has_flag("PrologFlags", "Contain"),
            hides_jobs: has_flag("PrivateData", "jobs"),
        }
    }
}
