//! What the settings leave to the host and the environment.

use std::path::{Path, PathBuf};

use super::{Config, SourceName};

impl Config {
    pub fn boot_id(&self) -> String {
        let read = |proc: &Path| std::fs::read_to_string(proc.join("sys/kernel/random/boot_id"));
        read(&self.host.proc).or_else(|_| read("/proc".as_ref())).unwrap_or_default().trim().into()
    }

    pub fn node_name(&self) -> String {
        let from_environment = || std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty());
        self.host.node_name.clone().or_else(from_environment).unwrap_or_else(|| {
            nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
        })
    }

    /// Where the database is. A simulated incident must never be found by a later, real run.
    pub fn records_dir(&self) -> PathBuf {
        match self.sampling.source {
            SourceName::Sim => self.state_dir().join("simulated"),
            _ => self.state_dir(),
        }
    }

    pub fn state_dir(&self) -> PathBuf {
        let of_user = || {
            let xdg =
                std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|p| p.is_absolute());
            xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        };
        self.state.dir.clone().unwrap_or_else(|| {
            let base = if nix::unistd::geteuid().is_root() { None } else { of_user() };
            base.unwrap_or_else(|| "/var/lib".into()).join("gpuwarden")
        })
    }
}
