//! TLS on the port. The handshake never insists on a client certificate, because the kubelet's
//! probes have none. Instead, the certificate is checked for each request.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use tokio_rustls::TlsAcceptor;

use crate::http::privacy::Audience;
use crate::http::response::Rejection;

pub(super) struct Tls {
    pub(super) server: Arc<ServerConfig>,
    pub(super) client_auth: Option<ClientAuth>,
}

/// How client certificates are checked.
pub(super) struct ClientAuth {
    pub(super) verifier: Arc<dyn ClientCertVerifier>,
    pub(super) is_required: bool,
    pub(super) allowed_names: Option<Vec<String>>,
}

impl Tls {
    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.server.clone().into()
    }

    pub(super) fn needs_certificate(&self) -> bool {
        self.client_auth
            .as_ref()
            .is_some_and(|auth| auth.is_required || auth.allowed_names.is_some())
    }

    pub(super) fn admit(&self, chain: &[CertificateDer]) -> Result<Audience, Rejection> {
        let Some(auth) = &self.client_auth else { return Ok(Audience::Anonymous) };
        let Some((certificate, intermediates)) = chain.split_first() else {
            if self.needs_certificate() {
                return Err(Rejection::forbidden("a client certificate is needed"));
            }
            return Ok(Audience::Anonymous);
        };

        if auth.verifier.verify_client_cert(certificate, intermediates, UnixTime::now()).is_err() {
            return Err(Rejection::forbidden("the client certificate is no longer trusted"));
        }
        if let Some(names) = &auth.allowed_names
            && !names.iter().any(|name| has_name(certificate, name))
        {
            return Err(Rejection::forbidden(
                "the client certificate has none of client_allowed_sans",
            ));
        }
        Ok(Audience::Trusted)
    }
}

/// The name must match exactly, so a wildcard in the certificate stands for nothing.
fn has_name(certificate: &CertificateDer, name: &str) -> bool {
    let Ok(certificate) = webpki::EndEntityCert::try_from(certificate) else { return false };
    if let Ok(address @ ServerName::IpAddress(_)) = ServerName::try_from(name) {
        return certificate.verify_is_valid_for_subject_name(&address).is_ok();
    }
    certificate.valid_dns_names().chain(certificate.valid_uri_names()).any(|listed| listed == name)
}
