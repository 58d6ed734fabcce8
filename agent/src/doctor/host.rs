//! Checks what the agent needs of the host, beside the driver.

use gpuwarden_config::{Config, SourceName};
use gpuwarden_store as store;
use gpuwarden_store::state_dir::CONTROL_SOCKET;

use super::Check;
use crate::kernel_log;

/// The kernel gives its first PID namespace this fixed number.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";

pub(crate) fn pid_namespace(config: &Config) -> Check {
    let check = |found: &str| Check::fine("PID namespace", found);
    let link = config.host.proc.join("self/ns/pid");
    match link.read_link() {
        _ if config.sampling.source == SourceName::Sim => check("not needed by the simulator"),
        Ok(namespace) if namespace.as_os_str() == HOST_PID_NAMESPACE => check("the host's"),
        Ok(_) => check("not the host's, so NVML silently leaves out every process outside it")
            .fix("Set hostPID: true on the pod, or run the container with --pid=host"),
        Err(error) => check(&format!("cannot read {}: {error}", link.display()))
            .fix("Set host.proc to the /proc of the namespace that the agent runs in"),
    }
}

pub(super) fn kernel_log(config: &Config) -> Check {
    let check = |found: String| Check::fine("kernel log", found);
    let Some(path) = config.kernel_log() else {
        return match config.sampling.source {
            SourceName::Sim => check("not needed by the simulator".into()),
            _ => check("not in use, so NVSwitches' faults, the Xids of a GPU that never answered, and whether an NVLink Xid is fatal are not seen".into())
                .note("Set host.kernel_log. A pod must be privileged to read /dev/kmsg"),
        };
    };
    match kernel_log::open(path) {
        Ok(_) => check(format!("{} can be read", path.display())),
        Err(error) => check(format!("cannot read {}: {error}", path.display()))
            .fix(kernel_log::advice(&error)),
    }
}

pub(super) fn state_dir(config: &Config) -> Check {
    let dir = config.state_dir();
    let check = |found: &str| Check::fine("state folder", format!("{} {found}", dir.display()));
    if std::os::unix::net::SocketAddr::from_pathname(dir.join(CONTROL_SOCKET)).is_err() {
        return check("is too long a path to hold a socket").fix("Choose a shorter state.dir");
    }
    // The agent makes what is missing, so the nearest folder that exists decides.
    let absolute = std::path::absolute(&dir).unwrap_or_default();
    let nearest = absolute.ancestors().find(|own| own.exists()).unwrap_or(&dir);
    match tempfile::tempfile_in(nearest).and_then(|mut file| std::io::Write::write_all(&mut file, b"\n")) {
        Ok(()) => check(if dir.exists() { "can be written" } else { "can be made" }),
        Err(error) => check(&format!("cannot be written: {}", error.kind()))
            .fix("Run this as the agent's user, or set state.dir to a folder of that user's with room in it"),
    }
}

pub(super) fn database(config: &Config) -> Check {
    let check = |found: String| Check::fine("database", found);
    match store::read::<crate::checkpoint::AgentCheckpoint>(&config.records_dir()) {
        Ok(saved) => match saved.checkpoint.memory.facts.cordon.open {
            Some(open) => check(format!("incident {} is open", open.incident.id))
                .note("See `gpuwarden incidents`"),
            None => check("no incident is open".into()),
        },
        Err(error @ store::StoreError::Corrupt(_)) => check(error.to_string())
            .fix("Restart the agent, which saves what can be read to a new file"),
        Err(error) => check(format!("cannot be read: {error}"))
            .fix("Run this as the agent's user, and of its release"),
    }
}
