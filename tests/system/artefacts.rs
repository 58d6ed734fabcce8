//! Finds the packages and binaries that `tests/system/run` builds before the tests start.

use std::path::{Path, PathBuf};

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("dist")
}

/// The path of the one artefact that has `part` in its name.
#[track_caller]
pub fn artefact(part: &str) -> String {
    let entries = folder().read_dir().expect("tests/system/run builds these");
    let found: Vec<_> = entries
        .map(|entry| entry.unwrap())
        .filter(|entry| entry.file_name().to_string_lossy().contains(part))
        .map(|entry| entry.path())
        .collect();
    assert_eq!(found.len(), 1, "{part} is in {found:?}");
    found[0].display().to_string()
}

/// Runs a script in that folder, and returns what it prints.
#[track_caller]
pub fn sh(folder: &Path, script: &str) -> String {
    let mut command = gpuwarden_harness::command("bash");
    command.current_dir(folder);
    gpuwarden_harness::bash(command, script)
}
