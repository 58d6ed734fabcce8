//! The address of another server.

use hyper::Uri;
use serde::Deserialize;

/// The URL under which a server's routes are found. It may hold a password, so it is never shown.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HttpUrl(pub Uri);

impl TryFrom<String> for HttpUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_whole = |uri: &Uri| {
            let has_port = uri.authority().is_some_and(|own| !own.as_str().ends_with(own.host()));
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
                && has_port == uri.port().is_some()
                && uri.query().is_none()
        };
        text.trim()
            .parse()
            .ok()
            .filter(is_whole)
            .map(Self)
            .ok_or("must be a URL like \"http://prometheus:9090\"")
    }
}

impl HttpUrl {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        text.to_owned().try_into()
    }
}
