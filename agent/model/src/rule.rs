//! How a rule of health is named in the settings. The rules themselves are in the engine.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;

/// A key of `health.severity`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "String")]
pub enum RuleName {
    /// A kind of anomaly, such as `ecc_rate`. Only the engine knows whether there is such a kind.
    Kind(Cow<'static, str>),
    /// One code of a GPU, written as `xid:119`.
    Xid(u32),
    /// One code of a switch, written as `sxid:20034`.
    Sxid(u32),
}

impl From<String> for RuleName {
    fn from(text: String) -> Self {
        let code_after = |prefix| text.strip_prefix(prefix)?.parse().ok();
        if let Some(code) = code_after("xid:") {
            Self::Xid(code)
        } else if let Some(code) = code_after("sxid:") {
            Self::Sxid(code)
        } else {
            Self::Kind(text.into())
        }
    }
}

impl fmt::Display for RuleName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Kind(kind) => formatter.write_str(kind),
            Self::Xid(code) => write!(formatter, "xid:{code}"),
            Self::Sxid(code) => write!(formatter, "sxid:{code}"),
        }
    }
}

/// A name that is neither a code nor a kind of anomaly.
#[derive(Debug, thiserror::Error)]
#[error(
    "{name:?} is not a rule. Name a code, as in \"xid:119\", or a kind of anomaly: {}",
    kinds.join(", ")
)]
pub struct UnknownRule {
    pub name: String,
    /// The kinds that there are.
    pub kinds: &'static [&'static str],
}
