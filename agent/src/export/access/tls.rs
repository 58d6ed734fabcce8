//! `tls_server_config`. The handshake never insists on a client certificate, since the kubelet's
//! probes have none. Each request does.

use std::path::Path;
use std::sync::Arc;

use hyper::StatusCode;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{NamedGroup, RootCertStore, ServerConfig, version};
use serde::Deserialize;
use tokio_rustls::TlsAcceptor;

use super::Refusal;
use super::file::{Invalid, Sources};
use crate::export::privacy::Audience;

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Settings {
    cert: Option<String>,
    cert_file: Option<String>,
    key: Option<String>,
    key_file: Option<String>,
    client_ca: Option<String>,
    client_ca_file: Option<String>,
    client_auth_type: Option<String>,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<Version>,
    max_version: Option<Version>,
    cipher_suites: Vec<String>,
    prefer_server_cipher_suites: Option<bool>,
    curve_preferences: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Version {
    Tls10,
    Tls11,
    Tls12,
    Tls13,
}

pub(super) struct Tls {
    server: Arc<ServerConfig>,
    clients: Option<Clients>,
}

struct Clients {
    verifier: Arc<dyn ClientCertVerifier>,
    is_required: bool,
    names: Option<Vec<String>>,
}

impl Tls {
    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.server.clone().into()
    }

    pub(super) fn needs_certificate(&self) -> bool {
        self.clients.as_ref().is_some_and(|clients| clients.is_required || clients.names.is_some())
    }

    pub(super) fn admit(&self, chain: &[CertificateDer]) -> Result<Audience, Refusal> {
        let Some(clients) = &self.clients else { return Ok(Audience::Anonymous) };
        let reason = match (chain.split_first(), &clients.names) {
            (None, None) if !clients.is_required => return Ok(Audience::Anonymous),
            (None, _) => "a client certificate is needed\n",
            (Some((own, rest)), _)
                if clients.verifier.verify_client_cert(own, rest, UnixTime::now()).is_err() =>
            {
                "the client certificate is no longer trusted\n"
            }
            (Some((own, _)), Some(names)) if !names.iter().any(|name| has_name(own, name)) => {
                "the client certificate has none of client_allowed_sans\n"
            }
            _ => return Ok(Audience::Trusted),
        };
        Err((StatusCode::FORBIDDEN, reason))
    }
}

/// Exactly, so a wildcard in the certificate stands for nothing.
fn has_name(certificate: &CertificateDer, name: &str) -> bool {
    webpki::EndEntityCert::try_from(certificate).is_ok_and(|own| match ServerName::try_from(name) {
        Ok(address @ ServerName::IpAddress(_)) => {
            own.verify_is_valid_for_subject_name(&address).is_ok()
        }
        _ => own.valid_dns_names().chain(own.valid_uri_names()).any(|own| own == name),
    })
}

fn certificates(key: &'static str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem).map(Result::ok).collect();
    all.filter(|all| !all.is_empty()).ok_or((key, "holds no whole certificate in PEM".into()))
}

impl Settings {
    pub(super) fn build(
        self,
        folder: &Path,
        sources: &mut Sources,
    ) -> Result<Option<Tls>, Invalid> {
        if self == Self::default() {
            return Ok(None);
        }
        let mut read = |key, file: &Option<String>, inline: &Option<String>| {
            let [file, inline] =
                [file, inline].map(|own| own.clone().filter(|own| !own.is_empty()));
            let Some(file) = file else { return Ok(inline.map(String::into_bytes)) };
            let path = folder.join(file);
            let unreadable = |error| (key, format!("cannot read {}: {error}", path.display()));
            sources.read(&path).map(Some).map_err(unreadable)
        };
        let missing = |key| ("tls_server_config", format!("needs {key}_file or {key}"));
        let chain = read("cert", &self.cert_file, &self.cert)?.ok_or_else(|| missing("cert"))?;
        let key = read("key", &self.key_file, &self.key)?.ok_or_else(|| missing("key"))?;
        let authorities = read("client_ca", &self.client_ca_file, &self.client_ca)?;
        let key = PrivateKeyDer::from_pem_slice(&key)
            .map_err(|_| ("key", "holds no private key in PEM without a passphrase".into()))?;

        let provider = Arc::new(self.provider()?);
        let clients = self.clients(authorities, &provider)?;
        let wanted =
            self.min_version.unwrap_or(Version::Tls12)..=self.max_version.unwrap_or(Version::Tls13);
        let versions = [(Version::Tls12, &version::TLS12), (Version::Tls13, &version::TLS13)];
        let versions: Vec<_> =
            versions.iter().filter(|own| wanted.contains(&own.0)).map(|own| own.1).collect();
        let verifier = clients.as_ref().map(|own| own.verifier.clone());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .map_err(|_| ("tls_server_config", "leaves no suite of TLS12 or TLS13".into()))?
            .with_client_cert_verifier(
                verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth),
            )
            .with_single_cert(certificates("cert", &chain)?, key)
            .map_err(|error| match error {
                rustls::Error::InvalidCertificate(cause) => {
                    ("cert", format!("must be a valid X.509 v3 certificate: {cause}"))
                }
                _ => (
                    "key",
                    format!("must be the certificate's, and RSA, P-256, P-384 or Ed25519: {error}"),
                ),
            })?;
        server.ignore_client_order = self.prefer_server_cipher_suites.unwrap_or(true);
        // Prometheus keeps its connection, so sessions would only take up memory.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Some(Tls { server: server.into(), clients }))
    }

    /// Suites and curves that rustls lacks are passed over, which only narrows the choice.
    fn provider(&self) -> Result<CryptoProvider, Invalid> {
        let mut provider = gpuwarden_net::crypto();
        if !self.cipher_suites.is_empty() {
            provider.cipher_suites.retain(|own| {
                let is_named = |name: &String| own.suite().as_str() == Some(name);
                own.tls13().is_some() || self.cipher_suites.iter().any(is_named)
            });
        }
        if !self.curve_preferences.is_empty() {
            let group = |name: &String| {
                let group = match &**name {
                    "X25519" => NamedGroup::X25519,
                    "CurveP256" => NamedGroup::secp256r1,
                    "CurveP384" => NamedGroup::secp384r1,
                    _ => return None,
                };
                provider.kx_groups.iter().copied().find(|own| own.name() == group)
            };
            provider.kx_groups = self.curve_preferences.iter().filter_map(group).collect();
        }
        if provider.kx_groups.is_empty() {
            return Err(("curve_preferences", "needs X25519, CurveP256 or CurveP384".into()));
        }
        Ok(provider)
    }

    fn clients(
        &self,
        authorities: Option<Vec<u8>>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Option<Clients>, Invalid> {
        let names = self.client_allowed_sans.clone();
        let is_required = match self.client_auth_type.as_deref().unwrap_or_default() {
            "RequireAndVerifyClientCert" => true,
            "VerifyClientCertIfGiven" => false,
            "" | "NoClientCert" | "RequestClientCert"
                if authorities.is_none() && names.is_none() =>
            {
                return Ok(None);
            }
            _ => {
                let fix = "must be RequireAndVerifyClientCert or VerifyClientCertIfGiven to check clients. No other proves who a client is";
                return Err(("client_auth_type", fix.into()));
            }
        };
        if let Some(name) =
            names.iter().flatten().find(|own| own.contains('@') && !own.contains(':'))
        {
            let fix =
                format!("{name} is an e-mail address. Use a DNS name, an IP address or a URI");
            return Err(("client_allowed_sans", fix));
        }
        let authorities =
            authorities.ok_or(("client_auth_type", "needs client_ca_file or client_ca".into()))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates("client_ca", &authorities)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .allow_unauthenticated()
            .build()
            .map_err(|error| ("client_ca", error.to_string()))?;
        Ok(Some(Clients { verifier, is_required, names }))
    }
}
