//! Holds the policy in force, and replaces it when the web config or its certificates change.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use gpuwarden_config::ConfigError;
use tracing::{info, warn};

use super::policy::AccessPolicy;
use super::tls::Tls;
use super::watched_files::WatchedFiles;
use super::web_config;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Files that take longer than this to read are reported.
const STUCK_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(crate) struct PortAccess {
    policy: Rc<RefCell<Rc<AccessPolicy>>>,
    /// The web config, and the files as they were at the start.
    files: Option<(PathBuf, WatchedFiles)>,
}

impl PortAccess {
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, ConfigError> {
        let Some(path) = path else { return Ok(Self::default()) };
        let mut watched = WatchedFiles::default();
        let policy = Rc::new(web_config::load(path, &mut watched)?);
        Ok(Self { policy: Rc::new(RefCell::new(policy)), files: Some((path.into(), watched)) })
    }

    pub(crate) fn scheme(&self) -> &'static str {
        if self.policy().tls.is_some() { "https" } else { "http" }
    }

    /// Whether every client must show a password or a certificate.
    pub(crate) fn needs_credentials(&self) -> bool {
        let policy = self.policy();
        policy.passwords.are_needed() || policy.tls.as_ref().is_some_and(Tls::needs_certificate)
    }

    pub(in crate::http) fn policy(&self) -> Rc<AccessPolicy> {
        self.policy.borrow().clone()
    }

    /// Applies each change to the files. They are read on another thread, so a file system that
    /// hangs only keeps the old policy in force.
    pub(crate) async fn reload_on_change(self) {
        let Some((path, mut watched)) = self.files.clone() else { return };
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let file = path.clone();
            let mut reading = tokio::task::spawn_blocking(move || reload(&file, watched));
            let read = match tokio::time::timeout(STUCK_AFTER, &mut reading).await {
                Ok(read) => read,
                Err(_) => {
                    warn!("keeping the old web config, since reading its files does not return");
                    reading.await
                }
            };
            let Ok((now_watched, change)) = read else { return };
            watched = now_watched;
            match change {
                None => {}
                Some(Ok(policy)) => {
                    self.replace(policy);
                    info!("reloaded {}", path.display());
                }
                // This is normal between the writing of a certificate and of its key.
                Some(Err(cause)) => warn!("keeping the old web config: {cause}"),
            }
        }
    }

    fn replace(&self, new: AccessPolicy) {
        let old = self.policy();
        if old.tls.is_some() && new.tls.is_none() {
            warn!("the port no longer needs TLS");
        }
        if old.passwords.are_needed() && !new.passwords.are_needed() {
            warn!("the port no longer needs a password");
        }
        self.policy.replace(Rc::new(new));
    }
}

/// The files as they are now, and what they say if they have changed.
fn reload(
    path: &Path,
    watched: WatchedFiles,
) -> (WatchedFiles, Option<Result<AccessPolicy, ConfigError>>) {
    if !watched.have_changed() {
        return (watched, None);
    }
    let mut watched = WatchedFiles::default();
    let policy = web_config::load(path, &mut watched);
    (watched, Some(policy))
}
