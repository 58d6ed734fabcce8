//! The web config file, in the format of Prometheus's exporter-toolkit.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use gpuwarden_config::ConfigError;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::passwords::Passwords;
use super::rate::Bucket;
use super::{Policy, tls};

const HEADERS: [&str; 5] = [
    "content-security-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];

/// The key at fault, and what is wrong.
pub(super) type Invalid = (&'static str, String);

/// The files that a policy was made of, with what they held.
#[derive(Clone, Default)]
pub(super) struct Sources(Vec<(PathBuf, Option<Bytes>)>);

impl Sources {
    pub(super) fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = gpuwarden_io::input::read(path);
        self.0.push((path.into(), bytes.as_deref().ok().map(Bytes::copy_from_slice)));
        bytes
    }

    /// By content, since Kubernetes renews a Secret by turning a link.
    pub(super) fn have_changed(&self) -> bool {
        self.0.iter().any(|(path, before)| {
            gpuwarden_io::input::read(path).ok().as_deref() != before.as_deref()
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    tls_server_config: Option<tls::Settings>,
    http_server_config: Option<Http>,
    basic_auth_users: Option<BTreeMap<String, String>>,
    rate_limit: Option<RateLimit>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Http {
    /// Clients fall back to HTTP/1.1 by themselves.
    #[serde(rename = "http2")]
    _http2: bool,
    headers: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RateLimit {
    interval: Option<String>,
    burst: Option<u32>,
}

pub(super) fn load(path: &Path, sources: &mut Sources) -> Result<Policy, ConfigError> {
    let bytes =
        sources.read(path).map_err(|cause| ConfigError::Unreadable { path: path.into(), cause })?;
    let invalid = |line, message| ConfigError::Invalid { path: path.into(), line, message };
    let text = str::from_utf8(&bytes)
        .map_err(|_| invalid(1, "not UTF-8: save the file as UTF-8".into()))?;
    // A snippet could show a key.
    let file: Option<File> = serde_saphyr::from_str(text).map_err(|error| {
        let line = error.location().map_or(1, |own| own.line() as usize);
        invalid(line, error.without_snippet().to_string())
    })?;
    // A file that is being rewritten has no settings for a moment, and must not open the port.
    let file = file
        .ok_or_else(|| invalid(1, "the file is empty. For an open port, write {} in it".into()))?;
    let folder = path.parent().unwrap_or(path);
    file.policy(folder, sources).map_err(|(key, message)| {
        let place = text.lines().position(|line| {
            line.trim_start().strip_prefix(key).is_some_and(|rest| rest.starts_with([':', '_']))
        });
        invalid(place.unwrap_or(0) + 1, format!("{key}: {message}"))
    })
}

impl File {
    fn policy(self, folder: &Path, sources: &mut Sources) -> Result<Policy, Invalid> {
        let http = self.http_server_config.unwrap_or_default();
        Ok(Policy {
            tls: self.tls_server_config.unwrap_or_default().build(folder, sources)?,
            passwords: Passwords::new(self.basic_auth_users.unwrap_or_default())
                .map_err(|message| ("basic_auth_users", message))?,
            bucket: self.rate_limit.unwrap_or_default().bucket()?,
            headers: headers(http.headers.unwrap_or_default())
                .map_err(|message| ("headers", message))?,
        })
    }
}

impl RateLimit {
    fn bucket(self) -> Result<Option<Bucket>, Invalid> {
        let text = self.interval.as_deref().unwrap_or("0");
        match humantime::parse_duration(text) {
            Ok(interval) if interval.is_zero() => Ok(None),
            Ok(_) if self.burst < Some(1) => Err(("rate_limit", "burst must be at least 1".into())),
            Ok(interval) => Ok(Some(Bucket::new(interval, self.burst.unwrap_or(1)))),
            Err(_) => Err(("interval", format!("{text:?} is not a duration like 100ms or 1s"))),
        }
    }
}

fn headers(written: BTreeMap<String, String>) -> Result<HeaderMap, String> {
    let header = |(name, value): (String, String)| {
        let known = HEADERS.into_iter().find(|own| own.eq_ignore_ascii_case(&name));
        let known = known.ok_or_else(|| format!("{name} is none of {}", HEADERS.join(", ")))?;
        let value = HeaderValue::from_str(value.trim())
            .map_err(|_| format!("the value of {name} must be one line"))?;
        Ok((HeaderName::from_static(known), value))
    };
    written.into_iter().filter(|(_, value)| !value.is_empty()).map(header).collect()
}
