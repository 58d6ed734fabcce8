//! The jobs in the node's cgroup tree. Looking costs the controller nothing.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::owners::cgroup::{self, subfolders};

/// Under cgroup v1, each of Slurm's plugins has a tree in one of these.
const CONTROLLERS: [&str; 4] = ["freezer", "devices", "cpuset", "memory"];

/// By job id or SLUID: whether a slurmstepd is seen to attend to the job.
pub(super) type Cgroups = BTreeMap<String, bool>;

/// The top folders of Slurm's trees, each with the node's name if the build puts it there.
pub(super) fn roots(mount: &Path) -> Vec<(PathBuf, String)> {
    let v1 = CONTROLLERS.iter().flat_map(|name| subfolders(&mount.join(name))).filter_map(
        |(path, name)| {
            let node = if name == "slurm" { "" } else { name.strip_prefix("slurm_")? };
            Some((path, node.into()))
        },
    );
    let slices = subfolders(mount).into_iter().filter(|(_, name)| name.ends_with(".slice"));
    let v2 = slices.flat_map(|(slice, _)| subfolders(&slice)).filter_map(|(path, name)| {
        Some((path, name.strip_suffix("slurmstepd.scope")?.trim_end_matches('_').into()))
    });
    v1.chain(v2).collect()
}

/// `None` if Slurm has no tree there.
pub(super) fn scan(mount: &Path, node: &str) -> Option<Cgroups> {
    let mut found = None;
    for (root, _) in roots(mount).iter().filter(|(_, own)| own.is_empty() || own == node) {
        let jobs: &mut Cgroups = found.get_or_insert_default();
        let folders = subfolders(root).into_iter().flat_map(|(path, name)| {
            if name.starts_with("uid_") { subfolders(&path) } else { vec![(path, name)] }
        });
        for (path, name) in folders {
            if let Some(id) = cgroup::slurm_job_id(&name) {
                let attended = jobs.entry(id.into()).or_default();
                *attended = *attended || is_attended(&path);
            }
        }
    }
    found
}

/// A slurmstepd sits in the job's own folder under v1, and in `step_*/slurm` under v2.
fn is_attended(job: &Path) -> bool {
    let has_process = |folder: &Path| {
        File::open(folder.join("cgroup.procs"))
            .and_then(|mut pids| pids.read_exact(&mut [0]))
            .is_ok()
    };
    has_process(job) || subfolders(job).iter().any(|(step, _)| has_process(&step.join("slurm")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_are_found_in_every_layout_and_only_where_slurm_makes_them() {
        let mount = tempfile::tempdir().unwrap();
        for (folder, pids) in [
            ("freezer/slurm/uid_7/job_1", "10\n"),
            ("devices/slurm/uid_7/job_1/step_0", ""),
            ("devices/slurm_n1/uid_7/job_2", ""),
            ("system.slice/slurmstepd.scope/job_3/step_batch/slurm", "11\n"),
            ("system.slice/slurmstepd.scope/job_4/step_0/user/task_0", "12\n"),
            ("hpc.slice/n1_slurmstepd.scope/s5K1KKYAYG5D00/step_0/slurm", "13\n"),
            ("system.slice/slurmstepd.scope/system", "14\n"),
            ("freezer/slurm_n2/uid_7/job_5", "15\n"),
            ("user.slice/user-7.slice/user@7.service/slurmstepd.scope/job_6", "16\n"),
        ] {
            let folder = mount.path().join(folder);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("cgroup.procs"), pids).unwrap();
        }
        let expected =
            [("1", true), ("2", false), ("3", true), ("4", false), ("s5K1KKYAYG5D00", true)];
        assert_eq!(
            scan(mount.path(), "n1").unwrap(),
            expected.map(|(id, attended)| (id.into(), attended)).into()
        );
    }
}
