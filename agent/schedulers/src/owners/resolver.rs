//! Finds each pid's owner in `/proc`, and remembers it for as long as the pid is the same process.

use std::collections::HashMap;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::OwnersSettings;
use gpuwarden_model::job::{JobId, MAX_LABEL_BYTES, Owner, SchedulerKind, printable};
use procfs::process::{Process, Stat};
use procfs::{ProcError, ProcResult};

use super::cgroup::{self, Placement};
use super::user_name;

/// How long a cgroup is believed. A process can be moved, as `pam_slurm_adopt` does. This is just
/// under the five seconds between two lists of a quiet GPU's processes.
const RECHECK_AFTER: Duration = Duration::from_millis(4_500);

/// The driver lists a process for a moment after it has ended. Only a pid that stays unreadable
/// for longer than this is reported as unknown.
const EXIT_GRACE: Duration = Duration::from_millis(1500);

/// A pid that no GPU has listed for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(30);

const MAX_PATH_BYTES: usize = 512;

/// The kernel cuts a process's name to this.
const MAX_NAME_BYTES: usize = 15;

pub struct Resolver {
    proc: PathBuf,
    settings: OwnersSettings,
    pids: HashMap<u32, Entry>,
    unknown: Arc<Owner>,
    errors: u64,
}

#[derive(Default)]
struct Entry {
    listed_at: Duration,
    unreadable_since: Option<Duration>,
    known: Option<Known>,
    stamp: Option<Stamp>,
}

/// The inode of a process's `stat`, and when that was made. A new process never has an old one.
type Stamp = (u64, i64, i64);

struct Known {
    start_time: u64,
    checked_at: Duration,
    owner: Arc<Owner>,
}

impl Known {
    fn is_fresh(&self, now: Duration) -> bool {
        now.saturating_sub(self.checked_at) < RECHECK_AFTER
    }
}

impl Resolver {
    pub fn new(proc: PathBuf) -> Self {
        let unknown = Owner { job: JobId::new(SchedulerKind::None, "unknown"), ..Owner::default() };
        Self {
            proc,
            settings: OwnersSettings::default(),
            pids: HashMap::new(),
            unknown: unknown.into(),
            errors: 0,
        }
    }

    /// Call before each round of `owner`.
    pub fn begin_round(&mut self, now: Duration, settings: &OwnersSettings) {
        if self.settings != *settings {
            self.settings = settings.clone();
        }
        self.pids.retain(|_, entry| now.saturating_sub(entry.listed_at) < FORGET_AFTER);
    }

    /// `None` for a process that ended before it could be read.
    pub fn owner(&mut self, pid: u32, now: Duration) -> Option<Arc<Owner>> {
        let entry = self.pids.entry(pid).or_default();
        entry.listed_at = now;
        let folder = self.proc.join(pid.to_string());
        let stamp = folder
            .join("stat")
            .metadata()
            .ok()
            .map(|own| (own.ino(), own.ctime(), own.ctime_nsec()));
        let is_same =
            std::mem::replace(&mut entry.stamp, stamp) == stamp && entry.unreadable_since.is_none();
        if let Some(known) =
            entry.known.as_ref().filter(|own| is_same && stamp.is_some() && own.is_fresh(now))
        {
            return Some(known.owner.clone());
        }
        let read = Process::new_with_root(folder)
            .and_then(|process| refresh(&mut entry.known, &process, now, &self.settings));
        if let Err(error) = read {
            self.errors += u64::from(!matches!(error, ProcError::NotFound(_)));
            if now.saturating_sub(*entry.unreadable_since.get_or_insert(now)) > EXIT_GRACE {
                return Some(self.unknown.clone());
            }
        } else {
            entry.unreadable_since = None;
        }
        entry.known.as_ref().map(|known| known.owner.clone())
    }

    /// Reads that failed for another reason than that the process had gone, since the last call.
    pub fn take_errors(&mut self) -> u64 {
        std::mem::take(&mut self.errors)
    }
}

/// `process` holds its folder open, so all that is read here is of one process, or fails.
fn refresh(
    known: &mut Option<Known>,
    process: &Process,
    now: Duration,
    settings: &OwnersSettings,
) -> ProcResult<()> {
    let Stat { starttime: start_time, comm: name, .. } = process.stat()?;
    known.take_if(|known| known.start_time != start_time);
    if known.as_ref().is_some_and(|known| known.is_fresh(now)) {
        return Ok(());
    }
    let file = read(process, "cgroup")?;
    let placement = cgroup::parse(&file, settings.trust_nested_slurm);
    let is_daemon = is_daemon(&name, &placement, &settings.daemons);
    let owner = match known.as_ref().map(|known| &known.owner) {
        // With cgroup v1, a process that is exiting shows at the root.
        Some(owner) if placement.path == "/" => owner.clone(),
        Some(owner) if is_unchanged(owner, &placement) && owner.is_daemon == is_daemon => {
            owner.clone()
        }
        _ => Arc::new(Owner { is_daemon, ..describe(placement, process)? }),
    };
    *known = Some(Known { start_time, checked_at: now, owner });
    Ok(())
}

/// A process chooses its own name, so none in a batch job or a user's session is believed.
fn is_daemon(name: &str, placement: &Placement, daemons: &[String]) -> bool {
    let is_users = placement.scheduler < SchedulerKind::Kubernetes || placement.uid.is_some();
    !is_users && daemons.iter().any(|own| own[..own.floor_char_boundary(MAX_NAME_BYTES)] == *name)
}

fn is_unchanged(owner: &Owner, placement: &Placement) -> bool {
    owner.job.scheduler == placement.scheduler
        && owner.cgroup.as_deref() == Some(placement.path)
        && owner.user == owner.uid.map(user_name)
}

pub(super) fn describe(placement: Placement, process: &Process) -> ProcResult<Owner> {
    let uid = match placement.uid {
        Some(uid) => Some(uid),
        // A pod's uid is its image's choice, and names nobody on this host.
        None if placement.scheduler == SchedulerKind::Kubernetes => None,
        None => real_uid(&read(process, "status")?),
    };
    let id = match (placement.scheduler, uid) {
        (SchedulerKind::None, Some(uid)) => format!("uid-{uid}"),
        (SchedulerKind::None, None) => "unknown".into(),
        _ => placement.job_id,
    };
    Ok(Owner {
        job: JobId::new(placement.scheduler, &id),
        user: uid.map(user_name),
        uid,
        cgroup: Some(printable(placement.path, MAX_PATH_BYTES)),
        step: placement.step.map(|step| printable(step, MAX_LABEL_BYTES)),
        pod_uid: placement.pod_uid,
        container_id: placement.container_id.map(str::to_owned),
        is_daemon: false,
    })
}

/// procfs's own parsers for these files refuse names that are not UTF-8, which any user can choose.
pub(super) fn read(process: &Process, name: &str) -> ProcResult<String> {
    let mut bytes = Vec::with_capacity(2048);
    process.open_relative(name)?.take(1 << 20).read_to_end(&mut bytes).map_err(|error| {
        let ended = error.raw_os_error() == Some(nix::errno::Errno::ESRCH as i32);
        if ended { ProcError::NotFound(None) } else { error.into() }
    })?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn real_uid(status: &str) -> Option<u32> {
    status
        .lines()
        .find_map(|line| line.strip_prefix("Uid:"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests;
