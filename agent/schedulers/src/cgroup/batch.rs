//! The cgroup trees of batch schedulers. Each function takes the path from one segment on.

use gpuwarden_model::job::SchedulerKind;

use super::names::{is_number, is_uuid, number_between};
use super::placement::Placement;

/// The job whose tree starts at the first of these segments.
pub(super) fn job<'a>(segments: &[&'a str]) -> Option<Placement<'a>> {
    let (&root, below) = segments.split_first()?;
    match root {
        // A build with several slurmds on one host adds the node's name.
        _ if root == "slurm" || root.starts_with("slurm_") => slurm(below),
        _ if root.contains("slurmstepd") && root.ends_with(".scope") => slurm(below),
        _ if root.starts_with("pbs") || root == "torque" => pbs(below),
        "lsf" | "lsf.slice" => lsf(below),
        "htcondor" | "htcondor.slice" | "condor.service" => htcondor(below),
        "nomad" | "nomad.slice" => nomad(below),
        _ => None,
    }
}

/// `[uid_N/]job_N[/step_S]`, or from 26.05 a SLUID in place of `job_N`.
fn slurm<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let uid = number_between(below.first()?, "uid_", "");
    let below_user = if uid.is_some() { &below[1..] } else { below };
    let (&job, below) = below_user.split_first()?;
    let id = slurm_job_id(job)?;
    let step = below.first().and_then(|step| step.strip_prefix("step_"));
    Some(Placement { uid, step, ..Placement::in_job(SchedulerKind::Slurm, id) })
}

/// The job's id or SLUID, if this is the name of a Slurm job's cgroup.
pub(crate) fn slurm_job_id(folder: &str) -> Option<&str> {
    if is_sluid(folder) {
        return Some(folder);
    }
    folder.strip_prefix("job_").filter(|id| is_number(id))
}

/// An `s` and 13 digits of Crockford's base 32.
fn is_sluid(name: &str) -> bool {
    let is_digit = |digit: char| {
        digit.is_ascii_digit() || (digit.is_ascii_uppercase() && !"ILOU".contains(digit))
    };
    name.strip_prefix('s').is_some_and(|digits| digits.len() == 13 && digits.chars().all(is_digit))
}

/// `123` or `123[7]` from the start of a name, with systemd's escapes for the brackets undone.
fn array_job_id(name: &str) -> Option<String> {
    let id = name.split('.').next()?.replace(r"\x5b", "[").replace(r"\x5d", "]");
    let is_valid = match id.strip_suffix(']') {
        Some(task) => {
            let (job, index) = task.split_once('[')?;
            is_number(job) && is_number(index)
        }
        None => is_number(&id),
    };
    is_valid.then_some(id)
}

/// `[jobid/|jobs/]ID.server`, or `pbspro-ID.server.slice`.
fn pbs<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let name = below.iter().find(|&&segment| !matches!(segment, "jobid" | "jobs"))?;
    let id = array_job_id(name).or_else(|| array_job_id(name.split_once('-')?.1))?;
    Some(Placement::in_job(SchedulerKind::Pbs, &id))
}

/// `CLUSTER/job.ID.PID.TIME`.
fn lsf<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let id =
        below.iter().take(2).find_map(|segment| array_job_id(segment.strip_prefix("job.")?))?;
    Some(Placement::in_job(SchedulerKind::Lsf, &id))
}

/// The execute folder and `slotN_M@host` in one name. It names the slot, not the job.
fn htcondor<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let name = below.first()?.split(['@', '.']).next()?;
    let slot = &name[name.rfind("slot")?..];
    let is_numbered = slot["slot".len()..].split('_').all(is_number);
    is_numbered.then(|| Placement::in_job(SchedulerKind::Htcondor, slot))
}

/// `[share/|reserve/]ALLOCATION.TASK[.scope]`.
fn nomad<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    below.iter().take(2).find_map(|segment| {
        let (allocation, task) = segment.split_at_checked(36).filter(|(id, _)| is_uuid(id))?;
        let step = task.trim_end_matches(".scope").get(1..);
        Some(Placement { step, ..Placement::in_job(SchedulerKind::Nomad, allocation) })
    })
}
