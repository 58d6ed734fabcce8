//! Decides whether a request to the port is let in.

use std::time::Instant;

use gpuwarden_schedulers::cgroup::Caller;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HeaderMap};
use rustls::pki_types::CertificateDer;
use tokio_rustls::TlsAcceptor;

use super::passwords::Passwords;
use super::tls::Tls;
use crate::http::client::Client;
use crate::http::privacy::Audience;
use crate::http::response::Rejection;
use crate::http::token_bucket::TokenBucket;

/// How a client has connected.
pub(in crate::http) enum Peer {
    Plain,
    /// Through a Unix socket.
    Local(Caller),
    /// With the certificates that it showed, its own first.
    Tls(Vec<CertificateDer<'static>>),
}

/// What the web config said at one time. The default lets everyone in.
#[derive(Default)]
pub(in crate::http) struct AccessPolicy {
    pub(super) tls: Option<Tls>,
    pub(super) passwords: Passwords,
    pub(super) rate_limit: Option<TokenBucket>,
    /// These are added to every response.
    pub(in crate::http) headers: HeaderMap,
}

impl AccessPolicy {
    pub(in crate::http) fn acceptor(&self) -> Option<TlsAcceptor> {
        self.tls.as_ref().map(Tls::acceptor)
    }

    /// Every request is checked, so that a kept-alive connection loses access when its client does.
    pub(in crate::http) async fn admit(
        &self,
        peer: &Peer,
        client: Client,
        headers: &HeaderMap,
    ) -> Result<Audience, Rejection> {
        let mut audience = match (&self.tls, peer) {
            (None, _) => Audience::Anonymous,
            (Some(_), Peer::Plain | Peer::Local(_)) => {
                return Err(Rejection::bad_request("use HTTPS"));
            }
            (Some(tls), Peer::Tls(chain)) => tls.admit(chain)?,
        };
        if self.passwords.are_needed() {
            self.passwords.admit(headers.get(AUTHORIZATION), client).await?;
            audience = Audience::Trusted;
        }

        // The rate is checked last, so that strangers cannot use up Prometheus's share.
        if let Some(bucket) = &self.rate_limit {
            let has_token = bucket.try_take(Instant::now());
            if !has_token {
                return Err(Rejection::new(StatusCode::TOO_MANY_REQUESTS, "over the rate_limit"));
            }
        }
        Ok(audience)
    }
}
