//! Where the process at the other end of a socket runs, and whose job it is in.

use std::path::Path;
use std::time::Duration;

use gpuwarden_io::input;
use gpuwarden_model::job::{JobId, SchedulerKind};
use nix::errno::Errno;
use nix::time::ClockId;
use nix::unistd::{Pid, getsid};
use procfs::process::Process;
use tokio::net::unix::UCred;

use super::parse::parse;
use super::placement::Placement;
use super::proc_file;

/// The process that has connected to one of the agent's Unix sockets.
#[derive(Clone, Copy)]
pub struct Caller {
    /// 0 if it is outside our PID namespace.
    pid: i32,
    pub uid: u32,
    /// Since the boot.
    connected_at: Duration,
}

/// Where a caller runs, which decides whether its uid can be trusted.
#[derive(Clone, Debug, PartialEq)]
pub enum CallerLocation {
    Host,
    /// In a pod or a container whose creator could choose any uid.
    Container(JobId),
    /// We cannot see its process, or it has a PID namespace of an unknown kind.
    Unclear,
    /// Its process has ended, and another holds the connection.
    Gone,
}

impl Caller {
    /// Call it as the connection is accepted.
    pub fn of(credentials: UCred) -> Option<Self> {
        let connected_at = ClockId::CLOCK_BOOTTIME.now().ok()?.into();
        Some(Self { pid: credentials.pid()?, uid: credentials.uid(), connected_at })
    }

    /// It reads `/proc`, but not the user database.
    pub fn job(self, proc: &Path, trust_nested_slurm: bool) -> Option<JobId> {
        let process = self.process(proc).ok()?;
        let file = proc_file::read(&process, "cgroup").ok()?;
        let job = self.job_at(&parse(&file, trust_nested_slurm));
        (!job.is_unattributed()).then_some(job)
    }

    pub fn location(self, proc: &Path, trust_nested_slurm: bool) -> CallerLocation {
        let process = match self.process(proc) {
            Ok(process) => process,
            Err(location) => return location,
        };
        let Ok(file) = proc_file::read(&process, "cgroup") else { return CallerLocation::Gone };
        let Ok(status) = proc_file::read(&process, "status") else { return CallerLocation::Gone };
        // With cgroup v1, a process that is exiting shows at the root.
        if !is_running(&process) {
            return CallerLocation::Gone;
        }

        let placement = parse(&file, trust_nested_slurm);
        if self.could_choose_uid(&placement) && !contains_agent(&placement, proc) {
            CallerLocation::Container(self.job_at(&placement))
        } else if has_pid_namespace(&status) {
            CallerLocation::Unclear
        } else {
            CallerLocation::Host
        }
    }

    fn process(self, proc: &Path) -> Result<Process, CallerLocation> {
        let Ok(process) = Process::new_with_root(proc.join(self.pid.to_string())) else {
            let has_ended = getsid(Some(Pid::from_raw(self.pid))) == Err(Errno::ESRCH);
            return Err(if has_ended { CallerLocation::Gone } else { CallerLocation::Unclear });
        };
        let start_ticks = match process.stat() {
            Ok(stat) => stat.starttime,
            Err(procfs::ProcError::PermissionDenied(_)) => return Err(CallerLocation::Unclear),
            Err(_) => return Err(CallerLocation::Gone),
        };

        // A connection can outlive the process that made it, whose pid then goes to another.
        let start_seconds = start_ticks as f64 / procfs::ticks_per_second() as f64;
        if start_seconds > self.connected_at.as_secs_f64() {
            return Err(CallerLocation::Gone);
        }
        Ok(process)
    }

    fn job_at(self, placement: &Placement) -> JobId {
        if placement.scheduler == SchedulerKind::None {
            JobId::new(SchedulerKind::None, &format!("uid-{}", placement.uid.unwrap_or(self.uid)))
        } else {
            JobId::new(placement.scheduler, &placement.job_id)
        }
    }

    /// A user's rootless container, and a Slurm job in a pod, have a uid that was given to them.
    fn could_choose_uid(self, placement: &Placement) -> bool {
        let is_container = placement.is_container();
        if self.uid == 0 {
            is_container || placement.pod_uid.is_some() || placement.container_id.is_some()
        } else {
            is_container && placement.uid.is_none()
        }
    }
}

fn is_running(process: &Process) -> bool {
    const PF_EXITING: u32 = 4;
    process.stat().is_ok_and(|stat| stat.flags & PF_EXITING == 0)
}

/// Whether the agent is in that pod or container too, as when the whole node is a container.
fn contains_agent(placement: &Placement, proc: &Path) -> bool {
    let Ok(bytes) = input::read(proc.join("self/cgroup")) else { return false };
    let Ok(file) = String::from_utf8(bytes) else { return false };
    let agent = parse(&file, false);
    agent.scheduler == placement.scheduler && agent.job_id == placement.job_id
}

/// `NSpid` lists the process's pid in our namespace, and in each one nested within it.
fn has_pid_namespace(status: &str) -> bool {
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    pids.is_some_and(|pids| pids.split_whitespace().count() > 1)
}
