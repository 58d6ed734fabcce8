//! A real process in a real cgroup, found through the real `/proc`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuwarden_harness::{Agent, FakeNode, ProcessKind, TestProcess};

use crate::BINARY;

/// A cgroup that enables no controllers, and is removed when it is dropped.
struct Cgroup {
    root: PathBuf,
    leaf: PathBuf,
}

impl Cgroup {
    fn create(path: &str) -> Self {
        let mounts =
            ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/freezer"].map(Path::new);
        let mount = mounts.into_iter().find(|mount| mount.join("cgroup.procs").exists());
        let mount = mount.expect("a cgroup mount");

        let root = mount.join(format!("gpuwarden-test-{}", std::process::id()));
        let leaf = root.join(path);
        fs::create_dir_all(&leaf).unwrap();
        Self { root, leaf }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for folder in self.leaf.ancestors().take_while(|folder| folder.starts_with(&self.root)) {
            let _ = fs::remove_dir(folder);
        }
    }
}

#[test]
#[ignore = "needs root: run tests/system/run"]
fn a_process_that_is_moved_into_a_job_is_followed_there_and_out() {
    let cgroup = Cgroup::create("slurmstepd.scope/job_4242/step_0/user/task_0");
    let process = TestProcess::spawn(Command::new("sleep").arg("600"));
    let node = FakeNode::new(1);
    node.gpus[0].add_process(ProcessKind::Compute, process.pid(), 1 << 30);
    let agent = Agent::start(&mut node.run(BINARY, "host.proc = '/proc'"));
    agent.wait_for("gpu_job_info", 1.0);

    fs::write(cgroup.leaf.join("cgroup.procs"), process.pid().to_string()).unwrap();
    agent.wait_for(r#"gpu_job_info{scheduler="slurm",job_id="4242",user="root"}"#, 1.0);

    drop(process);
    let scrape = agent.wait_for(r#"gpu_job_info{job_id="unknown"}"#, 1.0);
    assert_eq!(scrape.get(r#"gpuwarden_source_errors_total{source="procfs"}"#), Some(0.0));
}
