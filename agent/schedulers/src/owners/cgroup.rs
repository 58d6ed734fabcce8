//! Reads `/proc/PID/cgroup` by its structure, wherever in the tree a site has put things.
//!
//! Each path is walked from the root, and the outermost job wins: whoever is given a cgroup can
//! make any tree beneath it, so what lies deeper is only that job's word.

mod batch;
mod containers;

use std::path::{Path, PathBuf};

use gpuwarden_model::job::SchedulerKind;

pub(super) use self::batch::slurm_job_id;
pub(super) use self::containers::pod_uid;

/// What a process's cgroup says about it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Placement<'a> {
    pub(super) scheduler: SchedulerKind,
    /// Empty for `SchedulerKind::None`.
    pub(super) job_id: String,
    pub(super) path: &'a str,
    pub(super) step: Option<&'a str>,
    pub(super) uid: Option<u32>,
    pub(super) pod_uid: Option<String>,
    pub(super) container_id: Option<&'a str>,
}

pub(super) fn parse(file: &str, trust_nested_slurm: bool) -> Placement<'_> {
    // With cgroup v1 the job may show under one controller only, so every line is read.
    let paths = file.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    let placements: Vec<_> = paths.map(|path| parse_path(path, trust_nested_slurm)).collect();
    let in_pod =
        placements.iter().any(|placement| placement.scheduler == SchedulerKind::Kubernetes);
    let believed = |placement: &Placement| match placement.scheduler {
        SchedulerKind::Kubernetes => true,
        SchedulerKind::Slurm if trust_nested_slurm => true,
        _ => !in_pod,
    };
    placements
        .into_iter()
        .filter(believed)
        .min_by_key(|placement| (placement.scheduler, std::cmp::Reverse(placement.path.len())))
        .unwrap_or_default()
}

fn parse_path(path: &str, trust_nested_slurm: bool) -> Placement<'_> {
    let path = path.strip_suffix(" (deleted)").unwrap_or(path);
    // containerd without systemd's help writes `slice:prefix:id` as one folder.
    let pieces = |folder| str::splitn(folder, if folder.contains(".slice:") { 3 } else { 1 }, ':');
    let segments: Vec<_> =
        path.split('/').flat_map(pieces).filter(|piece| !piece.is_empty()).collect();
    let mut found = Placement { path, ..Placement::default() };
    let mut made_by_user = false;

    for (depth, &segment) in segments.iter().enumerate() {
        let rest = &segments[depth..];
        let contained =
            matches!(found.scheduler, SchedulerKind::Kubernetes | SchedulerKind::Container);
        let in_pod = found.pod_uid.is_some();
        // Each user's own systemd can have a unit of any name.
        let user = found.uid.filter(|_| made_by_user);
        let unique = |name: &str| user.map_or(name.to_owned(), |uid| format!("uid-{uid}:{name}"));

        if let Some(job) = batch::job(rest).filter(|_| !made_by_user)
            && (!contained || (trust_nested_slurm && job.scheduler == SchedulerKind::Slurm))
        {
            return Placement {
                path,
                pod_uid: found.pod_uid,
                container_id: found.container_id,
                ..job
            };
        } else if let Some(uid) = containers::pod_uid(segment).filter(|_| !made_by_user && !in_pod)
        {
            // A container around a pod is the node itself, as with kind.
            let (job_id, pod_uid) = (uid.clone(), Some(uid));
            found = Placement {
                scheduler: SchedulerKind::Kubernetes,
                job_id,
                path,
                pod_uid,
                ..Placement::default()
            };
        } else if let Some((id, of_pod)) = containers::container_id(segment) {
            found.container_id.get_or_insert(id);
            if !contained {
                // Seen from another container of its pod, the path lacks the pod's UID.
                let of_pod = of_pod && !made_by_user;
                found.scheduler =
                    if of_pod { SchedulerKind::Kubernetes } else { SchedulerKind::Container };
                found.job_id = id.into();
            }
        } else if contained {
            continue;
        } else if let Some(name) = containers::named_container(rest) {
            found.scheduler = SchedulerKind::Container;
            found.job_id = if name.starts_with("lxc-") { unique(&name) } else { name };
        } else if segment.ends_with(".service") || segment.ends_with(".scope") {
            found.scheduler = SchedulerKind::Systemd;
            found.job_id = unique(segment);
        }

        let manager = number_between(segment, "user@", ".service");
        made_by_user |= manager.is_some();
        found.uid = found.uid.or(manager).or(number_between(segment, "user-", ".slice"));
    }
    found
}

/// The cgroups within one, with their names. A folder that has just gone has none.
pub(super) fn subfolders(folder: &Path) -> Vec<(PathBuf, String)> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders
        .filter_map(|entry| Some((entry.path(), entry.file_name().into_string().ok()?)))
        .collect()
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) fn is_uuid(text: &str) -> bool {
    text.len() == 36 && text.split('-').zip([8, 4, 4, 4, 12]).all(|(group, n)| is_hex(group, n))
}

fn number_between(segment: &str, prefix: &str, suffix: &str) -> Option<u32> {
    segment.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()
}

#[cfg(test)]
mod tests;
