//! The web config file, in the format of Prometheus's exporter-toolkit.

use std::collections::BTreeMap;
use std::path::Path;

use gpuwarden_config::ConfigError;
use gpuwarden_io::decode;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::passwords::Passwords;
use super::policy::AccessPolicy;
use super::setting_error::WebSettingError;
use super::tls_settings::TlsSettings;
use super::watched_files::WatchedFiles;
use crate::http::token_bucket::TokenBucket;

const ALLOWED_HEADERS: [&str; 5] = [
    "content-security-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WebConfig {
    tls_server_config: Option<TlsSettings>,
    http_server_config: Option<HttpSettings>,
    basic_auth_users: Option<BTreeMap<String, String>>,
    rate_limit: Option<RateLimit>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HttpSettings {
    /// It is accepted and ignored, since clients fall back to HTTP/1.1 by themselves.
    #[serde(rename = "http2")]
    _http2: bool,
    headers: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RateLimit {
    interval: Option<String>,
    burst: Option<u32>,
}

pub(super) fn load(path: &Path, watched: &mut WatchedFiles) -> Result<AccessPolicy, ConfigError> {
    let invalid = |line, message| ConfigError::Invalid { path: path.into(), line, message };
    let bytes =
        watched.read(path).map_err(|cause| ConfigError::Unreadable { path: path.into(), cause })?;
    let text = decode::exact(&bytes).map_err(|error| invalid(1, error.to_string()))?;

    let config: Option<WebConfig> = serde_saphyr::from_str(&text).map_err(|error| {
        let line = error.location().map_or(1, |location| location.line() as usize);
        // A snippet of the file could show a private key.
        invalid(line, error.without_snippet().to_string())
    })?;
    // A file that is being rewritten has no settings for a moment, and must not open the port.
    let config = config
        .ok_or_else(|| invalid(1, "the file is empty. For an open port, write {} in it".into()))?;

    let folder = path.parent().unwrap_or(path);
    config
        .into_policy(folder, watched)
        .map_err(|error| invalid(line_of_key(&text, error.key), error.to_string()))
}

/// The first line that sets `key` or a key that begins with it, as `cert_file` does with `cert`.
fn line_of_key(text: &str, key: &str) -> usize {
    let sets_key = |line: &str| {
        line.trim_start().strip_prefix(key).is_some_and(|rest| rest.starts_with([':', '_']))
    };
    text.lines().position(sets_key).unwrap_or(0) + 1
}

impl WebConfig {
    fn into_policy(
        self,
        folder: &Path,
        watched: &mut WatchedFiles,
    ) -> Result<AccessPolicy, WebSettingError> {
        let http = self.http_server_config.unwrap_or_default();
        Ok(AccessPolicy {
            tls: self.tls_server_config.unwrap_or_default().build(folder, watched)?,
            passwords: Passwords::new(self.basic_auth_users.unwrap_or_default())?,
            rate_limit: self.rate_limit.unwrap_or_default().bucket()?,
            headers: response_headers(http.headers.unwrap_or_default())?,
        })
    }
}

impl RateLimit {
    fn bucket(self) -> Result<Option<TokenBucket>, WebSettingError> {
        let text = self.interval.as_deref().unwrap_or("0");
        let interval = humantime::parse_duration(text).map_err(|_| {
            WebSettingError::new("interval", format!("{text:?} is not a duration like 100ms or 1s"))
        })?;
        if interval.is_zero() {
            return Ok(None);
        }
        match self.burst {
            Some(burst @ 1..) => Ok(Some(TokenBucket::new(interval, burst))),
            Some(0) | None => Err(WebSettingError::new("rate_limit", "burst must be at least 1")),
        }
    }
}

fn response_headers(
    written: BTreeMap<String, Option<String>>,
) -> Result<HeaderMap, WebSettingError> {
    let invalid = |problem: String| WebSettingError::new("headers", problem);
    let mut headers = HeaderMap::new();
    for (name, value) in written {
        let Some(value) = value.filter(|value| !value.is_empty()) else { continue };
        let allowed =
            ALLOWED_HEADERS.into_iter().find(|allowed| allowed.eq_ignore_ascii_case(&name));
        let Some(allowed) = allowed else {
            return Err(invalid(format!("{name} is none of {}", ALLOWED_HEADERS.join(", "))));
        };
        let value = HeaderValue::from_str(value.trim())
            .map_err(|_| invalid(format!("the value of {name} must be one line")))?;
        headers.append(HeaderName::from_static(allowed), value);
    }
    Ok(headers)
}

#[test]
fn a_web_config_that_notepad_saved_is_read() {
    let text = "\u{feff}http_server_config:\r\n  headers:\r\n    X-Frame-Options: deny\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), bytes).unwrap();
        let policy = load(file.path(), &mut WatchedFiles::default()).unwrap();
        assert_eq!(policy.headers["x-frame-options"], "deny");
    }
}

#[test]
fn a_header_without_a_value_is_not_sent() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), "http_server_config:\n  headers:\n    X-Frame-Options:\n").unwrap();
    let policy = load(file.path(), &mut WatchedFiles::default()).unwrap();
    assert!(policy.headers.is_empty());
}
