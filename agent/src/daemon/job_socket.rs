//! The socket that every user may open. What each may read is decided by their credentials.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use tokio::net::UnixListener;

/// `None`, after a warning, if it cannot be made. That is no reason to go without metrics.
///
/// It is made on another thread, since its file system may hang.
pub(super) async fn listen(path: PathBuf) -> Option<UnixListener> {
    let make = move || match bind(&path) {
        Ok(listener) => Some(listener),
        Err(error) => {
            tracing::warn!(
                "users get no reports and mark no phases, since server.job_socket cannot be made at {}: {error}",
                path.display()
            );
            None
        }
    };
    tokio::task::spawn_blocking(make).await.ok()?
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    let is_socket = path.symlink_metadata().is_ok_and(|own| own.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err() {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
