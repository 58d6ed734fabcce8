//! Reads the job-mapping folder, which has a file for each GPU with a job id on each line.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpuwarden_io::decode::{self, NotText};
use gpuwarden_io::input;
use gpuwarden_model::allocation::{Allocation, AllocationSource, Allocations, HeldDevice, Problem};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::{JobId, SchedulerKind};

use crate::cgroup::names::is_uuid;

const MAX_FILE_BYTES: usize = 64 * 1024;
const MAX_JOBS_PER_FILE: usize = 64;

/// Far more than a node has GPUs and MIG instances.
const MAX_FILES: usize = 1_024;

#[derive(Debug, thiserror::Error)]
enum MappingError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    NotText(#[from] NotText),
    #[error("it has files for more than 1,024 devices")]
    TooManyFiles,
    #[error("it lists more than {MAX_JOBS_PER_FILE} jobs")]
    TooManyJobs,
}

impl MappingError {
    fn at(&self, path: &Path) -> Problem {
        Problem::new(
            format!("cannot read {}: {self}", path.display()),
            "Correct owners.job_mapping_dir, or the prolog that writes there",
        )
    }
}

/// A file that cannot be read is reported, and the others still count.
pub(super) fn read(folder: &Path, scheduler: SchedulerKind) -> Allocations {
    let files = match device_files(folder) {
        Ok(files) => files,
        Err(error) => {
            return Allocations::of(AllocationSource::Folder, Vec::new(), Some(error.at(folder)));
        }
    };

    let mut devices_by_job = BTreeMap::<JobId, Vec<HeldDevice>>::new();
    let mut problem = None;
    for (path, device) in files.iter().filter(|(path, _)| path.is_file()) {
        match job_ids(path) {
            Ok(ids) => {
                for id in ids {
                    let job = JobId::new(scheduler, &id);
                    devices_by_job.entry(job).or_default().push(HeldDevice::whole(device.clone()));
                }
            }
            // An epilog has just removed it.
            Err(MappingError::Io(error)) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => problem = Some(error.at(path)),
        }
    }

    let jobs = devices_by_job
        .into_iter()
        .map(|(job, devices)| Arc::new(Allocation { job, devices, ..Allocation::default() }));
    Allocations::of(AllocationSource::Folder, jobs.collect(), problem)
}

fn device_files(folder: &Path) -> Result<BTreeMap<PathBuf, DeviceRef>, MappingError> {
    let mut files = BTreeMap::new();
    for entry in folder.read_dir()?.flatten() {
        if let Some(device) = entry.file_name().to_str().and_then(device_named) {
            files.insert(entry.path(), device);
        }
        if files.len() > MAX_FILES {
            return Err(MappingError::TooManyFiles);
        }
    }
    Ok(files)
}

/// `INDEX`, `INDEX.INSTANCE` or a UUID. Other names are those of notes and temporary files.
fn device_named(name: &str) -> Option<DeviceRef> {
    let device = DeviceRef::parse(name);
    let is_index = matches!(device, DeviceRef::Index(_))
        && name.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit());
    let uuid = name.strip_prefix("GPU-").or_else(|| name.strip_prefix("MIG-"));
    (is_index || uuid.is_some_and(is_uuid)).then_some(device)
}

fn job_ids(path: &Path) -> Result<Vec<String>, MappingError> {
    let bytes = input::read_at_most(MAX_FILE_BYTES, File::open(path)?)?;
    let text = decode::exact(&bytes)?;
    if text.contains('\0') {
        return Err(NotText.into());
    }

    let lines = text.split(['\n', '\r']).map(str::trim);
    let ids: Vec<String> = lines.filter(|line| !line.is_empty()).map(String::from).collect();
    if ids.len() > MAX_JOBS_PER_FILE {
        return Err(MappingError::TooManyJobs);
    }
    Ok(ids)
}

#[cfg(test)]
mod tests {
    use gpuwarden_model::allocation::Coverage;

    use super::*;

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
        let allocations = read_files(&[
            ("0", b"\xef\xbb\xbf7.head\r\n\n 8 \n"),
            ("1.3", b"8"),
            ("2", b""),
            (&uuids[0], b"9"),
            (&uuids[1], b"9"),
            ("0.tmp", b"9"),
            ("+3", b"9"),
            ("README", b"9"),
        ]);

        let mut jobs = Vec::new();
        for allocation in &allocations.jobs {
            let devices = allocation.devices.iter().map(|held| held.device.clone());
            jobs.push((&*allocation.job.id, devices.collect::<Vec<_>>()));
        }
        let by_uuid = uuids.map(DeviceRef::Uuid);
        let whole = DeviceRef::Index((0, None));
        let instance = DeviceRef::Index((1, Some(3)));
        assert_eq!(
            jobs,
            [("7.head", vec![whole.clone()]), ("8", vec![whole, instance]), ("9", by_uuid.into())]
        );
        assert_eq!(allocations.coverage, Coverage::Complete);
    }

    #[test]
    fn a_file_saved_as_utf16_reads_like_a_plain_one() {
        assert_eq!(read_files(&[("0", b"\xff\xfe7\0")]), read_files(&[("0", b"7")]));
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
        for text in [b"7\0".to_vec(), b"7\xe9".to_vec(), b"7\n".repeat(65), vec![b'7'; 70_000]] {
            let allocations = read_files(&[("0", &text), ("1", b"8")]);
            assert_eq!(allocations.jobs.len(), 1);
            assert_eq!(allocations.coverage, Coverage::Partial);
            assert!(allocations.problem.unwrap().found.contains("/0: it "));
        }
    }
}
