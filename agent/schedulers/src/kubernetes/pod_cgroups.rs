//! Finds the pods that have a cgroup. That shows which of them run without asking anyone.

use std::collections::BTreeSet;
use std::path::Path;

use crate::cgroup::pod_uid;
use crate::cgroup::tree::{Subfolder, subfolders};

/// Enough for a controller, the kubelet's slice, `kubepods` and a quality-of-service class.
const MAX_DEPTH: u32 = 4;

/// The pods' UIDs, under cgroup v1 or v2. `None` if the kubelet's tree is not there.
pub(super) fn pod_cgroups(mount: &Path) -> Option<BTreeSet<String>> {
    let mut search = CgroupSearch::default();
    search.visit(mount, MAX_DEPTH);
    (search.has_kubepods || !search.uids.is_empty()).then_some(search.uids)
}

#[derive(Default)]
struct CgroupSearch {
    has_kubepods: bool,
    uids: BTreeSet<String>,
}

impl CgroupSearch {
    fn visit(&mut self, folder: &Path, depth_left: u32) {
        for Subfolder { path, name } in subfolders(folder) {
            self.has_kubepods |= name.contains("kubepods");
            if let Some(uid) = pod_uid(&name) {
                self.uids.insert(uid);
            } else if depth_left > 0 && may_hold_pods(&name) {
                self.visit(&path, depth_left - 1);
            }
        }
    }
}

fn may_hold_pods(folder: &str) -> bool {
    folder.contains("kube") || ["cpu", "pids", "burstable", "besteffort"].contains(&folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_cgroups_are_found_under_both_drivers() {
        let mount = tempfile::tempdir().unwrap();
        assert_eq!(pod_cgroups(mount.path()), None);
        let [first, second] =
            ["a", "b"].map(|digit| [8, 4, 4, 4, 12].map(|length| digit.repeat(length)).join("-"));
        let slice = format!(
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
            second.replace('-', "_")
        );
        for folder in [format!("pids/kubepods/besteffort/pod{first}"), slice] {
            std::fs::create_dir_all(mount.path().join(folder)).unwrap();
        }
        assert_eq!(pod_cgroups(mount.path()), Some([first, second].into()));
    }
}
