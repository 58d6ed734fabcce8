//! What raises an anomaly: a kind's rule, or one code of the driver's.

use std::fmt;
use std::str::FromStr;

use gpuwarden_config::{HealthSettings, SeverityLevel};
use gpuwarden_model::rule::{RuleName, UnknownRule};
use serde::{Deserialize, Serialize};

use super::definition::RuleDefinition;
use super::rules::AnomalyKind;
use super::verdict::Severity;

/// It is stored by its name. The name of a newer release's rule is an error, so the store skips it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Rule {
    Kind(AnomalyKind),
    Xid(u32),
    Sxid(u32),
}

impl Rule {
    pub fn kind(self) -> AnomalyKind {
        match self {
            Self::Kind(kind) => kind,
            Self::Xid(_) | Self::Sxid(_) => AnomalyKind::Xid,
        }
    }

    /// The code, if it is an Xid's or an SXid's rule.
    pub fn xid(self) -> Option<u32> {
        match self {
            Self::Kind(_) => None,
            Self::Xid(code) | Self::Sxid(code) => Some(code),
        }
    }

    pub(crate) fn definition(self) -> &'static RuleDefinition {
        self.kind().definition()
    }

    fn name(self) -> RuleName {
        match self {
            Self::Kind(kind) => RuleName::Kind(kind.as_str().into()),
            Self::Xid(code) => RuleName::Xid(code),
            Self::Sxid(code) => RuleName::Sxid(code),
        }
    }

    /// Applies `health.severity` to the severity that the rule has chosen. `None` raises nothing.
    pub(crate) fn configured_severity(
        self,
        chosen: Option<Severity>,
        settings: &HealthSettings,
    ) -> Option<Severity> {
        // The setting for one code comes before the setting for all Xids.
        for rule in [self, self.kind().into()] {
            let Some(level) = settings.severity.get(&rule.name()) else { continue };
            let is_only_a_cap = rule.xid().is_none() && rule.definition().grades_itself;
            return match level {
                SeverityLevel::Off => None,
                SeverityLevel::Warning if is_only_a_cap => chosen.and(Some(Severity::Warning)),
                SeverityLevel::Warning => Some(Severity::Warning),
                SeverityLevel::Critical if is_only_a_cap => chosen,
                SeverityLevel::Critical => Some(Severity::Critical),
            };
        }
        chosen
    }
}

impl From<AnomalyKind> for Rule {
    fn from(kind: AnomalyKind) -> Self {
        Self::Kind(kind)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.name().fmt(formatter)
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl TryFrom<String> for Rule {
    type Error = UnknownRule;

    fn try_from(text: String) -> Result<Self, UnknownRule> {
        match RuleName::from(text) {
            RuleName::Xid(code) => Ok(Self::Xid(code)),
            RuleName::Sxid(code) => Ok(Self::Sxid(code)),
            RuleName::Kind(name) => {
                match AnomalyKind::ALL.iter().find(|kind| kind.as_str() == name) {
                    Some(&kind) => Ok(Self::Kind(kind)),
                    None => Err(UnknownRule { name: name.into(), kinds: AnomalyKind::NAMES }),
                }
            }
        }
    }
}

impl FromStr for Rule {
    type Err = UnknownRule;

    fn from_str(text: &str) -> Result<Self, UnknownRule> {
        text.to_owned().try_into()
    }
}
