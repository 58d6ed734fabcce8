//! Creates the job socket, which every user may open. A caller's credentials decide what they may read.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use tokio::net::UnixListener;

/// Warns and returns `None` if the socket cannot be created, since the metrics work without it.
///
/// It is created on another thread, since its file system may hang.
pub(super) async fn listen(path: PathBuf) -> Option<UnixListener> {
    let create = move || match bind(&path) {
        Ok(listener) => Some(listener),
        Err(error) => {
            tracing::warn!(
                "cannot create server.job_socket at {}, so users cannot get reports or mark phases: {error}",
                path.display()
            );
            None
        }
    };
    tokio::task::spawn_blocking(create).await.ok()?
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }

    // A socket on which nobody listens was left by an earlier run.
    let is_socket = path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err() {
        fs::remove_file(path)?;
    }

    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
