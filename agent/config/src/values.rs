//! Durations, addresses and counts, as people write them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use regex_lite::Regex;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};

/// What is wrong with a value that a person wrote.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidValue {
    #[error("{0:?} is not a duration like \"100ms\", \"90s\" or \"1h30m\"")]
    Duration(String),
    #[error("{0:?} is neither \"never\" nor a duration like \"30m\"")]
    DurationOrNever(String),
    #[error("{0:?} is not an address like \":9488\", \"127.0.0.1:9488\" or \"[::1]:9488\"")]
    Address(String),
    #[error("must be a URL like \"http://prometheus:9090\"")]
    Url,
    #[error(
        "must be a count from 1, or a share up to \"100%\". To cordon no node, set cordon.mode = \"off\""
    )]
    MaxNodes,
    #[error("must be a number from 0 up")]
    Amount,
    #[error("{0:?} is not like \"qos:NAME\" or \"label:KEY=VALUE\"")]
    PriceCondition(String),
    #[error("{0:?} is not like \"user:NAME\", \"account:NAME\" or \"namespace:NAME\"")]
    TeamMember(String),
    #[error("the team of {0:?} must be 1 to 128 bytes of plain text")]
    TeamName(String),
}

/// Reads a string through `parse`. Any other TOML value is refused with `expecting`.
struct StringVisitor<T> {
    expecting: &'static str,
    parse: fn(&str) -> Result<T, InvalidValue>,
}

impl<T> Visitor<'_> for StringVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.expecting)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        (self.parse)(text.trim()).map_err(E::custom)
    }
}

pub(crate) fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    from.deserialize_str(StringVisitor {
        expecting: "a duration in quotes, as in \"90s\"",
        parse: |text| {
            humantime::parse_duration(text).map_err(|_| InvalidValue::Duration(text.into()))
        },
    })
}

pub(crate) fn duration_or_never<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<Duration>, D::Error> {
    from.deserialize_str(StringVisitor {
        expecting: "\"never\", or a duration in quotes",
        parse: |text| match humantime::parse_duration(text) {
            Ok(duration) => Ok(Some(duration)),
            Err(_) if text == "never" => Ok(None),
            Err(_) => Err(InvalidValue::DurationOrNever(text.into())),
        },
    })
}

/// How many nodes may be cordoned at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaxNodes {
    Count(usize),
    Percent(f64),
}

impl MaxNodes {
    /// A share is rounded down, but allows at least one node.
    pub fn of(self, gpu_nodes: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => {
                // The tiny addition keeps a result such as 2.9999999999 from being rounded to 2.
                let nodes = gpu_nodes as f64 * percent / 100.0 + 1e-9;
                (nodes as usize).max(1)
            }
        }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(number) = text.trim().strip_suffix('%') {
            let percent: f64 = number.trim().parse().ok()?;
            return (percent > 0.0 && percent <= 100.0).then_some(Self::Percent(percent));
        }
        let count: usize = text.trim().parse().ok()?;
        (count > 0).then_some(Self::Count(count))
    }
}

impl<'de> Deserialize<'de> for MaxNodes {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let limit = match toml::Value::deserialize(from)? {
            toml::Value::String(text) => Self::parse(&text),
            toml::Value::Integer(count) => Self::parse(&count.to_string()),
            _ => None,
        };
        limit.ok_or_else(|| D::Error::custom(InvalidValue::MaxNodes))
    }
}

pub(crate) fn address<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    from.deserialize_str(StringVisitor {
        expecting: "an address in quotes, as in \":9488\"",
        parse: parse_address,
    })
}

/// An address to listen on. `:PORT` means every interface.
pub fn parse_address(text: &str) -> Result<SocketAddr, InvalidValue> {
    if let Some((host, port)) = text.rsplit_once(':')
        && let Ok(port) = port.parse::<u16>()
    {
        match host {
            "" => return Ok((Ipv6Addr::UNSPECIFIED, port).into()),
            "localhost" => return Ok((Ipv4Addr::LOCALHOST, port).into()),
            _ => {}
        }
    }
    text.parse().map_err(|_| InvalidValue::Address(text.into()))
}

/// A socket's path, or a host with or without a port. An IPv6 address needs its brackets.
pub fn is_host_engine(text: &str) -> bool {
    let socket = r"(unix://)?/[^\x00]+";
    let host_and_port = r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?";
    let is_only_a_port = text.bytes().all(|byte| byte.is_ascii_digit());
    matches_whole(&format!("{socket}|{host_and_port}"), text) && !is_only_a_port
}

/// Any number of PromQL label matchers, separated by commas and without braces.
pub fn is_selector(text: &str) -> bool {
    let quoted = r#""([^"\\\n]|\\.)*"|'([^'\\\n]|\\.)*'"#;
    let matcher = format!(r"[a-zA-Z_]\w*\s*(=|!=|=~|!~)\s*({quoted})");
    matches_whole(&format!(r"\s*({matcher}\s*(,\s*|$))*"), text)
}

fn matches_whole(pattern: &str, text: &str) -> bool {
    Regex::new(&format!("^({pattern})$")).expect("a valid pattern").is_match(text)
}
