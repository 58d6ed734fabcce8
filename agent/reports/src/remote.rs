//! A server that is named by a URL: a Prometheus, or another node's agent.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use gpuwarden_config::{FleetSettings, HttpUrl};
use gpuwarden_net::http::{collect, send, streamed_success};
use hyper::body::Incoming;
use hyper::{Method, Request, header};
use percent_encoding::percent_decode_str;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;

fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let pem = gpuwarden_io::input::read(path)?;
    Ok(CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>()?)
}

fn connector(fleet: &FleetSettings) -> anyhow::Result<tokio_rustls::TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(match &fleet.ca_file {
        Some(path) => {
            read_certificates(path).with_context(|| format!("cannot read {}", path.display()))?
        }
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(!roots.is_empty(), "no authority is known to check its certificate: set fleet.ca_file");
    let config = rustls::ClientConfig::builder_with_provider(gpuwarden_net::crypto().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

/// With the credentials under `[fleet]`. A `form` is posted.
pub async fn fetch(
    address: &HttpUrl,
    fleet: &FleetSettings,
    route: &str,
    form: Option<String>,
) -> anyhow::Result<Bytes> {
    collect(open(address, fleet, route, form).await?).await
}

/// As `fetch`, for an answer that is read as it arrives.
pub async fn open(
    address: &HttpUrl,
    fleet: &FleetSettings,
    route: &str,
    form: Option<String>,
) -> anyhow::Result<Incoming> {
    let HttpUrl(uri) = address;
    let authority = uri.authority().map_or("", |own| own.as_str());
    let (login, host) = authority.rsplit_once('@').map_or((None, authority), |(a, b)| (Some(a), b));
    let mut request =
        Request::get([uri.path().trim_end_matches('/'), route].concat()).header(header::HOST, host);
    if form.is_some() {
        request = request
            .method(Method::POST)
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
    }
    if let Some(tenant) = &fleet.tenant {
        request = request.header("X-Scope-OrgID", tenant);
    }
    if let Some(path) = &fleet.bearer_token_file {
        let token = gpuwarden_io::input::read(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        request = request.header(
            header::AUTHORIZATION,
            format!("Bearer {}", String::from_utf8_lossy(&token).trim()),
        );
    } else if let Some(login) = login {
        let login = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(login)));
        request = request.header(header::AUTHORIZATION, format!("Basic {login}"));
    }

    let (name, is_tls) = (
        uri.host().unwrap_or_default().trim_matches(['[', ']']),
        uri.scheme_str() == Some("https"),
    );
    let stream =
        TcpStream::connect((name, uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))).await?;

    let body = form.unwrap_or_default().into();
    let reply = if is_tls {
        let stream =
            connector(fleet)?.connect(ServerName::try_from(name.to_owned())?, stream).await?;
        send(stream, request, body).await?
    } else {
        send(stream, request, body).await?
    };
    streamed_success(reply).await
}
