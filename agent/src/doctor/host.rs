//! Checks what the agent needs of the host, apart from the driver.

use std::io::{self, Write};
use std::os::unix::net::SocketAddr;
use std::path::Path;

use gpuwarden_config::{Config, SourceName};
use gpuwarden_store::StoreError;
use gpuwarden_store::state_dir::CONTROL_SOCKET;

use super::check::Check;
use crate::checkpoint::AgentCheckpoint;
use crate::kernel_log;

/// The kernel gives its first PID namespace this fixed number.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";

pub(crate) fn pid_namespace(config: &Config) -> Check {
    let check = |found: &str| Check::new("PID namespace", found);
    if config.sampling.source == SourceName::Sim {
        return check("not needed by the simulator");
    }

    let link = config.host.proc.join("self/ns/pid");
    match link.read_link() {
        Ok(namespace) if namespace.as_os_str() == HOST_PID_NAMESPACE => {
            check("the agent can see all of the host's processes")
        }
        Ok(_) => {
            check("the agent is not in the host's namespace, so NVML hides all other processes")
                .with_fix("Set hostPID: true on the pod, or run the container with --pid=host")
        }
        Err(error) => check(&format!("cannot read {}: {error}", link.display()))
            .with_fix("Set host.proc to the /proc of the namespace that the agent runs in"),
    }
}

pub(super) fn kernel_log(config: &Config) -> Check {
    let check = |found: &str| Check::new("kernel log", found);
    let Some(path) = config.kernel_log() else {
        if config.sampling.source == SourceName::Sim {
            return check("not needed by the simulator");
        }
        let found = "not in use, so the agent cannot see NVSwitch faults, the Xids of a GPU that \
                     never started, or whether an NVLink Xid is fatal";
        return check(found)
            .with_note("Set host.kernel_log. A pod must be privileged to read /dev/kmsg");
    };

    match kernel_log::open(path) {
        Ok(_) => check(&format!("{} can be read", path.display())),
        Err(error) => check(&format!("cannot read {}: {error}", path.display()))
            .with_fix(kernel_log::advice(&error)),
    }
}

pub(super) fn state_dir(config: &Config) -> Check {
    let dir = config.state_dir();
    let check = |found: &str| Check::new("state folder", format!("{} {found}", dir.display()));
    if SocketAddr::from_pathname(dir.join(CONTROL_SOCKET)).is_err() {
        return check("is too long a path to hold a socket").with_fix("Choose a shorter state.dir");
    }

    // The agent creates what is missing, so the nearest folder that exists decides.
    let absolute = std::path::absolute(&dir).unwrap_or_default();
    let nearest = absolute.ancestors().find(|folder| folder.exists()).unwrap_or(&dir);
    match write_test_file(nearest) {
        Ok(()) if dir.exists() => check("can be written"),
        Ok(()) => check("can be created"),
        Err(error) => {
            let fix = "Run this as the agent's user, or set state.dir to a folder that this user \
                       can write and that has free space";
            check(&format!("cannot be written: {}", error.kind())).with_fix(fix)
        }
    }
}

/// An empty file can be created on a full disk, so this writes a byte.
fn write_test_file(folder: &Path) -> io::Result<()> {
    tempfile::tempfile_in(folder)?.write_all(b"\n")
}

pub(super) fn database(config: &Config) -> Check {
    let check = |found: &str| Check::new("database", found);
    match gpuwarden_store::read::<AgentCheckpoint>(&config.records_dir()) {
        Ok(saved) => match saved.checkpoint.engine.facts.cordon.open {
            Some(open) => check(&format!("incident {} is open", open.incident.id))
                .with_note("See `gpuwarden incidents`"),
            None => check("no incident is open"),
        },
        Err(error @ StoreError::Corrupt(_)) => check(&error.to_string())
            .with_fix("Restart the agent, which saves what can be read to a new file"),
        Err(error) => check(&format!("cannot be read: {error}")).with_fix(
            "Run this as the agent's user, with the same release of gpuwarden as the agent",
        ),
    }
}
