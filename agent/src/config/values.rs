//! Durations and addresses, as people write them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use serde::Deserializer;
use serde::de::{Error, Visitor};

struct Text<T> {
    expecting: &'static str,
    parse: fn(&str) -> Result<T, String>,
}

impl<T> Visitor<'_> for Text<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.expecting)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        (self.parse)(text.trim()).map_err(E::custom)
    }
}

pub(super) fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    from.deserialize_str(Text {
        expecting: "a duration in quotes, as in \"90s\"",
        parse: |text| {
            humantime::parse_duration(text).map_err(|_| {
                format!("{text:?} is not a duration like \"100ms\", \"90s\" or \"1h30m\"")
            })
        },
    })
}

pub(super) fn address<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    from.deserialize_str(Text {
        expecting: "an address in quotes, as in \":9488\"",
        parse: parse_address,
    })
}

pub(crate) fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let address = match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        Some(("", Ok(port))) => Some((Ipv6Addr::UNSPECIFIED, port).into()),
        Some(("localhost", Ok(port))) => Some((Ipv4Addr::LOCALHOST, port).into()),
        _ => text.parse().ok(),
    };
    address.ok_or_else(|| {
        format!("{text:?} is not an address like \":9488\", \"127.0.0.1:9488\" or \"[::1]:9488\"")
    })
}

/// A socket's path, or a host with or without a port. An IPv6 address needs its brackets.
pub(super) fn is_host_engine(text: &str) -> bool {
    let forms = r"^((unix://)?/[^\x00]+|([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?)$";
    regex_lite::Regex::new(forms).expect("a valid pattern").is_match(text)
        && !text.bytes().all(|byte| byte.is_ascii_digit())
}
