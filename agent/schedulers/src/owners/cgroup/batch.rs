//! The cgroup trees of batch schedulers. Each function takes the path from one segment on.

use gpuwarden_model::job::SchedulerKind;

use super::{Placement, is_number, is_uuid, number_between};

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

fn placement<'a>(scheduler: SchedulerKind, id: &str) -> Placement<'a> {
    Placement { scheduler, job_id: id.into(), ..Placement::default() }
}

/// `[uid_N/]job_N[/step_S]`, or from 26.05 a SLUID in place of `job_N`.
fn slurm<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let uid = number_between(below.first()?, "uid_", "");
    let (&job, below) = below[usize::from(uid.is_some())..].split_first()?;
    let id = slurm_job_id(job)?;
    let step = below.first().and_then(|step| step.strip_prefix("step_"));
    Some(Placement { uid, step, ..placement(SchedulerKind::Slurm, id) })
}

pub(in crate::owners) fn slurm_job_id(folder: &str) -> Option<&str> {
    let crockford = |c: char| c.is_ascii_digit() || (c.is_ascii_uppercase() && !"ILOU".contains(c));
    let is_sluid =
        folder.strip_prefix('s').is_some_and(|id| id.len() == 13 && id.chars().all(crockford));
    if is_sluid { Some(folder) } else { folder.strip_prefix("job_").filter(|id| is_number(id)) }
}

/// `123` or `123[7]` from the start of a name, with systemd's escapes for the brackets undone.
fn array_job_id(name: &str) -> Option<String> {
    let id = name.split('.').next()?.replace(r"\x5b", "[").replace(r"\x5d", "]");
    let (job, index) = id.strip_suffix(']').map_or(Some((&*id, "0")), |id| id.split_once('['))?;
    (is_number(job) && is_number(index)).then(|| id.clone())
}

/// `[jobid/|jobs/]ID.server`, or `pbspro-ID.server.slice`.
fn pbs<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let name = below.iter().find(|&&segment| !matches!(segment, "jobid" | "jobs"))?;
    let id = array_job_id(name).or_else(|| array_job_id(name.split_once('-')?.1))?;
    Some(placement(SchedulerKind::Pbs, &id))
}

/// `CLUSTER/job.ID.PID.TIME`.
fn lsf<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let id =
        below.iter().take(2).find_map(|segment| array_job_id(segment.strip_prefix("job.")?))?;
    Some(placement(SchedulerKind::Lsf, &id))
}

/// The execute folder and `slotN_M@host` in one name. It names the slot, not the job.
fn htcondor<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    let name = below.first()?.split(['@', '.']).next()?;
    let slot = &name[name.rfind("slot")?..];
    slot["slot".len()..].split('_').all(is_number).then(|| placement(SchedulerKind::Htcondor, slot))
}

/// `[share/|reserve/]ALLOCATION.TASK[.scope]`.
fn nomad<'a>(below: &[&'a str]) -> Option<Placement<'a>> {
    below.iter().take(2).find_map(|segment| {
        let (allocation, task) = segment.split_at_checked(36).filter(|(id, _)| is_uuid(id))?;
        let step = task.trim_end_matches(".scope").get(1..);
        Some(Placement { step, ..placement(SchedulerKind::Nomad, allocation) })
    })
}
