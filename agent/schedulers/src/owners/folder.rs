//! dcgm-exporter's job-mapping folder: a file for each GPU, with a job id on each line.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, Problem};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::{JobId, SchedulerKind};

const MAX_FILE_BYTES: usize = 64 * 1024;
const MAX_JOBS_PER_FILE: usize = 64;
/// Far more than a node has GPUs and MIG instances.
const MAX_FILES: usize = 1_024;
const FIX: &str = "Correct owners.job_mapping_dir, or the prolog that writes there";

pub(super) fn read(folder: &Path, scheduler: SchedulerKind) -> Allocations {
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    let mut problem = None;
    let mut fail = |path: &Path, error: io::Error| {
        problem = Some(Problem::new(format!("cannot read {}: {error}", path.display()), FIX));
    };
    let mut paths = Vec::new();
    match folder.read_dir() {
        Ok(entries) => {
            let all = entries.flatten().map(|entry| entry.path());
            paths.extend(all.filter(|path| device(path).is_some()).take(MAX_FILES + 1));
        }
        Err(error) => fail(folder, error),
    }
    if paths.len() > MAX_FILES {
        fail(folder, io::Error::other("it has files for more than 1,024 devices"));
        paths.clear();
    }
    paths.sort();
    for path in paths {
        let Some(device) = device(&path).filter(|_| path.is_file()) else { continue };
        match ids(&path) {
            Ok(ids) => ids.iter().for_each(|id| {
                jobs.entry(JobId::new(scheduler, id)).or_default().push(device.clone())
            }),
            // An epilog has just removed it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => fail(&path, error),
        }
    }
    let allocation =
        |(job, devices)| Allocation { job, devices: Some(devices), ..Allocation::default() }.into();
    Allocations::of(AllocationSource::Folder, jobs.into_iter().map(allocation).collect(), problem)
}

/// `INDEX`, `INDEX.INSTANCE` or a UUID. Other names are those of notes and temporary files.
fn device(path: &Path) -> Option<DeviceRef> {
    let name = path.file_name()?.to_str()?;
    let is_uuid = name.split_at_checked(4).is_some_and(|(kind, rest)| {
        matches!(kind, "GPU-" | "MIG-") && super::cgroup::is_uuid(rest)
    });
    Some(DeviceRef::parse(name)).filter(|device| {
        is_uuid
            || (matches!(device, DeviceRef::Index(_))
                && name.bytes().all(|own| own == b'.' || own.is_ascii_digit()))
    })
}

fn ids(path: &Path) -> io::Result<Vec<String>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let refuse = |reason: &str| Err(io::Error::other(reason));
    if bytes.len() > MAX_FILE_BYTES {
        return refuse("it is larger than 64 KiB");
    }
    let Some(text) = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0')) else {
        return refuse("it is not UTF-8 text");
    };
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim);
    let ids: Vec<_> = lines.filter(|line| !line.is_empty()).map(String::from).collect();
    if ids.len() > MAX_JOBS_PER_FILE { refuse("it lists more than 64 jobs") } else { Ok(ids) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuwarden_model::allocation::Coverage;

    fn read_files(files: &[(&str, &[u8])]) -> Allocations {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        read(folder.path(), SchedulerKind::Pbs)
    }

    #[test]
    fn only_files_that_name_a_device_count() {
        let uuids =
            ["GPU", "MIG"].map(|kind| format!("{kind}-5b1e0000-0000-4000-8000-000000000001"));
        let found = read_files(&[
            ("0", b"\xef\xbb\xbf7.head\r\n\n 8 \n"),
            ("1.3", b"8"),
            ("2", b""),
            (&uuids[0], b"9"),
            (&uuids[1], b"9"),
            ("0.tmp", b"9"),
            ("+3", b"9"),
            ("README", b"9"),
        ]);
        let jobs: Vec<_> =
            found.jobs.iter().map(|own| (&*own.job.id, own.devices.clone().unwrap())).collect();
        let by_uuid = uuids.map(DeviceRef::Uuid);
        let [whole, instance] = [(0, None), (1, Some(3))].map(DeviceRef::Index);
        assert_eq!(
            jobs,
            [("7.head", vec![whole.clone()]), ("8", vec![whole, instance]), ("9", by_uuid.into())]
        );
        assert_eq!(found.coverage, Coverage::Complete);
    }

    #[test]
    fn a_folder_with_too_many_devices_is_refused() {
        let names: Vec<_> = (0..=MAX_FILES).map(|index| index.to_string()).collect();
        let files: Vec<_> = names.iter().map(|name| (name.as_str(), &b"7"[..])).collect();
        assert_eq!(read_files(&files[1..]).coverage, Coverage::Complete);
        assert!(read_files(&files).problem.unwrap().found.contains("more than 1,024 devices"));
    }

    #[test]
    fn a_bad_file_is_named_and_costs_no_other_its_jobs() {
        for text in [b"\xff\xfe7\0".to_vec(), b"7\n".repeat(65), vec![b'7'; 70_000]] {
            let found = read_files(&[("0", &text), ("1", b"8")]);
            assert_eq!((found.jobs.len(), found.coverage), (1, Coverage::Partial));
            assert!(found.problem.unwrap().found.contains("/0: it "));
        }
    }
}
