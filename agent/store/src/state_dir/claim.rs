//! Claims the state folder: one agent at a time, and a control socket that only its user can open.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use tokio::sync::mpsc::UnboundedSender;

use super::pause::PauseRecord;
use crate::error::{InUse, StoreError};

pub const CONTROL_SOCKET: &str = "control.sock";
const LOCK_FILE: &str = "lock";

/// A control socket that has just been made, with the pause that the folder holds.
pub struct ControlSocket {
    pub socket: UnixListener,
    pub pause: Option<PauseRecord>,
}

/// Holds the folder from `claim` until it is dropped. Any of its methods can block.
pub struct StateDir {
    dir: PathBuf,
    lock: Option<File>,
    socket: SocketState,
    controls: UnboundedSender<ControlSocket>,
}

#[derive(PartialEq)]
enum SocketState {
    Untried,
    Failed,
    Listening,
}

impl StateDir {
    pub fn new(dir: PathBuf, controls: UnboundedSender<ControlSocket>) -> Self {
        Self { dir, lock: None, socket: SocketState::Untried, controls }
    }

    /// Makes whatever is missing of the folder, its lock and its socket, whether it could not be
    /// made before or has been deleted since.
    pub fn claim(&mut self) -> Result<(), StoreError> {
        if !self.holds_lock() {
            self.lock = None;
            let lock = self.take_lock();
            if let Err(StoreError::Unusable(error)) = &lock {
                self.do_without_socket(error);
            }
            self.lock = Some(lock?);
            self.socket = SocketState::Untried;
        }
        if !self.has_socket() || !self.dir.join(CONTROL_SOCKET).exists() {
            self.open_socket();
        }
        Ok(())
    }

    pub fn has_socket(&self) -> bool {
        self.socket == SocketState::Listening
    }

    /// A lock on a file that has been deleted keeps nobody out.
    fn holds_lock(&self) -> bool {
        let held = self.lock.as_ref().and_then(|lock| lock.metadata().ok());
        let at_path = self.dir.join(LOCK_FILE).metadata().ok();
        held.zip(at_path).is_some_and(|(held, at_path)| held.ino() == at_path.ino())
    }

    fn take_lock(&self) -> Result<File, StoreError> {
        let lock = lock_file(&self.dir)?;
        match lock.try_lock() {
            Ok(()) => Ok(lock),
            Err(TryLockError::WouldBlock) => Err(StoreError::InUse(InUse(self.dir.clone()))),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn open_socket(&mut self) {
        let path = self.dir.join(CONTROL_SOCKET);
        match listen(&path) {
            Ok(socket) => {
                self.socket = SocketState::Listening;
                let _ = self
                    .controls
                    .send(ControlSocket { socket, pause: PauseRecord::load(&self.dir) });
            }
            Err(error) => self.do_without_socket(&error),
        }
    }

    fn do_without_socket(&mut self, error: &dyn Display) {
        if self.socket != SocketState::Failed {
            let dir = self.dir.display();
            tracing::warn!("running without a control socket until {dir} can be used: {error}");
        }
        self.socket = SocketState::Failed;
    }
}

fn lock_file(dir: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    File::options().append(true).create(true).mode(0o600).open(dir.join(LOCK_FILE))
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    // We hold the lock, so any socket here is a dead agent's. If it stays, binding says why.
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

impl Drop for StateDir {
    fn drop(&mut self) {
        if self.holds_lock() {
            let _ = fs::remove_file(self.dir.join(CONTROL_SOCKET));
        }
    }
}
