//! Finds the released binary and the recordings of real GPUs.

use std::path::{Path, PathBuf};

use crate::artefacts::{artefact, checkout, sh};

/// Unpacks the Debian package into `folder`, and returns the path of its binary.
pub fn release_binary(folder: &Path) -> String {
    sh(folder, &format!("dpkg-deb -x {} .", artefact("-1_")));
    folder.join("usr/bin/gpuwarden").display().to_string()
}

/// The files with that ending in a folder of the real data, and in the folders below it.
pub fn real_files(folder: &str, ending: &str) -> Vec<PathBuf> {
    let folder = checkout().join("../shared/data").join(folder);
    let found = sh(&folder, &format!("find . -name '*{ending}' | sort"));
    found.lines().map(|name| folder.join(name)).collect()
}
