//! The cgroup names of pods and containers, under both the systemd and the cgroupfs driver.

use super::names::{is_hex, is_number, is_uuid};

pub(super) struct ContainerId<'a> {
    pub(super) id: &'a str,
    /// Whether its runtime is one that only Kubernetes uses.
    pub(super) has_kubernetes_runtime: bool,
}

/// `podUID`, or `kubepods-…-podUID.slice` with underscores. A static pod has a hash for its UID.
pub(crate) fn pod_uid(segment: &str) -> Option<String> {
    let name = segment.strip_suffix(".slice").unwrap_or(segment);
    let (prefix, uid) = name.rsplit_once("pod")?;
    let uid = uid.replace('_', "-");

    let has_pod_prefix = prefix.is_empty() || prefix.contains("kubepods");
    let is_uid = is_uuid(&uid) || is_hex(&uid, 32);
    (has_pod_prefix && is_uid).then_some(uid)
}

/// `[RUNTIME-]ID[.scope]`.
pub(super) fn container_id(segment: &str) -> Option<ContainerId<'_>> {
    let name = segment.strip_suffix(".scope").unwrap_or(segment);
    let (runtime, id) = name.rsplit_once('-').unwrap_or(("", name));
    let has_kubernetes_runtime = matches!(runtime, "crio" | "cri-containerd");
    is_hex(id, 64).then_some(ContainerId { id, has_kubernetes_runtime })
}

/// Apptainer, Singularity and LXC have no container id.
pub(super) fn named_container(segments: &[&str]) -> Option<String> {
    if let Some(name) = segments.first()?.strip_prefix("lxc.payload.") {
        return Some(format!("lxc-{name}"));
    }

    let (runtime, name) = match *segments {
        [runtime @ ("apptainer" | "singularity" | "lxc"), name, ..] => (runtime, name),
        [scope, ..] => scope.strip_suffix(".scope")?.split_once('-')?,
        [] => return None,
    };
    let is_container = match runtime {
        "lxc" => true,
        "apptainer" | "singularity" => is_number(name),
        _ => false,
    };
    is_container.then(|| format!("{runtime}-{name}"))
}
