//! Finds NVIDIA's libraries.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

/// A root's folders cannot simply go on `LD_LIBRARY_PATH`, since they hold another libc too.
fn folders_under(root: &Path) -> [PathBuf; 8] {
    let debian = format!("usr/lib/{ARCH}-linux-gnu");
    // In Debian's packages the usual name is an absolute link, which leads out of the root.
    let alternative = format!("{debian}/nvidia/current");
    // Newer releases of these two use `usr/lib` and `usr/local/lib`.
    let bottlerocket = "usr/lib/nvidia/tesla";
    let talos = "usr/local/glibc/lib";
    ["usr/lib64", &debian, &alternative, "lib64", "usr/lib", "usr/local/lib", bottlerocket, talos]
        .map(|folder| root.join(folder))
}

/// `LD_LIBRARY_PATH` is searched here too. glibc never looks again in a folder that was missing at
/// start-up, and driver containers create theirs later.
fn folders_to_search(roots: &[PathBuf]) -> Vec<PathBuf> {
    let library_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let listed = std::env::split_paths(&library_path).filter(|folder| folder.is_absolute());
    listed.chain(roots.iter().flat_map(|root| folders_under(root))).collect()
}

/// Opens the first of `names` that the system's loader finds, or that is under one of `roots`.
pub(crate) fn load<Library>(
    names: &[&str],
    roots: &[PathBuf],
    open: impl Fn(&Path) -> Result<Library, libloading::Error>,
) -> Result<Library, libloading::Error> {
    let folders = folders_to_search(roots);
    let mut failure = None;
    for name in names {
        let files = folders.iter().map(|folder| folder.join(name)).filter(|file| file.exists());
        for path in std::iter::once(PathBuf::from(name)).chain(files) {
            // Why a file that is there does not load says more than that a name was not found.
            let says_more = failure.is_none() || path.is_absolute();
            match open(&path) {
                Ok(library) => return Ok(library),
                Err(error) if says_more => failure = Some(error),
                Err(_) => {}
            }
        }
    }
    Err(failure.expect("at least one name is given"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_of_bottlerocket_and_talos_are_sought_under_the_hosts_root() {
        let folders = folders_to_search(&[PathBuf::from("/host")]);
        for expected in ["/host/usr/lib/nvidia/tesla", "/host/usr/local/glibc/lib"] {
            assert!(folders.contains(&PathBuf::from(expected)), "{expected} is not in {folders:?}");
        }
    }
}
