//! What a GPU-hour costs.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::CostSettings;

pub type NodeLabels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Amount(f64);

impl TryFrom<f64> for Amount {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        (0.0..=1e9).contains(&amount).then_some(Self(amount)).ok_or("must be a number from 0 up")
    }
}

/// When a factor applies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum Condition {
    Qos(String),
    Label(String, String),
}

impl TryFrom<String> for Condition {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_name = |name: &str| !name.is_empty() && !name.contains(char::is_whitespace);
        let condition = match text.split_once(':').filter(|(_, rest)| is_name(rest)) {
            Some(("qos", name)) => Some(Self::Qos(name.into())),
            Some(("label", pair)) => {
                pair.split_once('=').map(|(key, value)| Self::Label(key.into(), value.into()))
            }
            _ => None,
        };
        condition.ok_or_else(|| format!("{text:?} is not like \"qos:NAME\" or \"label:KEY=VALUE\""))
    }
}

/// In any case, but never within a number: an A100 is no `A10`.
fn names(model: &str, part: &str) -> bool {
    let (model, part) = (model.as_bytes(), part.as_bytes());
    let splits_number = |at: usize| {
        at > 0 && model.get(at - 1..=at).is_some_and(|pair| pair.iter().all(u8::is_ascii_digit))
    };
    model.windows(part.len().max(1)).enumerate().any(|(at, own)| {
        own.eq_ignore_ascii_case(part) && !splits_number(at) && !splits_number(at + part.len())
    })
}

impl CostSettings {
    pub fn needs_labels(&self) -> bool {
        self.factor.keys().any(|own| matches!(own, Condition::Label(..)))
    }

    /// `labels` are the node's, once they are known. Of several factors, the lowest applies.
    pub fn price(
        &self,
        model: Option<&str>,
        qos: Option<&str>,
        labels: Option<&NodeLabels>,
    ) -> Option<f64> {
        let model = model.filter(|_| labels.is_some() || !self.needs_labels())?;
        let matching = self.gpu_hour.iter().filter(|(part, _)| names(model, part));
        let (_, price) = matching.max_by_key(|(part, _)| part.len())?;
        let factors = self.factor.iter().filter(|(condition, _)| match condition {
            Condition::Qos(name) => qos.is_some_and(|own| own.eq_ignore_ascii_case(name)),
            Condition::Label(key, value) => labels.and_then(|own| own.get(key)) == Some(value),
        });
        Some(price.0 * factors.map(|(_, factor)| factor.0).reduce(f64::min).unwrap_or(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_name_and_the_lowest_factor_win_and_no_price_is_made_up() {
        let cost: CostSettings = toml::from_str(
            "gpu_hour = { h100 = 4, 'H100 NVL' = 3, A10 = 1 }
             factor = { 'qos:low' = 0.25, 'label:spot=true' = 0.5 }",
        )
        .unwrap();
        let (none, spot) = (NodeLabels::new(), NodeLabels::from([("spot".into(), "true".into())]));
        for (model, qos, labels, expected) in [
            ("NVIDIA H100 PCIe", None, Some(&none), Some(4.0)),
            ("NVIDIA H100 NVL", Some("high"), Some(&none), Some(3.0)),
            ("NVIDIA A10G", None, Some(&spot), Some(0.5)),
            ("NVIDIA A10G", Some("low"), Some(&spot), Some(0.25)),
            ("NVIDIA A100-SXM4-80GB", None, Some(&none), None),
            ("NVIDIA H100 PCIe", None, None, None),
        ] {
            assert_eq!(cost.price(Some(model), qos, labels), expected, "{model}");
        }
    }
}
