//! Which team a job's time is charged to.

use std::collections::BTreeMap;

use gpuwarden_model::allocation::{JobDetails, label};
use gpuwarden_model::job::UNTAGGED;
use serde::Deserialize;

const KINDS: [&str; 3] = ["user", "account", "namespace"];

/// The operator's table, which overrides what the scheduler says.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Teams(BTreeMap<String, String>);

impl TryFrom<BTreeMap<String, String>> for Teams {
    type Error = String;

    fn try_from(table: BTreeMap<String, String>) -> Result<Self, String> {
        for (key, team) in &table {
            let is_name = |name: &str| !name.is_empty() && name.trim() == name;
            if !key
                .split_once(':')
                .is_some_and(|(kind, name)| KINDS.contains(&kind) && is_name(name))
            {
                return Err(format!(
                    "{key:?} is not like \"user:NAME\", \"account:NAME\" or \"namespace:NAME\""
                ));
            }
            if label(team).as_ref() != Some(team) {
                return Err(format!("the team of {key:?} must be 1 to 128 bytes of plain text"));
            }
        }
        Ok(Self(table))
    }
}

impl Teams {
    pub fn of<'a>(&'a self, user: Option<&str>, details: &'a JobDetails) -> &'a str {
        let JobDetails { account, namespace, team_label, .. } = details;
        let mut names = KINDS.into_iter().zip([user, account.as_deref(), namespace.as_deref()]);
        let listed = names.find_map(|(kind, name)| self.0.get(&format!("{kind}:{}", name?)));
        listed
            .or(team_label.as_ref())
            .or(namespace.as_ref())
            .or(account.as_ref())
            .map_or(UNTAGGED, |team| team)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn teams(table: &[(&str, &str)]) -> Result<Teams, String> {
        Teams::try_from(
            table.iter().map(|&(key, team)| (key.into(), team.into())).collect::<BTreeMap<_, _>>(),
        )
    }

    #[test]
    fn the_table_comes_before_the_scheduler_and_a_user_before_a_group() {
        let table = teams(&[("user:u", "1"), ("account:a", "2"), ("namespace:n", "3")]).unwrap();
        let team = |user, [account, namespace, team_label]: [&str; 3]| {
            let [account, namespace, team_label] = [account, namespace, team_label].map(label);
            table
                .of(user, &JobDetails { account, namespace, team_label, ..JobDetails::default() })
                .to_owned()
        };
        assert_eq!(team(Some("u"), ["a", "", ""]), "1");
        assert_eq!(team(Some("v"), ["a", "", ""]), "2");
        assert_eq!(team(None, ["", "n", "labelled"]), "3");
        assert_eq!(team(None, ["", "m", "labelled"]), "labelled");
        assert_eq!(team(None, ["", "m", ""]), "m");
        assert_eq!(team(Some("v"), ["b", "", ""]), "b");
        assert_eq!(team(Some("v"), ["", "", ""]), UNTAGGED);
    }

    #[test]
    fn a_row_that_could_never_match_is_refused() {
        for row in [("u", "1"), ("group:g", "1"), ("user:", "1"), ("user: u", "1"), ("user:u", "")]
        {
            assert!(teams(&[row]).is_err(), "{row:?}");
        }
    }
}
