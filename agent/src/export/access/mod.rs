//! Who may read the port: `server.web_config`, which is read again as it or its certificates change.

mod file;
mod passwords;
mod rate;
mod tls;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use gpuwarden_config::ConfigError;
use gpuwarden_schedulers::cgroup::Caller;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HeaderMap};
use rustls::pki_types::CertificateDer;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use self::file::Sources;
use self::passwords::Passwords;
pub(super) use self::rate::Bucket;
use self::tls::Tls;
use super::client::Client;
use super::privacy::Audience;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Files that take longer than this to read are reported.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// How a client has come.
pub(super) enum Peer {
    Plain,
    /// Through a socket.
    Local(Caller),
    /// With the certificates that it showed, its own first.
    Tls(Vec<CertificateDer<'static>>),
}

pub(super) type Refusal = (StatusCode, &'static str);

/// What the files said at one time. The default lets everyone in.
#[derive(Default)]
pub(super) struct Policy {
    tls: Option<Tls>,
    passwords: Passwords,
    bucket: Option<Bucket>,
    pub(super) headers: HeaderMap,
}

impl Policy {
    pub(super) fn acceptor(&self) -> Option<TlsAcceptor> {
        self.tls.as_ref().map(Tls::acceptor)
    }

    /// Asked for each request, so that a kept-alive connection does not outlast its right.
    pub(super) async fn admit(
        &self,
        peer: &Peer,
        client: Client,
        headers: &HeaderMap,
    ) -> Result<Audience, Refusal> {
        let mut audience = match (&self.tls, peer) {
            (None, _) => Audience::Anonymous,
            (Some(_), Peer::Plain | Peer::Local(_)) => {
                return Err((StatusCode::BAD_REQUEST, "use HTTPS\n"));
            }
            (Some(tls), Peer::Tls(chain)) => tls.admit(chain)?,
        };
        if self.passwords.are_needed() {
            self.passwords.admit(headers.get(AUTHORIZATION), client).await?;
            audience = Audience::Trusted;
        }
        // Last, so that strangers cannot use up Prometheus's turns.
        match &self.bucket {
            Some(bucket) if !bucket.take(Instant::now()) => {
                Err((StatusCode::TOO_MANY_REQUESTS, "over the rate_limit\n"))
            }
            _ => Ok(audience),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Access {
    policy: Rc<RefCell<Rc<Policy>>>,
    /// The web config, and the files as they were at the start.
    files: Option<(PathBuf, Sources)>,
}

impl Access {
    pub(crate) fn load(web_config: Option<&Path>) -> Result<Self, ConfigError> {
        let Some(path) = web_config else { return Ok(Self::default()) };
        let mut sources = Sources::default();
        let policy = Rc::new(file::load(path, &mut sources)?);
        Ok(Self { policy: Rc::new(RefCell::new(policy)), files: Some((path.into(), sources)) })
    }

    pub(crate) fn scheme(&self) -> &'static str {
        if self.policy().tls.is_some() { "https" } else { "http" }
    }

    /// Whether every client must show a password or a certificate.
    pub(crate) fn needs_credentials(&self) -> bool {
        let policy = self.policy();
        policy.passwords.are_needed() || policy.tls.as_ref().is_some_and(Tls::needs_certificate)
    }

    pub(super) fn policy(&self) -> Rc<Policy> {
        self.policy.borrow().clone()
    }

    /// Applies each change to the files. They are read on another thread, so a file system that
    /// hangs only keeps the old policy in force.
    pub(crate) async fn follow(self) {
        let Some((path, mut sources)) = self.files.clone() else { return };
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let file = path.clone();
            let mut reading = tokio::task::spawn_blocking(move || reload(&file, sources));
            let read = match tokio::time::timeout(STUCK_AFTER, &mut reading).await {
                Ok(read) => read,
                Err(_) => {
                    warn!("keeping the old web config, since reading its files does not return");
                    reading.await
                }
            };
            let Ok((current_sources, change)) = read else { return };
            sources = current_sources;
            match change {
                None => {}
                Some(Ok(policy)) => {
                    self.replace(policy);
                    info!("reloaded {}", path.display());
                }
                // As between the writing of a certificate and of its key.
                Some(Err(cause)) => warn!("keeping the old web config: {cause}"),
            }
        }
    }

    fn replace(&self, new: Policy) {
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
fn reload(path: &Path, sources: Sources) -> (Sources, Option<Result<Policy, ConfigError>>) {
    if !sources.have_changed() {
        return (sources, None);
    }
    let mut sources = Sources::default();
    let policy = file::load(path, &mut sources);
    (sources, Some(policy))
}
