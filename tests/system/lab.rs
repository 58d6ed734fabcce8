//! A real scheduler in namespaces of its own, started by a script in `lab/`.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpuwarden_harness::{Agent, FakeNode};
use nix::sched::{CloneFlags, setns};

use crate::BINARY;

/// Two at once would starve each other on a small machine.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

pub struct Lab {
    script: PathBuf,
    folder: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Lab {
    /// Also moves the calling thread into the lab's network, where the agent will listen.
    pub fn up(name: &str, variables: &[(&str, &str)]) -> Self {
        let turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let script =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/system/lab/{name}.sh"));
        let lab = Self { script, folder: tempfile::tempdir().unwrap(), _turn: turn };
        fs::set_permissions(lab.path(), Permissions::from_mode(0o755)).unwrap();
        let up = Command::new(&lab.script)
            .arg("up")
            .arg(lab.path())
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        assert!(up.status.success(), "{}", String::from_utf8_lossy(&up.stderr));
        let init = fs::read_to_string(lab.path().join("init.pid")).unwrap();
        let network = File::open(format!("/proc/{}/ns/net", init.split(' ').next().unwrap()));
        setns(network.unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        lab
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = gpuwarden_harness::command(self.path().join("exec"));
        command.arg(program).current_dir(self.path());
        command.env("SLURM_CONF", self.path().join("slurm.conf"));
        command.env("KUBECONFIG", self.path().join("api/admin.kubeconfig"));
        command.env("KUBECACHEDIR", self.path().join("api/cache"));
        command
    }

    /// Runs a script on the node, and returns what it prints.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.command("bash").args(["-euc", script]).output().unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Signals one of the lab's own daemons.
    pub fn signal(&self, daemon: &str, signal: &str) {
        self.sh(&format!("kill -{signal} $(cat /run/{daemon}.lab)"));
    }

    /// A subcommand on the node, which finds the scheduler by itself.
    pub fn gpuwarden(&self, node: &FakeNode, name: &str, settings: &str) -> Command {
        let proc = if settings.contains("host.proc") { "" } else { "host.proc = '/proc'" };
        node.configure(&format!("owners.scheduler = 'auto'\nserver.listen = '127.0.0.1:0'\nidle.after = '2s'\n{proc}\n{settings}"));
        let mut command = self.command(BINARY);
        command
            .args(node.command(BINARY, name).get_args())
            .env("LD_LIBRARY_PATH", node.library_folder());
        command
    }

    pub fn doctor(&self, node: &FakeNode) -> String {
        String::from_utf8(self.gpuwarden(node, "doctor", "").output().unwrap().stdout).unwrap()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let down = Command::new(&self.script).arg("down").arg(self.path()).status();
        assert!(down.is_ok_and(|status| status.success()) || std::thread::panicking());
    }
}

/// Waits until the job is on exactly these GPUs, by NVML's index.
#[track_caller]
pub fn wait_for_gpus(agent: &Agent, labels: &str, expected: &[u32]) {
    agent.scrape_until(&format!("{labels} on {expected:?}"), |scrape| {
        let series = scrape.all(&format!("gpu_job_info{{{labels}}}"));
        series
            .iter()
            .map(|own| own.labels["gpu"].parse::<u32>().unwrap())
            .eq(expected.iter().copied())
    });
}

/// The job in the status that has this text in that field.
#[track_caller]
pub fn job_status(agent: &Agent, field: &str, text: &str) -> serde_json::Value {
    let status = agent.get("/api/v1/status").json();
    status["jobs"].as_array().unwrap().iter().find(|job| job[field] == text).expect(text).clone()
}
