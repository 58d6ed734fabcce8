//! Walks the mounted cgroup tree.

use std::path::{Path, PathBuf};

pub(crate) struct Subfolder {
    pub(crate) path: PathBuf,
    pub(crate) name: String,
}

/// The cgroups within one. A folder that has just gone has none.
pub(crate) fn subfolders(folder: &Path) -> Vec<Subfolder> {
    let Ok(entries) = folder.read_dir() else { return Vec::new() };
    entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            Some(Subfolder { path: entry.path(), name })
        })
        .collect()
}
