//! Remembers the files that a policy was made from, to notice when one of them changes.

use std::io;
use std::path::{Path, PathBuf};

use gpuwarden_io::input;

#[derive(Clone, Default)]
pub(super) struct WatchedFiles(Vec<WatchedFile>);

#[derive(Clone)]
struct WatchedFile {
    path: PathBuf,
    /// `None` if the file could not be read.
    content: Option<Vec<u8>>,
}

impl WatchedFiles {
    pub(super) fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let content = input::read(path);
        self.0.push(WatchedFile { path: path.into(), content: content.as_ref().ok().cloned() });
        content
    }

    /// Compares contents and not times, because Kubernetes renews a Secret by changing a symlink.
    pub(super) fn have_changed(&self) -> bool {
        self.0.iter().any(|file| input::read(&file.path).ok() != file.content)
    }
}
