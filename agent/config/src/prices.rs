//! The values under `[cost]`.

use serde::Deserialize;

use crate::values::InvalidValue;

/// A price, or a factor that multiplies one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Amount(pub(crate) f64);

impl TryFrom<f64> for Amount {
    type Error = InvalidValue;

    fn try_from(amount: f64) -> Result<Self, InvalidValue> {
        if (0.0..=1e9).contains(&amount) { Ok(Self(amount)) } else { Err(InvalidValue::Amount) }
    }
}

/// When a factor applies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum PriceCondition {
    Qos(String),
    NodeLabel { key: String, value: String },
}

impl PriceCondition {
    fn parse(text: &str) -> Option<Self> {
        let (kind, name) = text.split_once(':')?;
        if name.is_empty() || name.contains(char::is_whitespace) {
            return None;
        }
        match kind {
            "qos" => Some(Self::Qos(name.into())),
            "label" => {
                let (key, value) = name.split_once('=')?;
                Some(Self::NodeLabel { key: key.into(), value: value.into() })
            }
            _ => None,
        }
    }
}

impl TryFrom<String> for PriceCondition {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        Self::parse(&text).ok_or(InvalidValue::PriceCondition(text))
    }
}
