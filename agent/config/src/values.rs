//! Durations, addresses and counts, as people write them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};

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

pub(super) fn duration_or_never<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<Duration>, D::Error> {
    from.deserialize_str(Text {
        expecting: "\"never\", or a duration in quotes",
        parse: |text| match text {
            "never" => Ok(None),
            _ => humantime::parse_duration(text)
                .map(Some)
                .map_err(|_| format!("{text:?} is neither \"never\" nor a duration like \"30m\"")),
        },
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaxNodes {
    Count(usize),
    Percent(f64),
}

impl MaxNodes {
    /// Rounded down, but at least one.
    pub fn of(self, gpu_nodes: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => ((gpu_nodes as f64 * percent / 100.0 + 1e-9) as usize).max(1),
        }
    }
}

impl<'de> Deserialize<'de> for MaxNodes {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(from)? {
            toml::Value::String(text) => text,
            toml::Value::Integer(count) => count.to_string(),
            _ => String::new(),
        };
        let limit = match text.trim().strip_suffix('%') {
            Some(percent) => percent
                .trim()
                .parse()
                .ok()
                .filter(|&own| own > 0.0 && own <= 100.0)
                .map(Self::Percent),
            None => text.trim().parse().ok().filter(|&own| own > 0).map(Self::Count),
        };
        limit.ok_or_else(|| D::Error::custom("must be a count from 1, or a share up to \"100%\". To cordon no node, set cordon.mode = \"off\""))
    }
}

pub(super) fn address<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    from.deserialize_str(Text {
        expecting: "an address in quotes, as in \":9488\"",
        parse: parse_address,
    })
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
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
pub fn is_host_engine(text: &str) -> bool {
    let forms = r"^((unix://)?/[^\x00]+|([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?)$";
    regex_lite::Regex::new(forms).expect("a valid pattern").is_match(text)
        && !text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn is_selector(text: &str) -> bool {
    let matchers =
        r#"^\s*([a-zA-Z_]\w*\s*(=|!=|=~|!~)\s*("([^"\\\n]|\\.)*"|'([^'\\\n]|\\.)*')\s*(,\s*|$))*$"#;
    regex_lite::Regex::new(matchers).expect("a valid pattern").is_match(text)
}
