//! Reads `/proc/PID/cgroup` by its structure, wherever in the tree a site has put things.
//!
//! Each path is walked from the root, and the outermost job wins. Whoever is given a cgroup can
//! make any tree beneath it, so what lies deeper cannot be trusted.

use std::cmp::Reverse;

use gpuwarden_model::job::SchedulerKind;

use super::names::number_between;
use super::placement::Placement;
use super::{batch, containers};

pub(super) fn parse(file: &str, trust_nested_slurm: bool) -> Placement<'_> {
    // With cgroup v1 the job may show under one controller only, so every line is read.
    let paths = file.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    let mut placements: Vec<_> = paths.map(|path| parse_path(path, trust_nested_slurm)).collect();

    // Under another controller, a pod could make a tree that looks like a batch job's.
    let is_pod = |placement: &Placement| placement.scheduler == SchedulerKind::Kubernetes;
    if placements.iter().any(is_pod) {
        placements.retain(|placement| {
            is_pod(placement) || (trust_nested_slurm && placement.scheduler == SchedulerKind::Slurm)
        });
    }

    // The most trusted owner wins, then the longest path, and then the first line.
    placements
        .into_iter()
        .min_by_key(|placement| Reverse((placement.scheduler.cgroup_trust(), placement.path.len())))
        .unwrap_or_default()
}

fn parse_path(path: &str, trust_nested_slurm: bool) -> Placement<'_> {
    let path = path.strip_suffix(" (deleted)").unwrap_or(path);
    let segments = segments(path);
    let mut walk =
        PathWalk { placement: Placement { path, ..Placement::default() }, is_made_by_user: false };

    for depth in 0..segments.len() {
        let rest = &segments[depth..];
        if let Some(job) = batch::job(rest)
            && walk.trusts_batch_job(job.scheduler, trust_nested_slurm)
        {
            let Placement { pod_uid, container_id, .. } = walk.placement;
            return Placement { path, pod_uid, container_id, ..job };
        }
        walk.enter(rest);
    }
    walk.placement
}

fn segments(path: &str) -> Vec<&str> {
    let mut segments = Vec::new();
    for folder in path.split('/') {
        // Without systemd's help, containerd writes `slice:prefix:id` as one folder.
        if folder.contains(".slice:") {
            segments.extend(folder.splitn(3, ':'));
        } else {
            segments.push(folder);
        }
    }
    segments.retain(|segment| !segment.is_empty());
    segments
}

/// What the segments so far have said.
struct PathWalk<'a> {
    placement: Placement<'a>,
    /// Whether the walk is beneath a user's systemd, where that user can make any folder.
    is_made_by_user: bool,
}

impl<'a> PathWalk<'a> {
    fn trusts_batch_job(&self, scheduler: SchedulerKind, trust_nested_slurm: bool) -> bool {
        let may_be_nested = trust_nested_slurm && scheduler == SchedulerKind::Slurm;
        !self.is_made_by_user && (!self.placement.is_container() || may_be_nested)
    }

    /// Takes in the first of these segments.
    fn enter(&mut self, rest: &[&'a str]) {
        let segment = rest[0];
        let can_be_pod = !self.is_made_by_user && self.placement.pod_uid.is_none();

        if can_be_pod && let Some(pod_uid) = containers::pod_uid(segment) {
            self.enter_pod(pod_uid);
        } else if let Some(container) = containers::container_id(segment) {
            self.enter_container(container);
        } else if self.placement.is_container() {
            return;
        } else if let Some(name) = containers::named_container(rest) {
            self.placement.scheduler = SchedulerKind::Container;
            self.placement.job_id =
                if name.starts_with("lxc-") { self.unique(&name) } else { name };
        } else if segment.ends_with(".service") || segment.ends_with(".scope") {
            self.placement.scheduler = SchedulerKind::Systemd;
            self.placement.job_id = self.unique(segment);
        }

        let systemd_user = number_between(segment, "user@", ".service");
        let slice_user = number_between(segment, "user-", ".slice");
        self.is_made_by_user |= systemd_user.is_some();
        self.placement.uid = self.placement.uid.or(systemd_user).or(slice_user);
    }

    /// What came before is forgotten: a container around a pod is the node itself, as with kind.
    fn enter_pod(&mut self, pod_uid: String) {
        let pod = Placement::in_job(SchedulerKind::Kubernetes, &pod_uid);
        self.placement = Placement { path: self.placement.path, pod_uid: Some(pod_uid), ..pod };
    }

    fn enter_container(&mut self, container: containers::ContainerId<'a>) {
        self.placement.container_id.get_or_insert(container.id);
        if self.placement.is_container() {
            return;
        }

        // Seen from another container of its pod, the path lacks the pod's UID.
        let is_in_pod = container.has_kubernetes_runtime && !self.is_made_by_user;
        self.placement.scheduler =
            if is_in_pod { SchedulerKind::Kubernetes } else { SchedulerKind::Container };
        self.placement.job_id = container.id.into();
    }

    /// Each user's systemd can have a unit of any name.
    fn unique(&self, name: &str) -> String {
        match self.placement.uid {
            Some(uid) if self.is_made_by_user => format!("uid-{uid}:{name}"),
            _ => name.to_owned(),
        }
    }
}

#[cfg(test)]
mod tests;
