//! The jobs, users and data files that tests give to the agent.

use std::path::{Path, PathBuf};

use gpuwarden_harness::{FakeNode, ProcessKind};

/// A path under the real data, which is not in the repository.
pub fn real_data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data").join(path)
}

/// What `/proc/PID/cgroup` holds for a process of that Slurm job.
pub fn slurm_cgroup(job: u32) -> String {
    format!("0::/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0\n")
}

/// Starts a job of root's with one process on that GPU. The process's pid is the job's id.
pub fn start_slurm_job(node: &FakeNode, gpu: usize, job: u32, memory_bytes: u64) {
    node.start_process(job, 1, 0, &slurm_cgroup(job));
    node.gpus[gpu].add_process(ProcessKind::Compute, job, memory_bytes);
}

/// A user other than root, as whom this process may run a command.
pub fn ordinary_uid() -> u32 {
    let uid = nix::unistd::geteuid();
    if uid.is_root() { 40_000 } else { uid.as_raw() }
}
