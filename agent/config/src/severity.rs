//! Checks the keys of `health.severity` against the kinds of anomaly, which the engine defines.

use gpuwarden_model::rule::{RuleName, UnknownRule};
use toml::Spanned;
use toml::de::DeTable;

/// The first key that names no rule, with its place in the file.
pub(crate) fn find_unknown_rule(
    file: &DeTable,
    kinds: &'static [&'static str],
) -> Option<Spanned<UnknownRule>> {
    let severities = file.get("health")?.get_ref().get("severity")?.get_ref().as_table()?;
    for key in severities.keys() {
        if let RuleName::Kind(name) = RuleName::from(key.get_ref().to_string())
            && !kinds.contains(&&*name)
        {
            return Some(Spanned::new(key.span(), UnknownRule { name: name.into(), kinds }));
        }
    }
    None
}
