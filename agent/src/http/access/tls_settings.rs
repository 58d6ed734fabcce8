//! Turns the web config's `tls_server_config` into a TLS server.

use std::path::Path;
use std::sync::Arc;

use gpuwarden_io::decode;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{NamedGroup, RootCertStore, ServerConfig, SupportedProtocolVersion, version};
use serde::Deserialize;

use super::setting_error::WebSettingError;
use super::tls::{ClientAuth, Tls};
use super::watched_files::WatchedFiles;

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TlsSettings {
    cert: Option<String>,
    cert_file: Option<String>,
    key: Option<String>,
    key_file: Option<String>,
    client_ca: Option<String>,
    client_ca_file: Option<String>,
    client_auth_type: Option<String>,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<TlsVersion>,
    max_version: Option<TlsVersion>,
    cipher_suites: Vec<String>,
    prefer_server_cipher_suites: Option<bool>,
    curve_preferences: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum TlsVersion {
    Tls10,
    Tls11,
    Tls12,
    Tls13,
}

impl TlsSettings {
    /// Returns `None` if nothing is set. Relative paths start from `folder`.
    pub(super) fn build(
        self,
        folder: &Path,
        watched: &mut WatchedFiles,
    ) -> Result<Option<Tls>, WebSettingError> {
        if self == Self::default() {
            return Ok(None);
        }

        let mut read = |key, file: &Option<String>, inline: &Option<String>| {
            read_pem(key, file.as_deref(), inline.as_deref(), folder, watched)
        };
        let missing =
            |key| WebSettingError::new("tls_server_config", format!("needs {key}_file or {key}"));
        let chain = read("cert", &self.cert_file, &self.cert)?.ok_or_else(|| missing("cert"))?;
        let key = read("key", &self.key_file, &self.key)?.ok_or_else(|| missing("key"))?;
        let authorities = read("client_ca", &self.client_ca_file, &self.client_ca)?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| {
            WebSettingError::new("key", "holds no private key in PEM without a passphrase")
        })?;

        let provider = Arc::new(self.crypto_provider()?);
        let client_auth = self.client_auth(authorities, &provider)?;
        let verifier = match &client_auth {
            Some(auth) => auth.verifier.clone(),
            None => WebPkiClientVerifier::no_client_auth(),
        };

        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&self.protocol_versions())
            .map_err(|_| {
                WebSettingError::new("tls_server_config", "leaves no suite of TLS12 or TLS13")
            })?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates("cert", &chain)?, key)
            .map_err(certificate_or_key_error)?;
        server.ignore_client_order = self.prefer_server_cipher_suites.unwrap_or(true);
        // Prometheus keeps its connection, so sessions would only take up memory.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Some(Tls { server: server.into(), client_auth }))
    }

    fn protocol_versions(&self) -> Vec<&'static SupportedProtocolVersion> {
        let oldest = self.min_version.unwrap_or(TlsVersion::Tls12);
        let newest = self.max_version.unwrap_or(TlsVersion::Tls13);
        [(TlsVersion::Tls12, &version::TLS12), (TlsVersion::Tls13, &version::TLS13)]
            .into_iter()
            .filter(|(version, _)| (oldest..=newest).contains(version))
            .map(|(_, protocol)| protocol)
            .collect()
    }

    /// Suites and curves that rustls lacks are skipped, which only narrows the choice.
    fn crypto_provider(&self) -> Result<CryptoProvider, WebSettingError> {
        let mut provider = gpuwarden_net::crypto();
        if !self.cipher_suites.is_empty() {
            provider.cipher_suites.retain(|suite| {
                let is_named = |name: &String| suite.suite().as_str() == Some(name);
                suite.tls13().is_some() || self.cipher_suites.iter().any(is_named)
            });
        }
        if !self.curve_preferences.is_empty() {
            let find_group = |name: &String| {
                let wanted = match name.as_str() {
                    "X25519" => NamedGroup::X25519,
                    "CurveP256" => NamedGroup::secp256r1,
                    "CurveP384" => NamedGroup::secp384r1,
                    _ => return None,
                };
                provider.kx_groups.iter().copied().find(|group| group.name() == wanted)
            };
            provider.kx_groups = self.curve_preferences.iter().filter_map(find_group).collect();
        }
        if provider.kx_groups.is_empty() {
            return Err(WebSettingError::new(
                "curve_preferences",
                "needs X25519, CurveP256 or CurveP384",
            ));
        }
        Ok(provider)
    }

    fn client_auth(
        &self,
        authorities: Option<String>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Option<ClientAuth>, WebSettingError> {
        let allowed_names = self.client_allowed_sans.clone();
        let has_client_settings = authorities.is_some() || allowed_names.is_some();
        let is_required = match self.client_auth_type.as_deref().unwrap_or_default() {
            "RequireAndVerifyClientCert" => true,
            "VerifyClientCertIfGiven" => false,
            "" | "NoClientCert" | "RequestClientCert" if !has_client_settings => return Ok(None),
            _ => {
                let problem = "must be RequireAndVerifyClientCert or VerifyClientCertIfGiven to check clients. No other type proves who a client is";
                return Err(WebSettingError::new("client_auth_type", problem));
            }
        };

        let is_email = |name: &&String| name.contains('@') && !name.contains(':');
        if let Some(name) = allowed_names.iter().flatten().find(is_email) {
            let problem =
                format!("{name} is an e-mail address. Use a DNS name, an IP address or a URI");
            return Err(WebSettingError::new("client_allowed_sans", problem));
        }
        let Some(authorities) = authorities else {
            return Err(WebSettingError::new(
                "client_auth_type",
                "needs client_ca_file or client_ca",
            ));
        };

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates("client_ca", &authorities)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .allow_unauthenticated()
            .build()
            .map_err(|error| WebSettingError::new("client_ca", error.to_string()))?;
        Ok(Some(ClientAuth { verifier, is_required, allowed_names }))
    }
}

/// The PEM text of `key`, from its file if one is named, or else from the web config itself.
fn read_pem(
    key: &'static str,
    file: Option<&str>,
    inline: Option<&str>,
    folder: &Path,
    watched: &mut WatchedFiles,
) -> Result<Option<String>, WebSettingError> {
    let Some(file) = file.filter(|file| !file.is_empty()) else {
        return Ok(inline.filter(|pem| !pem.is_empty()).map(String::from));
    };
    let path = folder.join(file);
    match watched.read(&path) {
        Ok(bytes) => Ok(Some(decode::lossy(&bytes))),
        Err(error) => {
            Err(WebSettingError::new(key, format!("cannot read {}: {error}", path.display())))
        }
    }
}

fn certificates(
    key: &'static str,
    pem: &str,
) -> Result<Vec<CertificateDer<'static>>, WebSettingError> {
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(WebSettingError::new(key, "holds no whole certificate in PEM")),
    }
}

fn certificate_or_key_error(error: rustls::Error) -> WebSettingError {
    match error {
        rustls::Error::InvalidCertificate(cause) => {
            WebSettingError::new("cert", format!("must be a valid X.509 v3 certificate: {cause}"))
        }
        _ => WebSettingError::new(
            "key",
            format!("must be the certificate's, and RSA, P-256, P-384 or Ed25519: {error}"),
        ),
    }
}
