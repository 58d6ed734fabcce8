//! The cgroup names of pods and containers, under both the systemd and the cgroupfs driver.

use super::{is_hex, is_number, is_uuid};

/// `podUID`, or `kubepods-…-podUID.slice` with underscores. A static pod has a hash for its UID.
pub(in crate::owners) fn pod_uid(segment: &str) -> Option<String> {
    let (prefix, uid) = segment.strip_suffix(".slice").unwrap_or(segment).rsplit_once("pod")?;
    let uid = uid.replace('_', "-");
    ((prefix.is_empty() || prefix.contains("kubepods")) && (is_uuid(&uid) || is_hex(&uid, 32)))
        .then_some(uid)
}

/// `[RUNTIME-]ID[.scope]`. Also says whether the runtime is one that only Kubernetes uses.
pub(super) fn container_id(segment: &str) -> Option<(&str, bool)> {
    let name = segment.strip_suffix(".scope").unwrap_or(segment);
    let (runtime, id) = name.rsplit_once('-').unwrap_or(("", name));
    is_hex(id, 64).then_some((id, matches!(runtime, "crio" | "cri-containerd")))
}

/// Apptainer, Singularity and LXC have no container id.
pub(super) fn named_container(segments: &[&str]) -> Option<String> {
    let (runtime, name) = match *segments {
        [runtime @ ("apptainer" | "singularity" | "lxc"), name, ..] => (runtime, name),
        [payload, ..] if payload.starts_with("lxc.payload.") => {
            ("lxc", &payload["lxc.payload.".len()..])
        }
        [scope, ..] => scope.strip_suffix(".scope")?.split_once('-')?,
        [] => return None,
    };
    (runtime == "lxc" || (matches!(runtime, "apptainer" | "singularity") && is_number(name)))
        .then(|| format!("{runtime}-{name}"))
}
